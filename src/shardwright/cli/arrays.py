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
    """An array for each of `types`, converted to it. A pointer's takes any shape."""
    arrays, content = [], io.BytesIO(files.read(path) if path else b"")
    try:
        with zipfile.ZipFile(content, "r" if path else "w") as archive:
            if sum(entry.file_size for entry in archive.infolist()) > files.MAX_BYTES:
                raise ShardingError(f"{path} unpacks to more than {files.MAX_BYTES:,} bytes. Give smaller arrays.")
            arrays = [np.lib.format.read_array(archive.open(name)) for name in archive.namelist()]
    except ShardingError:
        raise
    except (ValueError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error, RuntimeError) as error:
        raise ShardingError(f"{path} is not a file of arrays ({error!s:.100}). Write it with numpy.savez.") from None
    if len(arrays) != len(types):
        given = f"{path} has {len(arrays)} arrays" if path else "there are no --inputs"
        raise ShardingError(f"The program takes {len(types)} arguments, and {given}. Save one for each, in order.")
    return [_converted(x, type, f"Array {i} of {path}") for i, (x, type) in enumerate(zip(arrays, types, strict=True))]


def _converted(x: np.ndarray, type: Type, name: str) -> np.ndarray:
    dtype = DTYPES.get({"tf32": "f32"}.get(type.dtype, type.dtype))
    if dtype is None:
        return x
    if x.dtype.kind == "V" and x.dtype.itemsize == dtype.itemsize:  # That is how NumPy saves bfloat16.
        x = x.view(dtype)
    wide = np.float64 if is_float(type.dtype) else np.int64 if dtype.kind in "uV" else dtype
    shaped = x.ndim == type.rank and all(n in (size, DYNAMIC) for size, n in zip(x.shape, type.shape, strict=True))
    if not (shaped or type.form == "*") or not np.can_cast(x.dtype, wide, "same_kind"):
        wanted = str(type).replace(str(DYNAMIC), "?")
        raise ShardingError(f"{name} is {x.dtype}{list(x.shape)}, but the program takes {wanted}. Save one like that.")
    return x.astype(dtype)


def save(path: str, arrays: Sequence[np.ndarray]) -> None:
    """As arr_0, arr_1 and so on. Types that NumPy lacks, such as bf16, are widened to 32 bits."""
    buffer = io.BytesIO()
    own = (x if x.dtype.isbuiltin == 1 else x.astype("i4" if "int" in x.dtype.name else "f4") for x in arrays)
    np.savez(buffer, *own)
    files.write(path, buffer.getvalue())
