"""Reads the store for one unit of work, and notes all that was read so that its commit can check it."""

from collections.abc import Collection, Sequence
from itertools import chain, islice
from typing import Final

from materializer.core.model.names import TENANT_BYTES, Id, Node
from materializer.core.txn.effects import GenerationKey, Index, Recalled
from materializer.core.txn.task_queue import LOWERING_END
from materializer.store import keys
from materializer.store.client.connection import Command, Connection, lex_range
from materializer.store.memories import fences, integrity, proof_cache
from materializer.store.memories.root_cache import RootCache

STAMP_BYTES: Final = 8
ABSENT: Final = bytes(STAMP_BYTES)
_KEYS_PER_CALL: Final = 2000
_SHORT_RANGE: Final = 8  # Members.


class Stale(Exception):
    """Another commit changed something that this unit of work had read. Do the work again."""


class View:
    """Implements `StoredState` on Redis.

    Each root record starts with a stamp: random bytes that name the commit that wrote it. `stamps` and
    `ranges` say what was read, and a commit is refused as stale if any of that has changed.
    """

    def __init__(self, connection: Connection, cache: RootCache | None = None) -> None:
        self._connection, self._cache = connection, cache
        self._preloaded: dict[bytes, bytes | None] = {}
        self._fences: dict[Id, int] = {}  # Those that were looked up and found.
        self._has_listed_fences = False
        self._short_ranges: dict[tuple[Index, bytes, bytes], list[bytes]] = {}  # Prefetched, and whole.
        self.stamps: dict[bytes, bytes] = {}
        self.ranges: list[tuple[bytes, bytes, bytes, int]] = []  # Key, bounds, and how many lay between.

    def preload(self, values: dict[bytes, bytes | None]) -> None:
        """Take strings that the caller has read together, so that they are not fetched again."""
        self._preloaded = values

    def preloaded(self, key: bytes) -> bytes | None:
        return self._preloaded[key]

    def has_root(self, id_: Id) -> bool:
        """Return whether an ID has a root record. The ID must be among those preloaded."""
        return self._preloaded[keys.ROOT + id_] is not None

    def stamp_of(self, id_: Id) -> bytes:
        """Return the stamp of a root that has been read."""
        return self.stamps[keys.ROOT + id_]

    def absent_roots(self) -> list[Id]:
        """Return the IDs that were found to have no root."""
        absent = [key for key, stamp in self.stamps.items() if stamp == ABSENT]
        return [key.removeprefix(keys.ROOT) for key in absent if key.startswith(keys.ROOT)]

    def roots(self, ids: Sequence[Id]) -> list[bytes | None]:
        wanted = [keys.ROOT + id_ for id_ in ids]
        if wanted and self._cache and self._cache.has_all(wanted):
            return self.stamped(wanted)
        # A root can come and turn into a fence, and then only this stamp shows that anything happened.
        before = self.stamps.get(keys.FENCE_STAMP)
        roots = self.stamped([keys.FENCE_STAMP, *wanted])[1:]
        if before not in (None, self.stamps[keys.FENCE_STAMP]) and not self._fences_hold(besides=ids):
            raise Stale
        return roots

    def note_fence_stamp(self) -> None:
        """Make the commit check the stamp of the fences, which `roots` skips when all are in the cache."""
        if keys.FENCE_STAMP not in self.stamps:
            self.stamped([keys.FENCE_STAMP])

    def renew_fence_stamp(self) -> bool:
        """Read the stamp of the fences again. Return whether it has changed, and no fence that was read has.

        All fences share that stamp, so a commit that it made stale may be sent again as it is.
        """
        if (before := self.stamps.get(keys.FENCE_STAMP)) is None:
            return False
        [now] = _stamps_of(self._get([keys.FENCE_STAMP]))
        if now == before or not self._fences_hold():
            return False
        self.stamps[keys.FENCE_STAMP] = now
        return True

    def _fences_hold(self, besides: Collection[Id] = ()) -> bool:
        """Return whether each ID that had no root still has the fence that it had, or still has none."""
        if self._has_listed_fences:
            return False
        ids = list({*self.absent_roots()}.difference(besides).union(self._fences))
        return fences.look_up(self._connection, ids) == self._fences

    def has_fences(self) -> bool:
        return self.stamps[keys.FENCE_STAMP] != ABSENT

    def fences(self, ids: Sequence[Id]) -> dict[Id, int]:
        found = fences.look_up(self._connection, ids) if ids else {}
        self._fences |= found
        return found

    def fenced(self, start: bytes, end: bytes, limit: int) -> list[Id]:
        self.roots([])
        self._has_listed_fences = True
        return [id_ for id_, _ in islice(fences.between(self._connection, start, end), limit)]

    def rows(self, wanted: Sequence[tuple[GenerationKey, Sequence[bytes]]]) -> list[list[bytes | None]]:
        commands: list[Command] = []
        for generation_key, fields in wanted:
            # Every change to rows restamps their root, so the same stamp afterwards proves them current.
            commands += [
                ("HMGET", keys.rows(generation_key), *fields),
                _read_stamp(keys.ROOT + generation_key[0]),
            ]
        replies = self._connection.pipeline(commands)
        if replies[1::2] != [self.stamps[keys.ROOT + generation_key[0]] for generation_key, _ in wanted]:
            raise Stale
        for (generation_key, _), found in zip(wanted, replies[::2], strict=True):
            if not any(found):
                integrity.check_rows(
                    self._connection, generation_key, self.stamps[keys.ROOT + generation_key[0]]
                )
        return replies[::2]

    def members(self, index: Index, start: bytes, end: bytes, limit: int) -> list[bytes]:
        key, low, high = keys.index(index, start[:TENANT_BYTES]), b"(" + start, b"(" + end
        if (page := self._short_ranges.get((index, start, end))) is None:
            page = self._connection.call(*lex_range(key, start, end, limit))
        page = page[:limit]
        self.ranges.append((key, low, b"[" + page[-1] if len(page) == limit else high, len(page)))
        return page

    def prefetch_members(self, index: Index, ranges: Sequence[tuple[bytes, bytes]]) -> list[bytes]:
        pages = self._connection.pipeline(
            lex_range(keys.index(index, start[:TENANT_BYTES]), start, end, _SHORT_RANGE + 1)
            for start, end in ranges
        )
        found = zip(ranges, pages, strict=True)
        short = {(index, *bounds): page for bounds, page in found if len(page) <= _SHORT_RANGE}
        self._short_ranges |= short
        return list(chain.from_iterable(short.values()))

    def prefetch_open_tasks(self, tenants: Sequence[Id]) -> None:
        # Their stamps are noted only if they are asked for, so no other tenant can make the commit stale.
        wanted = list(map(keys.task_queue_stamp, tenants))
        self._preloaded |= zip(wanted, self._get(wanted), strict=True)

    def has_open_tasks(self, tenant: Id) -> bool:
        key = keys.task_queue_stamp(tenant)
        if key not in self.stamps:
            self.stamped([key])
        return self.stamps[key] != ABSENT

    def tasks(self, tenant: Id, limit: int) -> list[bytes]:
        return list(self._connection.call("ZRANGE", keys.index("agenda", tenant), 0, limit - 1))

    def remember(self, sources: tuple[Node, ...], ids: Collection[Id] | None) -> None:
        roots = [keys.ROOT + id_ for id_ in ids or ()]
        proof_cache.for_connection(self._connection).put(sources, roots, [self.stamps[key] for key in roots])

    def recall(self, sources: tuple[Node, ...]) -> Recalled:
        known = proof_cache.for_connection(self._connection)
        if (proof := known.get(sources)) is None:
            return None
        roots, stamps = proof
        if not roots:
            return "too_far"
        if stamps == _stamps_of(self._get(roots)):
            return "proven"
        known.drop(sources)
        return None

    def lowering_tasks(self, tenant: Id, limit: int, unchanged: Collection[Id]) -> list[bytes] | None:
        roots = [keys.ROOT + id_ for id_ in unchanged]
        tasks = ("ZRANGEBYLEX", keys.index("agenda", tenant), "-", b"(" + LOWERING_END, "LIMIT", 0, limit)
        page, *stamps = self._connection.pipeline([tasks, *map(_read_stamp, roots)])
        return page if stamps == [self.stamps[key] for key in roots] else None

    def stamped(self, wanted: list[bytes]) -> list[bytes | None]:
        """Read strings that start with a stamp. Note the stamps, and return the strings without them."""
        if self._preloaded and all(key in self._preloaded for key in wanted):
            values = [self._preloaded[key] for key in wanted]
        else:
            values = self._get(wanted) if self._cache is None else self._cache.read(wanted, self._get)
        self.stamps.update(zip(wanted, _stamps_of(values), strict=True))
        return [value and value[STAMP_BYTES:] for value in values]

    def _get(self, wanted: list[bytes]) -> list[bytes | None]:
        chunks = [wanted[start : start + _KEYS_PER_CALL] for start in range(0, len(wanted), _KEYS_PER_CALL)]
        return list(chain.from_iterable(self._connection.call("MGET", *chunk) for chunk in chunks))


def _read_stamp(key: bytes) -> Command:
    return ("GETRANGE", key, 0, STAMP_BYTES - 1)


def _stamps_of(values: list[bytes | None]) -> list[bytes]:
    return [value[:STAMP_BYTES] if value else ABSENT for value in values]


class LooseView(View):
    """A view that never raises Stale, for an estimate that takes too long to restart at every commit."""

    def roots(self, ids: Sequence[Id]) -> list[bytes | None]:
        return self.stamped([keys.FENCE_STAMP, *[keys.ROOT + id_ for id_ in ids]])[1:]

    def rows(self, wanted: Sequence[tuple[GenerationKey, Sequence[bytes]]]) -> list[list[bytes | None]]:
        return self._connection.pipeline(
            ("HMGET", keys.rows(generation_key), *fields) for generation_key, fields in wanted
        )
