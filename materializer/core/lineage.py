"""One generation of one memory, opened for a unit of work: its summary, and its rows on demand.

Rows live inside the memory's root record while they are few and small, so that a typical memory costs one
read and one write. Past that they spill into a hash, and work touches only the rows that it needs.
"""

from collections.abc import Iterable
from struct import Struct
from typing import Any, Final, TypeVar

from msgspec import msgpack

from materializer.core import names
from materializer.core.changes import Changes, Line, StoredState
from materializer.core.names import Id, Node
from materializer.core.records import Memory, Operation, Revision

T = TypeVar("T")

pack: Final = msgpack.Encoder().encode
_REVISION: Final = msgpack.Decoder(Revision)
_OPERATION: Final = msgpack.Decoder(Operation)
_NUMBERS: Final = msgpack.Decoder(list[int])
_NOTHING: Final = pack([])  # Unpacks as any row with only defaults.
_EMPTY: Final = {_NOTHING, pack(Revision()), pack(Operation())}

_tagged: Final = Struct(">cQ").pack
_BASELINES: Final = b"B"
_RETRIES: Final = b"R"


def revision_key(revision: int) -> bytes:
    return _tagged(b"r", revision)


def operation_key(operation: bytes) -> bytes:
    return b"o" + operation


def body_key(part: int, revision: int, content_hash: bytes) -> bytes:
    return _tagged(b"%d" % part, revision) + content_hash


class Lineage:
    """Rows that it returns are changed in place. `write_to` finds out which ones were."""

    __slots__ = (
        "_bodies",
        "_open",
        "_packed",
        "_stored",
        "generation",
        "id",
        "memory",
        "reshaped",
        "state",
    )

    def __init__(self, stored: StoredState, id_: Id, memory: Memory, generation: int) -> None:
        self.id = id_
        self.memory = memory
        self.generation = generation
        self.state = state = memory.generations[generation]
        self.reshaped = False  # Ancestry changed in a way that the heads' corrections do not reflect.
        self._stored = stored
        # All rows when inline. When spilled, those fetched so far, with b"" for an absent one.
        self._packed: dict[bytes, bytes] = {} if state.rows is None else state.rows
        self._open: dict[bytes, Any] = {}
        self._bodies: dict[bytes, bytes | None] = {}

    @property
    def line(self) -> Line:
        return self.id, self.generation

    def node(self, revision: int) -> Node:
        return names.node(self.id, self.generation, revision)

    def revision(self, revision: int) -> Revision:
        key = _tagged(b"r", revision)
        return self._open.get(key) or self._row(key, _REVISION)

    def operation(self, operation: bytes) -> Operation:
        key = b"o" + operation
        return self._open.get(key) or self._row(key, _OPERATION)

    def baselines(self) -> list[int]:
        """The revisions at which a baseline has joined, ascending."""
        return self._open.get(_BASELINES) or self._row(_BASELINES, _NUMBERS)

    def retries(self) -> list[int]:
        """The revisions at which a write was refused as a retry, ascending."""
        return self._open.get(_RETRIES) or self._row(_RETRIES, _NUMBERS)

    def body(self, part: int, revision: int, content_hash: bytes) -> bytes | None:
        """A stored body. It is held with a leading byte, so that empty content differs from none."""
        key = body_key(part, revision, content_hash)
        held = self._bodies[key] if key in self._bodies else self._fetch(key)
        return held[1:] if held else None

    def put_body(self, part: int, revision: int, content_hash: bytes, body: bytes | None) -> None:
        self._bodies[body_key(part, revision, content_hash)] = None if body is None else b"=" + body

    def unfetched(self, keys: Iterable[bytes]) -> list[bytes]:
        return [] if self.state.rows is not None else [key for key in keys if key not in self._packed]

    def take(self, keys: Iterable[bytes], rows: Iterable[bytes | None]) -> None:
        self._packed.update((key, row or b"") for key, row in zip(keys, rows, strict=True))

    def prefetch(self, keys: Iterable[bytes]) -> None:
        """Fetch several rows in one round trip. Only speed depends on it."""
        if wanted := self.unfetched(keys):
            self.take(wanted, self._stored.rows([(self.line, wanted)])[0])

    def is_fetched(self, revision: int) -> bool:
        return self.state.rows is not None or _tagged(b"r", revision) in self._packed

    def _fetch(self, key: bytes) -> bytes | None:
        if self.state.rows is None and key not in self._packed:
            self.prefetch([key])
        return self._packed.get(key)

    def _row(self, key: bytes, decoder: msgpack.Decoder[T]) -> T:
        row: T = self._open.setdefault(key, decoder.decode(self._fetch(key) or _NOTHING))
        return row

    def write_to(self, changes: Changes, inline_bytes: int) -> None:
        """Pack the changed rows: into the summary if all rows fit `inline_bytes`, else into `changes`."""
        packed, changed = self._packed, self._bodies
        for key, row in self._open.items():
            new = pack(row)
            if new in _EMPTY:
                if packed.get(key):
                    changed[key] = None
            elif new != packed.get(key):
                changed[key] = new
        if not changed:
            return
        if self.state.rows is None:
            changes.rows[self.line] = changed
            return
        for key, value in changed.items():
            if value is None:
                packed.pop(key, None)
            else:
                packed[key] = value
        if sum(map(len, packed.values())) + 16 * len(packed) > inline_bytes:
            changes.rows[self.line] = dict(packed)
            self.state.rows = None
