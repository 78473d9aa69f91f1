"""Every way in takes an array's true values, or refuses it by type."""

import ctypes

import numpy as np
import pytest
from ways_in import COPYING, registered

import podlink
from podlink import _dlpack


@pytest.mark.parametrize("way", [*COPYING, registered])
def test_a_masked_array_is_refused(way):
    with pytest.raises(podlink.Error, match="MaskedArray .* lose its mask"):
        way(np.ma.array([[1, 2]], mask=[[True, False]]))


@pytest.mark.parametrize("way", [COPYING[0], podlink.share])
def test_a_field_may_be_named_mask(way):
    records = np.rec.fromarrays([np.arange(2), np.arange(2) > 0], names="token,mask")
    assert way(records).tolist() == [(0, False), (1, True)]


class WithoutMemory:
    """Exports a null pointer, as a framework does for a tensor that only stands for another."""

    def __dlpack__(self, **options):
        capsule = np.ones((2, 2)).__dlpack__(**options)
        _dlpack.tensor_in(capsule).data = ctypes.c_void_p()
        return capsule

    def __dlpack_device__(self):
        return (1, 0)


@pytest.mark.parametrize("way", [*COPYING, registered])
def test_an_export_without_memory_is_refused(way):
    with pytest.raises(podlink.Error, match="WithoutMemory .* no storage of its own"):
        way(WithoutMemory())
