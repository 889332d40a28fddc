"""One generation of one memory, opened for a transaction: its summary, and its rows on demand."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable
from struct import Struct
from typing import Any, Final, TypeVar

from msgspec import msgpack

from materializer.core.model import names
from materializer.core.model.names import Id, Node
from materializer.core.model.records import CONTENT, Memory, Operation, Revision, VersionKey
from materializer.core.txn import slots
from materializer.core.txn.effects import Effects, GenerationKey, StoredState
from materializer.core.txn.rows import Rows, Spilled

T = TypeVar("T")

pack: Final = msgpack.Encoder().encode
_REVISION: Final = msgpack.Decoder(Revision)
_OPERATION: Final = msgpack.Decoder(Operation)
_NUMBERS: Final = msgpack.Decoder(list[int])
_SOURCES: Final = msgpack.Decoder(dict[int, slots.Sources])  # By place in the page.
_NOTHING: Final = pack([])  # Unpacks as any row with only defaults.
_EMPTY: Final = {_NOTHING, pack({}), pack(Revision()), pack(Operation())}

_tagged: Final = Struct(">cQ").pack
body_key: Final = Struct(">BQ32s").pack  # Of a part, a revision and a content hash.
BODY_MARK: Final = b"="  # Leads a stored body, so that empty content differs from none.
_BASELINES: Final = b"B"
_RETRIES: Final = b"R"
_UNJOINED: Final = b"U"


def revision_key(revision: int) -> bytes:
    return _tagged(b"r", revision)


def page_key(revision: int) -> bytes:
    return _tagged(b"p", revision // slots.PER_PAGE)


def sources_key(revision: int) -> bytes:
    return _tagged(b"s", revision // slots.PER_PAGE)


def revision_keys(revisions: Iterable[int]) -> list[bytes]:
    """Return the keys of every row that opening these revisions can need."""
    wanted = set(revisions)
    pages = {max(0, revision - back) // slots.PER_PAGE for revision in wanted for back in (0, 1)}
    keys = [_tagged(tag, page) for page in pages for tag in (b"p", b"s")]
    return keys + [_tagged(b"r", revision) for revision in wanted]


def operation_key(operation: bytes) -> bytes:
    return b"o" + operation


def keys_for_writes(revisions: Iterable[int], operations: Iterable[bytes]) -> list[bytes]:
    """Return the keys of the rows that applying these writes usually needs."""
    around = [revision + near for revision in revisions for near in (-1, 0, 1)]
    return [*revision_keys(around), *map(operation_key, operations), _UNJOINED]


def insert_new(items: list[Any], item: int | bytes) -> bool:
    """Insert an item into a sorted list unless it is there already. Return whether it was inserted."""
    if not items or items[-1] < item:
        items.append(item)
        return True
    place = bisect_left(items, item)
    if items[place] == item:
        return False
    items.insert(place, item)
    return True


class Lineage:
    """An open generation. Callers change its rows in place, and `write_to` finds out which changed."""

    __slots__ = (
        "_open",
        "_revisions",
        "_sources",
        "expiring",
        "generation",
        "id",
        "memory",
        "reshaped",
        "rows",
        "state",
    )

    def __init__(self, stored: StoredState, id_: Id, memory: Memory, generation: int) -> None:
        self.id = id_
        self.memory = memory
        self.generation = generation
        self.state = state = memory.generations[generation]
        self.reshaped = False  # Ancestry changed in a way that the heads' corrections do not reflect.
        self.expiring: set[int] = set()  # Revisions whose `due_at` has to be worked out again.
        self.rows: Rows = Spilled(stored, (id_, generation)) if state.rows is None else state.rows
        self._revisions: dict[int, Revision] = {}
        self._open: dict[bytes, Any] = {}
        self._sources: dict[int, dict[int, slots.Sources]] = {}  # Unpacked pages of sources, by number.

    @property
    def generation_key(self) -> GenerationKey:
        return self.id, self.generation

    @property
    def has_open_rows(self) -> bool:
        """Return whether any row is unpacked. Its packed form may be out of date until `write_to`."""
        return bool(self._revisions or self._open)

    def node(self, revision: int) -> Node:
        return names.node(self.id, self.generation, revision)

    def revision(self, revision: int) -> Revision:
        """Open a revision's row. Changes to it are kept."""
        row = self._revisions.get(revision)
        if row is None:
            row = self._revisions[revision] = self.peek(revision)
        return row

    def peek(self, revision: int) -> Revision:
        """Return a revision's row as stored. Changes to it are not kept."""
        rows, key = self.rows, _tagged(b"r", revision)
        if type(rows) is Spilled and key not in rows.known:
            rows.prefetch(revision_keys([revision]))
        if packed := rows.get(key):
            return _REVISION.decode(packed)
        if revision <= self.state.top and (slot := self.slot(revision))[0]:
            previous_hash = slots.content_hash(self.slot(revision - 1))
            sources = self._source_page(revision // slots.PER_PAGE).get(revision % slots.PER_PAGE)
            return slots.unpack(revision, slot, previous_hash, sources, self.id)
        return Revision()

    def _source_page(self, page: int) -> dict[int, slots.Sources]:
        if page not in self._sources:
            packed = self.rows.get(_tagged(b"s", page))
            self._sources[page] = _SOURCES.decode(packed) if packed else {}
        return self._sources[page]

    def known_revisions(self) -> list[int]:
        """Return the revisions in use, ascending. If the rows are spilled, only the fetched ones count."""
        found = set()
        for key, packed in (self.rows.known if isinstance(self.rows, Spilled) else self.rows).items():
            if packed and key[:1] == b"r":
                found.add(int.from_bytes(key[1:]))
            elif packed and key[:1] == b"p":
                found.update(slots.revisions_in(packed, int.from_bytes(key[1:])))
        return sorted(found)

    def operation(self, operation: bytes) -> Operation:
        return self._row(b"o" + operation, _OPERATION)

    def baselines(self) -> list[int]:
        """Return the revisions at which a baseline has joined, ascending."""
        return self._row(_BASELINES, _NUMBERS)

    def retries(self) -> list[int]:
        """Return the revisions at which a write was refused as a retry, ascending."""
        return self._row(_RETRIES, _NUMBERS)

    def unjoined_spans(self) -> list[int]:
        """Return the spans of revisions that may hold something unjoined, ascending. See `archive.SPAN`."""
        return self._row(_UNJOINED, _NUMBERS)

    def body(self, part: int, revision: int, content_hash: bytes) -> bytes | None:
        """Return a version's content or embedding, or None if that part is not stored."""
        held = self.rows.get(body_key(part, revision, content_hash))
        return held[1:] if held else None

    def put_body(self, part: int, revision: int, content_hash: bytes, body: bytes | None) -> None:
        """Store a version's content or embedding. None erases it."""
        if body is None:
            self.rows.pop(body_key(part, revision, content_hash), None)
        else:
            self.rows[body_key(part, revision, content_hash)] = BODY_MARK + body

    def slot(self, revision: int) -> bytes:
        return slots.get(self.rows.get(_tagged(b"p", revision // slots.PER_PAGE)), revision)

    def skip_plain_run(self, ref: VersionKey, lowest: int) -> VersionKey:
        """Return the version that a run of plain revisions leads down to from `ref`, at `lowest` or above.

        It unpacks none of them. It stops at a correction, at a baseline, and at an open row, whose slot may
        be out of date. If `ref` is one of those, or is not plain, it returns `ref`.
        """
        rows, revision = self.rows, ref[0]
        while revision > lowest and revision not in self._revisions:
            if isinstance(rows, Spilled) and page_key(revision) not in rows.known:
                rows.prefetch(map(page_key, [*range(lowest, revision, slots.PER_PAGE), revision]))
            if not (page := rows.get(page_key(revision))) or not (run := slots.run_length(page, revision)):
                break
            end = max(lowest, revision - run)
            revision = next(filter(self._revisions.__contains__, range(revision, end, -1)), end)
        return ref if revision == ref[0] else (revision, slots.content_hash(self.slot(revision)))

    def highest_joined(self, at_most: int) -> int:
        """Return the highest joined revision up to a bound, or 0 if there is none."""
        if at_most >= self.state.top:
            return self.state.top
        if at_most < 1 or self._has_joined(at_most):
            return max(0, at_most)
        # Joined revisions form unbroken runs, each from revision 1 or a baseline. Find where this one ends.
        baselines = self.baselines()
        place = bisect_right(baselines, at_most)
        low, high, stride = baselines[place - 1] if place else 0, at_most, 1
        while high - low > 1:
            probe = min(low + stride, (low + high) // 2)
            low, high = (probe, high) if self._has_joined(probe) else (low, probe)
            stride *= 2
        return low

    def _has_joined(self, revision: int) -> bool:
        return any(slots.content_hash(self.slot(revision)))

    def skip_content(self) -> None:
        """Make the winner's content read as empty instead of fetching it. Only reads may do this."""
        if isinstance(self.rows, Spilled) and self.state.winner:
            self.rows.take([body_key(CONTENT, *self.state.winner)], [None])

    def prefetch(self, keys: Iterable[bytes]) -> None:
        """Fetch several rows in one round trip. Only speed depends on it."""
        if isinstance(self.rows, Spilled):
            self.rows.prefetch(keys)

    def prefetch_revisions(self, revisions: Iterable[int]) -> None:
        if self.state.rows is None:
            self.prefetch(revision_keys(revisions))

    def is_fetched(self, revision: int) -> bool:
        return not isinstance(self.rows, Spilled) or _tagged(b"r", revision) in self.rows.known

    def _row(self, key: bytes, decoder: msgpack.Decoder[T]) -> T:
        row: T | None = self._open.get(key)
        if row is None:
            row = self._open[key] = decoder.decode(self.rows.get(key) or _NOTHING)
        return row

    def write_to(self, changes: Effects, level: int) -> None:
        """Pack the changed rows for a format level: into the summary if inline, else into `changes`."""
        source_pages = set()
        for revision in sorted(self._revisions):  # Ascending, because a slot builds on the one before it.
            sources = self._pack_revision(revision, self._revisions[revision], level)
            page, place = divmod(revision, slots.PER_PAGE)
            entries = self._source_page(page)
            if sources != entries.get(place):
                source_pages.add(page)
                if sources:
                    entries[place] = sources
                else:
                    del entries[place]
        for page in source_pages:
            self._put_if_changed(_tagged(b"s", page), pack(dict(sorted(self._sources[page].items()))))
        for key, row in self._open.items():
            self._put_if_changed(key, pack(row))
        if isinstance(self.rows, Spilled) and self.rows.changed:
            changes.rows[self.generation_key] = self.rows.changed

    def _pack_revision(self, revision: int, row: Revision, level: int) -> slots.Sources | None:
        """Store a revision's slot and row. Return its entry for the page of sources, if it has one."""
        plain = None
        if row.versions:
            if slots.may_be_plain(row, level):
                plain = slots.pack(revision, row, slots.content_hash(self.slot(revision - 1)), self.id)
            slot, key = plain[0] if plain else slots.beside_row(row), page_key(revision)
            if slot != slots.get(page := self.rows.get(key), revision):
                self.rows[key] = slots.put(page, revision, slot)
        self._put_if_changed(_tagged(b"r", revision), _NOTHING if plain else pack(row))
        return plain[1] if plain else None

    def _put_if_changed(self, key: bytes, new: bytes) -> None:
        if new in _EMPTY:
            if self.rows.get(key):
                self.rows.pop(key, None)
        elif new != self.rows.get(key):
            self.rows[key] = new
