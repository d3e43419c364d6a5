"""Reading a data frame in R's binary .rds format as polars columns.

`rdata` is not used here: it builds several Python objects for each string, which takes a minute for LDpred2's
largest map.
"""

import struct
from dataclasses import dataclass, field
from itertools import batched
from typing import Any

import numpy as np
import polars as pl

from prs_spark.errors import InputError, require
from prs_spark.formats.text.streams import open_decompressed

# R's SEXP type codes.
_SYMBOL, _PAIRLIST, _LOGICAL, _INTEGER, _REAL, _STRING, _LIST = 1, 2, 10, 13, 14, 16, 19
_EXTERNAL_POINTER, _ALTREP, _NULL, _REFERENCE = 22, 238, 254, 255
_HAS_ATTRIBUTES, _HAS_TAG = 1 << 9, 1 << 10
_INTEGER_NA = -(1 << 31)
_STRINGS_PER_BATCH = 1 << 16
_INT32 = struct.Struct(">i")


@dataclass
class _RObject:
    """An R object. `value` is a Series (vector), a list (list), or a dict by tag or index (pairlist)."""

    value: Any = None
    attributes: dict[str | int, "_RObject"] = field(default_factory=dict)


class _RdsParser:
    """A sequential parser of R's XDR serialisation format, for the types that data frames contain."""

    def __init__(self, path: str, data: bytes) -> None:
        self._path = path
        self._data = data
        self._offset = 2
        self._references: list[_RObject] = []
        version = self._read_int()
        self._offset += 8  # the versions of R
        if version == 3:
            encoding_length = self._read_int()
            self._offset += encoding_length

    def read_object(self) -> _RObject:
        """Read the object at the current offset, with its attributes, and advance past it."""
        flags = self._read_int()
        type_code = flags & 0xFF
        if type_code == _NULL:
            return _RObject()
        if type_code == _REFERENCE:
            return self._references[(flags >> 8 or self._read_int()) - 1]
        if type_code == _SYMBOL:
            self._references.append(_RObject(self._read_string()))
            return self._references[-1]
        if type_code == _PAIRLIST:
            return _RObject(self._read_pairlist(flags))
        if type_code == _ALTREP:
            return self._read_altrep()
        value = self._read_value(type_code)
        return _RObject(value, self.read_object().value if flags & _HAS_ATTRIBUTES else {})

    def _read_int(self) -> int:
        self._offset += 4
        return _INT32.unpack_from(self._data, self._offset - 4)[0]

    def _read_string(self) -> str | None:
        """Read one string (a CHARSXP: flags, length and bytes). Return None for NA."""
        (length,) = _INT32.unpack_from(self._data, self._offset + 4)
        start = self._offset + 8
        self._offset = start + max(length, 0)
        return None if length < 0 else self._data[start : self._offset].decode()

    def _read_pairlist(self, flags: int) -> dict[str | int, _RObject]:
        """Read a pairlist whose first node has `flags`, and return its items by tag, or else by index."""
        items: dict[str | int, _RObject] = {}
        while flags & 0xFF == _PAIRLIST:
            key = self.read_object().value if flags & _HAS_TAG else len(items)
            items[key] = self.read_object()
            flags = self._read_int()
        if flags & 0xFF != _NULL:  # a dotted pair
            self._offset -= 4
            items[len(items)] = self.read_object()
        return items

    def _read_value(self, type_code: int) -> Any:
        """Read the contents of a vector, list or external pointer of `type_code`, with NA as null."""
        if type_code == _EXTERNAL_POINTER:  # data.table's and readr's attributes have one
            self._references.append(_RObject())
            return [self.read_object(), self.read_object()]
        if type_code not in (_LOGICAL, _INTEGER, _REAL, _STRING, _LIST):
            raise self._build_unsupported_error(f"type {type_code}")
        length = self._read_int()
        if type_code == _LIST:
            return [self.read_object() for _ in range(length)]
        if type_code == _STRING:
            batches = batched((self._read_string() for _ in range(length)), _STRINGS_PER_BATCH)
            chunks = [pl.Series(batch, dtype=pl.String) for batch in batches]
            return pl.concat([pl.Series(dtype=pl.String), *chunks], rechunk=True)
        big_endian_values = np.frombuffer(
            self._data, ">f8" if type_code == _REAL else ">i4", length, self._offset
        )
        self._offset += big_endian_values.nbytes
        values = pl.Series(
            big_endian_values.astype(big_endian_values.dtype.newbyteorder("=")), nan_to_null=True
        )
        return values if type_code == _REAL else values.set(values == _INTEGER_NA, None)

    def _read_altrep(self) -> _RObject:
        """Expand one of base R's compact representations of a vector."""
        class_name = self.read_object().value[0].value
        state = self.read_object().value
        attributes = self.read_object().value or {}
        if class_name in ("compact_intseq", "compact_realseq"):
            length, start, step = map(int, state)
            return _RObject(pl.int_range(start, start + length * step, step, eager=True), attributes)
        if class_name == "deferred_string":
            return _RObject(state[0].value.cast(pl.Int64).cast(pl.String), attributes)
        if class_name.startswith("wrap_"):
            return _RObject(state[0].value, attributes)
        raise self._build_unsupported_error(f"class {class_name}")

    def _build_unsupported_error(self, description: str) -> InputError:
        return InputError(
            f"{self._path} contains an R object of {description}, which is not supported in a data frame. "
            "Save its columns of numbers and text with saveRDS()."
        )


def read_rds_columns(path: str) -> dict[str, pl.Series]:
    """Return the vector columns of the data frame in `path` by name, with factors decoded.

    The result is empty if the file contains another type of object.
    """
    with open_decompressed(path) as stream:  # which reports any exception as a truncated or corrupt file
        data = stream.read()
        require(data.startswith(b"X\n"), f"{path} is not a binary .rds file. Save it with saveRDS().")
        frame = _RdsParser(path, data).read_object()
        if not isinstance(frame.value, list) or "names" not in frame.attributes:
            return {}
        return {
            name: column.attributes["levels"].value.gather(column.value - 1)
            if "levels" in column.attributes
            else column.value
            for name, column in zip(frame.attributes["names"].value, frame.value, strict=True)
            if isinstance(column.value, pl.Series)
        }
