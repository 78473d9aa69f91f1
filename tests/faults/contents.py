"""Bytes that follow from a name, so that whoever receives them can be checked."""

import functools
import random
import zlib

import numpy as np

TENSORS, BLOCKS, BLOCK_BYTES = 2, 64, 32 << 10
MOST_BLOCKS = 40
NOISE = np.frombuffer(random.Random(0).randbytes(TENSORS * BLOCKS * BLOCK_BYTES), np.uint8)
WEIGHTS = NOISE.reshape(TENSORS, BLOCKS, BLOCK_BYTES)

_VARIANTS = 4096


def _variant(name):
    return zlib.crc32(name.encode()) % _VARIANTS


@functools.cache
def _payload(variant):
    """Most are small. Others are lent over shm, or take a lane of their own over tcp."""
    rng = random.Random(variant)
    (most,) = rng.choices([2 << 10, 200 << 10, 3 << 20], [92, 7.7, 0.3])
    start = rng.randrange(len(NOISE) - most)
    return NOISE[start : start + rng.randint(8, most)]


@functools.cache
def _blocks(variant):
    rng = random.Random(variant)
    return rng.sample(range(BLOCKS), MOST_BLOCKS if rng.random() < 0.03 else rng.randint(1, 4))


def payload(name):
    return _payload(_variant(name))


def blocks(name):
    """Some of the blocks of WEIGHTS."""
    return _blocks(_variant(name))


def digest(*pieces):
    return functools.reduce(lambda so_far, piece: zlib.crc32(piece, so_far), pieces, 0)


def digest_blocks(tensors, numbers):
    return digest(*(tensor[number] for tensor in tensors for number in numbers))


def expected_digest(form, name):
    return _expected_digest(form, _variant(name))


@functools.cache
def _expected_digest(form, variant):
    if form == "blocks":
        return digest_blocks(WEIGHTS, _blocks(variant))
    return digest(_payload(variant))
