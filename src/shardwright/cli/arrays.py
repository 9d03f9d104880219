"""Arrays in NumPy's .npz files, in the order in which the file has them."""

from __future__ import annotations

import io
import zipfile
import zlib
from collections.abc import Sequence

import numpy as np

from shardwright.core.errors import ShardingError
from shardwright.core.ir import Type
from shardwright.core.ir.types import DTYPES, DYNAMIC, is_float
from shardwright.core.system import files


def load(path: str | None, types: Sequence[Type]) -> list[np.ndarray]:
    """An array for each of `types`, converted to it. A pointer takes an array of any shape."""
    arrays = _read_archive(path) if path else []
    if len(arrays) != len(types):
        given = f"{path} has {len(arrays)} arrays" if path else "there are no --inputs"
        raise ShardingError(f"The program takes {len(types)} arguments, and {given}. Save one for each, in order.")
    return [_convert(array, types[i], f"Array {i} of {path}") for i, array in enumerate(arrays)]


def save(path: str, arrays: Sequence[np.ndarray]) -> None:
    """Write them as arr_0, arr_1 and so on. Types that NumPy lacks, such as bf16, are widened to 32 bits."""
    buffer = io.BytesIO()
    np.savez(buffer, *map(_widen_to_builtin, arrays))
    files.write(path, buffer.getvalue())


def _read_archive(path: str) -> list[np.ndarray]:
    content = io.BytesIO(files.read(path))
    try:
        with zipfile.ZipFile(content) as archive:
            if sum(entry.file_size for entry in archive.infolist()) > files.MAX_BYTES:
                raise ShardingError(f"{path} unpacks to more than {files.MAX_BYTES:,} bytes. Give smaller arrays.")
            return [np.lib.format.read_array(archive.open(name)) for name in archive.namelist()]
    except ShardingError:
        raise  # It is a ValueError too.
    except (ValueError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error, RuntimeError) as error:
        raise ShardingError(f"{path} is not a file of arrays ({error!s:.100}). Write it with numpy.savez.") from None


def _convert(array: np.ndarray, type: Type, name: str) -> np.ndarray:
    """`name` says which array it is, for an error."""
    dtype = DTYPES.get("f32" if type.dtype == "tf32" else type.dtype)
    if dtype is None:
        return array
    if array.dtype.kind == "V" and array.dtype.itemsize == dtype.itemsize:  # That is how NumPy saves bfloat16.
        array = array.view(dtype)
    if not _has_shape_of(array, type) or not np.can_cast(array.dtype, _widest_of_kind(type, dtype), "same_kind"):
        given = f"{array.dtype}{list(array.shape)}"
        wanted = str(type).replace(str(DYNAMIC), "?")
        raise ShardingError(f"{name} is {given}, but the program takes {wanted}. Save one like that.")
    return array.astype(dtype)


def _has_shape_of(array: np.ndarray, type: Type) -> bool:
    if type.form == "*":  # a pointer
        return True
    if array.ndim != type.rank:
        return False
    return all(wanted in (size, DYNAMIC) for size, wanted in zip(array.shape, type.shape, strict=True))


def _widest_of_kind(type: Type, dtype: np.dtype) -> np.dtype:
    """What to ask NumPy about in place of `dtype`: it knows no kind for bf16 or i4, and keeps unsigned apart."""
    if is_float(type.dtype):
        return np.dtype(np.float64)
    if dtype.kind in "uV":
        return np.dtype(np.int64)
    return dtype


def _widen_to_builtin(array: np.ndarray) -> np.ndarray:
    if array.dtype.isbuiltin == 1:
        return array
    return array.astype(np.int32 if "int" in array.dtype.name else np.float32)
