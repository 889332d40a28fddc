"""Readers of Avro types, which check each value as they decode it. `one_pass.pxd` has their C types.

They know no rule of their own: `one_pass_plan` hands them the limits, under pydantic's names. A reader
allocates only for bytes that are there, whatever a length claims.
"""

from binascii import unhexlify
from collections.abc import Callable, Sequence
from struct import unpack_from
from typing import Any


class Unfit(ValueError):
    """The bytes are not a valid value, or are encoded in a way that no Avro writer uses."""


class Cursor:
    """A position in the bytes of one record."""

    def __init__(self, data: bytes, start: int) -> None:
        self.data, self.at, self.end = data, start, len(data)

    def byte(self) -> int:
        if self.at >= self.end:
            raise Unfit
        self.at += 1
        return self.data[self.at - 1]

    def number(self) -> int:
        """Read a 64-bit integer in Avro's zigzag encoding, whose lowest bit is the sign."""
        part = self.byte()
        is_negative, magnitude, shift = part & 1, (part & 0x7F) >> 1, 6
        while part & 0x80:
            part = self.byte()
            if shift == 62 and part > 1:
                raise Unfit
            magnitude |= (part & 0x7F) << shift
            shift += 7
        return ~magnitude if is_negative else magnitude

    def skip(self, size: int) -> int:
        """Move past some bytes, and return where they start."""
        if not 0 <= size <= self.end - self.at:
            raise Unfit
        self.at += size
        return self.at - size


class Reader:
    """Reads the values of one type."""

    def read(self, cursor: Cursor) -> Any:
        raise NotImplementedError

    def read_many(self, cursor: Cursor, count: int) -> list[Any]:
        values = []
        for _ in range(count):
            values.append(self.read(cursor))
        return values

    def read_all(self, data: bytes, start: int) -> Any:
        """Return the one value that fills `data` from `start` on. Raises ValueError if there is none."""
        cursor = Cursor(data, start)
        value = self.read(cursor)
        if cursor.at != cursor.end:
            raise Unfit
        return value


class Boolean(Reader):
    def read(self, cursor: Cursor) -> Any:
        return cursor.byte() != 0


class Long(Reader):
    def __init__(self, ge: int, le: int) -> None:
        self.least, self.most = ge, le

    def read(self, cursor: Cursor) -> Any:
        value = cursor.number()
        if not self.least <= value <= self.most:
            raise Unfit
        return value


class Float(Reader):
    """Reads the items of an array of floats. Its bounds are finite, so NaN and infinity are outside."""

    def __init__(self, ge: float, le: float) -> None:
        self.least, self.most = ge, le

    def read_many(self, cursor: Cursor, count: int) -> list[Any]:
        start = cursor.skip(4 * count)
        values = list(unpack_from(f"<{count}f", cursor.data, start))
        for value in values:
            if not self.least <= value <= self.most:
                raise Unfit
        return values


class String(Reader):
    def __init__(self, min_length: int = 0, max_length: int = 2**31 - 1) -> None:
        self.shortest, self.longest = min_length, max_length

    def read(self, cursor: Cursor) -> Any:
        start = cursor.skip(cursor.number())
        text = cursor.data[start : cursor.at].decode("utf-8")
        if not self.shortest <= len(text) <= self.longest:
            raise Unfit
        return text


class Hex(Reader):
    """Reads a string of so many hex digits, in lower case."""

    def __init__(self, digits: int) -> None:
        self.digits = digits

    def read(self, cursor: Cursor) -> Any:
        if cursor.number() != self.digits:
            raise Unfit
        start = cursor.skip(self.digits)
        return unhexlify(cursor.data[start : cursor.at]).hex()


class Enum(Reader):
    def __init__(self, symbols: Sequence[str]) -> None:
        self.symbols = tuple(symbols)

    def read(self, cursor: Cursor) -> Any:
        index = cursor.number()
        if not 0 <= index < len(self.symbols):
            raise Unfit
        return self.symbols[index]


class Nullable(Reader):
    """Reads a union of null and one other type, in that order."""

    def __init__(self, other: Reader) -> None:
        self.other = other

    def read(self, cursor: Cursor) -> Any:
        branch = cursor.byte()
        if branch == 0:
            return None
        if branch != 2:
            raise Unfit
        return self.other.read(cursor)


class Array(Reader):
    def __init__(self, items: Reader, max_length: int) -> None:
        self.items, self.longest = items, max_length

    def read(self, cursor: Cursor) -> Any:
        values: list[Any] = []
        while count := cursor.number():
            room = self.longest - len(values)
            if not -room <= count <= room:
                raise Unfit
            if count < 0:  # Such a block also gives its size in bytes.
                count = -count
                cursor.number()
            values += self.items.read_many(cursor, count)
        return values


class Record(Reader):
    """Reads a record, and passes its fields to `build` in order."""

    def __init__(self, fields: Sequence[Reader], build: Callable[..., object]) -> None:
        self.fields, self.build = tuple(fields), build

    def read(self, cursor: Cursor) -> Any:
        values = []
        for field in self.fields:
            values.append(field.read(cursor))
        return self.build(*values)
