"""Reads .npy and .npz files, however NumPy saved them, without unpickling anything."""

import os
from pathlib import Path

import numpy as np

from podlink._dlpack import NDArray
from podlink._native import invalid
from podlink.errors import Code, Error

_NPY_MAGIC = b"\x93NUMPY"
_ZIP_MAGIC = b"PK"


def load_arrays(path: str | os.PathLike[str]) -> dict[str, NDArray]:
    """A file's arrays by name, in this machine's byte order. That of a .npy file is named "data".

    At least one has samples along its first axis. A .npy file is mapped where it can be.
    """
    name = os.fspath(path)
    try:
        arrays = _load(Path(os.path.expanduser(name)))
    except Error as error:
        raise Error(error.code, f"load {name!r}: {error}") from None
    except OSError as error:
        code = Code.NOT_FOUND if isinstance(error, FileNotFoundError) else Code.INVALID_ARGUMENT
        raise Error(code, f"load {name!r}: {error.strerror or error}") from None
    except Exception as error:  # a damaged file can make zipfile, zlib and NumPy raise anything
        if "pickle" in str(error) or "Python objects" in str(error):
            raise invalid(
                f"load {name!r}: it holds Python objects, and podlink unpickles nothing;"
                " save arrays of numbers"
            ) from None
        raise invalid(f"load {name!r}: the file is damaged or cut short: {error}") from None
    return {key: a.astype(a.dtype.newbyteorder("="), copy=False) for key, a in arrays.items()}


def _load(path: Path) -> dict[str, NDArray]:
    with path.open("rb") as file:
        start = file.read(len(_NPY_MAGIC))
    if not start:
        raise invalid("the file is empty")
    if start == _NPY_MAGIC:
        arrays = {"data": np.asarray(np.load(path, mmap_mode="r", allow_pickle=False))}
    elif start.startswith(_ZIP_MAGIC):
        with path.open("rb") as file, np.load(file, allow_pickle=False) as archive:
            arrays = {key: a for key, a in archive.items() if isinstance(a, np.ndarray)}
    else:
        raise invalid("it is not a .npy or .npz file; write one with numpy.save or numpy.savez")
    if not any(array.ndim and array.size for array in arrays.values()):
        shapes = {key: array.shape for key, array in arrays.items()}
        raise invalid(
            f"it holds no samples: the shapes of its arrays are {shapes}"
            if shapes
            else "it holds no NumPy arrays"
        )
    return arrays
