"""Open NumPy's and safetensors' files as named columns, without unpickling."""

import math
import zipfile
import zlib
from pathlib import Path

import numpy as np
import pandas as pd

from privtune.data.files.columns import OPAQUE, PICKLED, SAVE_AS, TEXT, Column, Limit, Table
from privtune.errors import InputError


def read_npz(path: Path, limit: Limit) -> Table:
    table, size, values = Table(path, []), 0, 0
    arrays: dict[str, np.ndarray] = {}
    try:
        with zipfile.ZipFile(path) as archive:
            limit.check(sum(member.file_size for member in archive.infolist()))
            if not (members := [name for name in archive.namelist() if name.endswith(".npy")]):
                raise InputError(f"{path} is a workbook, a checkpoint or another zip with no arrays. {SAVE_AS}")
            for member in members:
                with archive.open(member) as file:
                    old = np.lib.format.read_magic(file) == (1, 0)
                    read_header = np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0
                    shape, _, dtype = read_header(file)
                    size, values = size + math.prod(shape) * dtype.itemsize, values + math.prod(shape)
                    limit.check(size, values)
                    if dtype.hasobject:
                        table.unread[member[:-4]] = PICKLED
                        continue
                    file.seek(0)
                    array = np.lib.format.read_array(file, allow_pickle=False)
                arrays |= {name: array[name] for name in dtype.names} if dtype.names else {member[:-4]: array}
    except InputError:
        raise
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError, RuntimeError) as error:
        raise InputError(f"{path} is cut short or damaged ({error}). Save it again.") from None
    return _with_arrays(table, arrays, limit)


def read_npy(path: Path, limit: Limit) -> Table:
    """A matrix stays on disk, whatever its size. Any other array is a column, named after the file."""
    try:
        array = np.load(path, mmap_mode="r", allow_pickle=False)
    except (ValueError, EOFError) as error:
        if "Python objects" in str(error):
            raise InputError(
                f"{path} holds {PICKLED}, which can run code and are never opened. Save vectors with "
                "np.stack(vectors), and labels with np.asarray(labels, dtype=str)."
            ) from None
        raise InputError(f"{path} is cut short or damaged ({error}). Save it again.") from None
    if (width := math.prod(array.shape[1:])) > 1 and array.dtype.kind in "biuf":
        limit.check(columns=width)
        return Table(path, [], mapped=array)
    limit.check(array.nbytes, array.size)
    arrays = {name: array[name] for name in array.dtype.names} if array.dtype.names else {path.stem: array}
    return _with_arrays(Table(path, []), {name: np.array(each) for name, each in arrays.items()}, limit)


def read_safetensors(path: Path, limit: Limit) -> Table:
    from safetensors import SafetensorError
    from safetensors.torch import load_file  # NumPy has no bfloat16

    try:
        tensors = load_file(path)
    except SafetensorError as error:
        raise InputError(f"{path} is cut short or damaged ({error}). Save it again.") from None
    limit.check(values=sum(each.numel() for each in tensors.values()))
    arrays = {
        name: (t.float() if t.is_floating_point() and t.itemsize < 4 else t).numpy() for name, t in tensors.items()
    }
    return _with_arrays(Table(path, []), arrays, limit)


def _with_arrays(table: Table, arrays: dict[str, np.ndarray], limit: Limit) -> Table:
    for name, array in arrays.items():
        if not array.ndim or not array.size or array.dtype.kind not in "biufSU":
            table.unread[name] = OPAQUE if array.size > 1 else "not a number or text for each row"
            continue
        if array.dtype.kind == "S":
            array = np.char.decode(array, "utf-8", "replace")
        matrix = array.astype(array.dtype.newbyteorder("="), copy=False).reshape(len(array), -1).T
        limit.check(columns=len(table.columns) + len(matrix))
        series = [pd.Series(values, dtype=TEXT if array.dtype.kind == "U" else None) for values in matrix]
        table.columns.extend(
            [Column(name, series[0])]
            if len(series) == 1
            else [Column(f"{name}[{index}]", values, name) for index, values in enumerate(series)]
        )
    return table
