"""Bytes that follow from a name, so that whoever receives them can be checked."""

import functools
import random
import zlib

import numpy as np

TENSORS, BLOCKS, BLOCK_BYTES = 2, 64, 32 << 10
MOST_BLOCKS = 40
NOISE = np.frombuffer(random.Random(0).randbytes(8 << 20), np.uint8)
WEIGHTS = NOISE[: TENSORS * BLOCKS * BLOCK_BYTES].reshape(TENSORS, BLOCKS, BLOCK_BYTES)
# The most bytes in each class of payload, and its percentage. Those over 64 KiB are lent over shm,
# and take a lane of their own over tcp.
SIZES = {16: 20, 2 << 10: 55, 200 << 10: 20, 1 << 20: 4, 6 << 20: 1}
# A payload whose name starts so has at most 1 KiB.
SMALL = "small "

_VARIANTS = 4096


def _variant(name):
    return zlib.crc32(name.encode()) % _VARIANTS + _VARIANTS * name.startswith(SMALL)


@functools.cache
def _payload(variant):
    rng = random.Random(variant)
    (most,) = rng.choices(list(SIZES), list(SIZES.values())) if variant < _VARIANTS else [1 << 10]
    start = rng.randrange(len(NOISE) - most)
    return NOISE[start : start + rng.randint(1, most)]


@functools.cache
def _blocks(variant):
    rng = random.Random(variant)
    return rng.sample(range(BLOCKS), MOST_BLOCKS if rng.random() < 0.03 else rng.randint(1, 4))


def payload(name):
    return _payload(_variant(name))


def blocks(name):
    """Some of the blocks of WEIGHTS."""
    return _blocks(_variant(name))


def bytes_in_blocks(count):
    return count * TENSORS * BLOCK_BYTES


def digest(*pieces):
    return functools.reduce(lambda so_far, piece: zlib.crc32(piece, so_far), pieces, 0)


def received(name, data):
    """The fields of a journal's entry by which the ledger checks a payload."""
    return {"form": "payload", "name": name, "digest": digest(data)}


def digest_blocks(tensors, numbers):
    return digest(*(tensor[number] for tensor in tensors for number in numbers))


def expected_digest(form, name):
    return _expected_digest(form, _variant(name))


@functools.cache
def _expected_digest(form, variant):
    if form == "blocks":
        return digest_blocks(WEIGHTS, _blocks(variant))
    return digest(_payload(variant))
