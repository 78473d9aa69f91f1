"""DLPack for the types that NumPy lacks.

NumPy makes and consumes every capsule, as unsigned integers of the right width, and only the type
in the capsule is rewritten. So no deleter is ever Python code.
"""

import ctypes
import sys
from typing import Any

import numpy as np
import numpy.typing as npt

from podlink import _dtypes
from podlink._native import invalid

NDArray = npt.NDArray[Any]

_CPU = 1
_HOST_DEVICES = (_CPU, 3, 11)  # with the pinned memory of CUDA and ROCm
# Where the type lies in the struct that each kind of capsule points to.
_CODE_OFFSETS = {b"dltensor": 20, b"dltensor_versioned": 52}

_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _code_in(capsule: object) -> ctypes.c_uint16:
    name = _capsule_name(capsule)
    return ctypes.c_uint16.from_address(_capsule_pointer(capsule, name) + _CODE_OFFSETS[name])


def _export(bits: NDArray, code: int, options: dict[str, Any]) -> Any:
    capsule = bits.__dlpack__(**options)
    _code_in(capsule).value = code
    return capsule


class ExtendedArray(np.ndarray[Any, Any]):
    """An array of an ml_dtypes type that, unlike a plain one, can be given out through DLPack."""

    def __dlpack__(self, /, **options: Any) -> Any:
        plain = np.asarray(self)
        code = _dtypes.code_of(self.dtype)
        if code not in _dtypes.EXTENDED:
            return plain.__dlpack__(**options)
        return _export(plain.view(_dtypes.bits_dtype(code)), code, options)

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
        return _dtypes.name_of(self._code)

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
    """Offers NumPy a tensor in a type that it takes, and remembers the true one."""

    def __init__(self, tensor: Any) -> None:
        self._tensor = tensor
        self.code = 0

    def __dlpack__(self, /, **options: Any) -> Any:
        capsule = self._tensor.__dlpack__(**options)
        code = _code_in(capsule)
        self.code = code.value
        if self.code in _dtypes.EXTENDED:
            code.value = _dtypes.code_of(_dtypes.bits_dtype(self.code))
        return capsule

    def __dlpack_device__(self) -> tuple[int, int]:
        return (_CPU, 0)


def view(value: Any) -> tuple[int, NDArray]:
    """Returns the type code of an array or DLPack tensor, and its memory as an array. No copy."""
    if isinstance(value, np.ndarray):
        return _dtypes.code_of(value.dtype), np.asarray(value)
    if isinstance(value, Tensor):
        return value._code, value.bits
    kind = f"{type(value).__module__}.{type(value).__qualname__}"
    if not hasattr(value, "__dlpack__"):
        raise invalid(f"a {kind} is neither a NumPy array nor a DLPack tensor")
    try:
        if _in_host_memory(value):
            producer = _Producer(value.detach() if is_torch(value) else value)
            array = np.from_dlpack(producer)
            return producer.code, array
    except Exception as error:
        raise invalid(f"this {kind} cannot be read through DLPack: {error}") from error
    device = getattr(value, "device", None) or value.__dlpack_device__()
    raise invalid(f"a {kind} is on device {device}; copy it to host memory first, as with .cpu()")


def is_torch(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def _in_host_memory(tensor: Any) -> bool:
    if is_torch(tensor):  # it has devices that DLPack does not know
        return bool(tensor.device.type == "cpu")
    return tensor.__dlpack_device__()[0] in _HOST_DEVICES
