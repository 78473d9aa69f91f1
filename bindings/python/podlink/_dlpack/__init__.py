"""Views any tensor as an array, and gives DLPack the types that NumPy lacks.

NumPy makes and consumes every capsule, as unsigned integers of the right width, and only the type
in the capsule is rewritten. So no deleter is ever Python code.

Tensor and ExtendedArray must stay in this module, because users' pickles name it.
"""

import ctypes
from typing import Any

import numpy as np
import numpy.typing as npt

from podlink._dlpack import dtypes, frameworks
from podlink._ffi.interrupts import is_interrupt
from podlink._ffi.native import invalid

NDArray = npt.NDArray[Any]

_CPU = 1
_HOST_DEVICES = (_CPU, 3, 11)  # with the pinned memory of CUDA and ROCm
# Where the DLTensor lies in the struct that each kind of capsule points to.
_TENSOR_OFFSETS = {b"dltensor": 0, b"dltensor_versioned": 32}
_FLAGS_OFFSET = 24

_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _DLTensor(ctypes.Structure):
    _fields_ = [
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint16),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    ]


def tensor_in(capsule: object) -> _DLTensor:
    name = _capsule_name(capsule)
    return _DLTensor.from_address(_capsule_pointer(capsule, name) + _TENSOR_OFFSETS[name])


def flags_in(capsule: object) -> int | None:
    """None for a capsule from before DLPack 1.0, which has no flags."""
    if (name := _capsule_name(capsule)) != b"dltensor_versioned":
        return None
    return ctypes.c_uint64.from_address(_capsule_pointer(capsule, name) + _FLAGS_OFFSET).value


def _export(bits: NDArray, code: int, options: dict[str, Any]) -> Any:
    capsule = bits.__dlpack__(**options)
    tensor_in(capsule).code = code
    return capsule


class ExtendedArray(np.ndarray[Any, Any]):
    """An array of an ml_dtypes type that, unlike a plain one, can be given out through DLPack."""

    def __dlpack__(self, /, **options: Any) -> Any:
        plain = np.asarray(self)
        code = dtypes.code_of(self.dtype)
        if code not in dtypes.EXTENDED:
            return plain.__dlpack__(**options)
        return _export(plain.view(dtypes.bits_dtype(code)), code, options)

    def __array_wrap__(self, array: Any, context: Any = None, scalar: bool = False, /) -> Any:
        """A reduction gives a scalar, as it does for a plain array."""
        return (
            array[()]
            if array.ndim == 0 and array is not self
            else super().__array_wrap__(array, context)
        )


class Tensor:
    """Stands in for an array of a type such as bfloat16 where ml_dtypes is not installed.

    Pass it to `from_dlpack` in PyTorch, JAX or TensorFlow. `bits` is the same memory as unsigned
    integers, which is also what `np.asarray` gives.
    """

    def __init__(self, bits: NDArray, code: int) -> None:
        self.bits = bits
        self._code = code

    @property
    def dtype(self) -> str:
        return dtypes.name_of(self._code)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.bits.shape

    @property
    def nbytes(self) -> int:
        return self.bits.nbytes

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray:
        if dtype is not None and np.dtype(dtype) != self.bits.dtype:
            raise invalid(f"converting {self.dtype} to {np.dtype(dtype)} needs ml_dtypes installed")
        return self.bits.copy() if copy else self.bits

    def __dlpack__(self, **options: Any) -> Any:
        return _export(self.bits, self._code, options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return (_CPU, 0)

    def __repr__(self) -> str:
        return f"podlink.Tensor(shape={self.shape}, dtype={self.dtype})"


class _Producer:
    """Offers NumPy a tensor in a type that it takes, and remembers what the true export was."""

    def __init__(self, tensor: Any) -> None:
        self._tensor = tensor
        self.code = 0
        self.has_memory = False

    def __dlpack__(self, /, **options: Any) -> Any:
        capsule = self._tensor.__dlpack__(**options)
        exported = tensor_in(capsule)
        self.code, self.has_memory = exported.code, bool(exported.data)
        if self.code in dtypes.EXTENDED:
            exported.code = dtypes.code_of(dtypes.bits_dtype(self.code))
        return capsule

    def __dlpack_device__(self) -> tuple[int, int]:
        return (_CPU, 0)


def view(value: Any, *, in_place: bool = False) -> tuple[int, NDArray]:
    """Returns the type code of an array or DLPack tensor, and its true values as an array.

    Every tensor but a plain NumPy array enters podlink here. The array is the tensor's own memory,
    unless only a copy has its values: with `in_place`, such a tensor is refused.
    """
    if isinstance(value, Tensor):
        return value._code, value.bits
    if not hasattr(value, "__dlpack__"):
        raise invalid(f"a {type_name(type(value))} is neither a NumPy array nor a DLPack tensor")
    try:
        if not isinstance(value, np.ndarray):
            return _import(value, in_place)
        if frameworks.is_masked(value):
            raise ValueError("it would lose its mask; use its data and its mask as two arrays")
    except Exception as error:  # each framework has its own
        if is_interrupt(error):
            raise
        raise invalid(f"a {type_name(type(value))} cannot be read: {error}") from error
    return dtypes.code_of(value.dtype), np.asarray(value)


def _import(tensor: Any, in_place: bool) -> tuple[int, NDArray]:
    if is_torch(tensor):
        tensor = frameworks.plain_torch(tensor, in_place)
    elif frameworks.is_tensorflow_string(tensor):
        if in_place:
            raise ValueError("its dtype is tf.string, so only a copy has its values")
        return dtypes.STRING, np.asarray(tensor.numpy(), object)
    else:
        frameworks.check_jax(tensor)
        frameworks.check_tensorflow(tensor)
        if (device := tensor.__dlpack_device__())[0] not in _HOST_DEVICES:
            raise frameworks.on_device(getattr(tensor, "device", None) or device)
    producer = _Producer(tensor)
    try:
        array = np.from_dlpack(producer)
    except Exception as error:
        if is_interrupt(error):
            raise
        dtype = getattr(tensor, "dtype", "unknown")
        raise ValueError(f"its DLPack export, of dtype {dtype}, failed: {error}") from error
    if array.size and not producer.has_memory:  # NumPy has allocated some in its place
        raise ValueError("it has no storage of its own")
    return producer.code, array


def to_torch(torch: Any, array: Any) -> Any:
    """A torch tensor on an array's memory, or None if torch lacks its type."""
    if type(array) is np.ndarray and dtypes.code_of(array.dtype) in dtypes.NATIVE:
        return torch.from_numpy(array)
    code, array = view(array)
    if code in dtypes.NATIVE:
        return torch.from_numpy(array)
    if code in dtypes.EXTENDED and hasattr(torch, dtypes.EXTENDED[code]):
        return torch.from_dlpack(Tensor(array.view(dtypes.bits_dtype(code)), code))
    return None


def is_torch(value: object) -> bool:
    return isinstance(value, frameworks.loaded_class("torch", "Tensor"))


def type_name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}".removeprefix("builtins.")
