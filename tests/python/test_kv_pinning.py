"""The memory of registered arrays stays in place until their cache is closed."""

import mmap
from multiprocessing import shared_memory

import numpy as np
import pytest

import podlink


def resized_array(view):
    def make(_):
        array = np.zeros(4096, np.uint8)
        return view(array), lambda: array.resize(1 << 22, refcheck=False)

    return make


def over_a_bytearray(_):
    memory = bytearray(4096)
    return np.ndarray(4096, np.uint8, memory), memory.clear


def over_a_mapping(_):
    memory = mmap.mmap(-1, 4096)
    return np.ndarray(4096, np.uint8, memory), memory.close


def over_a_file(folder):
    array = np.memmap(folder / "file", np.uint8, "w+", shape=4096)
    return array, array._mmap.close


def over_shared_memory(_):
    memory = shared_memory.SharedMemory(create=True, size=4096)
    memory.unlink()
    return np.ndarray(4096, np.uint8, memory.buf), memory.close


CASES = {
    "array": resized_array(lambda array: array),
    "view": resized_array(lambda array: array[:][:]),
    "bytearray": over_a_bytearray,
    "mmap": over_a_mapping,
    "memmap": over_a_file,
    "SharedMemory": over_shared_memory,
}


@pytest.mark.parametrize("make", CASES.values(), ids=CASES)
def test_registered_memory_cannot_be_taken_away_until_its_cache_is_closed(make, tmp_path):
    array, take_away = make(tmp_path)
    with podlink.Node() as far, podlink.Node() as near:
        cache = far.register_cache("kv", [array])
        with pytest.raises((ValueError, BufferError)):
            take_away()
        sevens = near.register_cache(None, [np.full(4096, 7, np.uint8)])
        near.link(far.address).push(sevens, range(4096), "kv", range(4096)).wait()
        assert array.tolist() == [7] * 4096
        cache.close()
        del array
        take_away()
