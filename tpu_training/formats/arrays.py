"""Reading and writing .npy files."""

from collections.abc import Iterator
from tokenize import TokenError
from typing import IO

import numpy as np

from tfrecords_tools.common import storage
from tfrecords_tools.common.errors import InputError
from tpu_training.formats.rows import make_block_slices


def map_array(path: str) -> np.ndarray:
    try:
        with storage.as_local_file(path) as local:
            return np.lib.format.open_memmap(local, mode="r")
    except (ValueError, SyntaxError, TokenError, EOFError) as error:
        raise InputError(f"{path}: not a whole .npy array of numbers ({error}).") from None


def save_array(path: str, array: np.ndarray) -> None:
    with storage.write_atomically(path) as partial, open(partial, "wb") as file:
        write_array(file, array)


def write_array(file: IO[bytes], array: np.ndarray) -> None:
    """`np.save` is not used, as it ignores a failed flush and cannot take rows that are read lazily."""
    write_header(file, array[:0].dtype, array.shape)
    for block in iterate_bytes(array):
        file.write(block)


def iterate_bytes(array: np.ndarray) -> Iterator[bytes]:
    """Yields a 1-D array at once, and a 2-D one a block of rows at a time."""
    return (array[rows].tobytes() for rows in (make_block_slices(array) if len(array.shape) == 2 else [slice(None)]))


def write_header(file: IO[bytes], dtype: np.dtype, shape: tuple[int, ...]) -> None:
    header = {"descr": np.lib.format.dtype_to_descr(dtype), "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(file, header)
