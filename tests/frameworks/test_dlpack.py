"""Tensors of PyTorch, JAX and TensorFlow go through the library, and come back without a copy."""

import subprocess
from pathlib import Path

import jax
import ml_dtypes
import numpy as np
import pytest
import tensorflow as tf
import torch
from helpers import ROOT, link_flags
from ways_in import through_library

import podlink


@pytest.mark.parametrize(
    "dtype", ["float32", "bool", "complex64", "bfloat16", "float8_e4m3fn", "float8_e5m2"]
)
@pytest.mark.parametrize("shape", [(), (0, 3), (5, 7), (300, 200)], ids=str)
def test_torch(dtype, shape):
    sent = torch.rand(shape).to(getattr(torch, dtype)).t()
    array = through_library({"x": sent})[0]["x"]
    received = torch.from_dlpack(array)
    assert (array.dtype.name, received.dtype) == (dtype, sent.dtype)
    assert torch.equal(received.to(torch.complex128), sent.to(torch.complex128))
    assert array.size == 0 or received.data_ptr() == array.ctypes.data


def test_torch_tensors_that_dlpack_would_refuse_or_misread():
    weights = torch.tensor([1 + 2j], requires_grad=True)
    assert through_library(weights.conj())[0].tolist() == [1 - 2j]
    assert through_library(weights.conj().imag)[0].tolist() == [-2]
    with pytest.raises(podlink.Error, match="on device meta"):
        through_library(torch.ones(1, device="meta"))
    assert torch.equal(through_library(torch.eye(2).to_sparse())[0].to_dense(), torch.eye(2))


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn])
def test_jax(dtype):
    array = through_library(jax.numpy.arange(8).astype(dtype))[0]
    received = jax.dlpack.from_dlpack(array)
    assert (received.dtype, received.tolist()) == (dtype, list(range(8)))
    assert received.unsafe_buffer_pointer() == array.ctypes.data


@pytest.mark.parametrize("dtype", [tf.float32, tf.bfloat16])
def test_tensorflow(dtype):
    array = through_library(tf.cast(tf.range(4), dtype))[0]
    received = tf.experimental.dlpack.from_dlpack(array.__dlpack__())
    array[0] = 9
    assert (received.dtype, received.numpy().tolist()) == (dtype, [9, 1, 2, 3])


PROGRAM = """
#include <stdlib.h>
#include "podlink/tensor.h"
#include <ATen/dlpack.h>

static int deleted;
static void count(DLManagedTensorVersioned *self) { deleted++; }

int main(void) {
  short items[7] = {0};
  int64_t shape[] = {2, 3};
  DLManagedTensorVersioned *out, in = {
      .version = {DLPACK_MAJOR_VERSION, DLPACK_MINOR_VERSION}, .deleter = count,
      .dl_tensor = {items, {kDLCPU, 0}, 2, {kDLBfloat, 16, 1}, shape, NULL, 2}};
  PodlinkTensor tensor;
  if (PodlinkTensorFromDLPack(&in, &tensor, NULL) || tensor.dtype.kind != PODLINK_BFLOAT) return 1;
  if (PodlinkTensorToDLPack(&tensor, &out, NULL) || PodlinkRelease(tensor.owner, NULL)) return 2;
  DLTensor *view = &out->dl_tensor;
  if (view->data != items + 1 || view->strides[0] != 3 || view->dtype.code != kDLBfloat) return 3;
  if (deleted) return 4;
  out->deleter(out);
  return deleted != 1 || (int)kDLFloat8_e8m0fnu != (int)PODLINK_FLOAT8_E8M0FNU;
}
"""


def test_the_c_interface_agrees_with_the_real_dlpack_header(tmp_path):
    includes = [f"-I{ROOT / 'include'}", f"-I{Path(torch.__file__).parent / 'include'}"]
    (tmp_path / "main.c").write_text(PROGRAM)
    subprocess.run(["cc", *includes, "main.c", *link_flags()], cwd=tmp_path, check=True)
    subprocess.run([tmp_path / "a.out"], check=True)
