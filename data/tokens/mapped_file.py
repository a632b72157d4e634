"""Defines `MappedFile`, an array that is read from its file only where it is used."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray


@dataclass(frozen=True)
class MappedFile:
    path: Path
    dtype: np.dtype[Any]
    offset: int = 0  # the header's size in bytes

    @cached_property
    def array(self) -> NDArray[Any]:
        # Unlike numpy's, Arrow's memory map needs no open file, so sets hold no file descriptors.
        with pa.memory_map(str(self.path)) as file:
            return np.frombuffer(file.read_buffer(), self.dtype, offset=self.offset)

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return MappedFile, (self.path, self.dtype, self.offset)
