"""Compares a scratch store with a live replica, which it only reads.

The live one may have seen more. So where they differ, its facts are merged into the scratch store: if that
makes them equal, it had everything that was replayed.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Final, NamedTuple

from materializer.core import telling
from materializer.core.facts import Body, Bundle, Joined, Offered
from materializer.core.ledger import Ledger
from materializer.core.names import Id
from materializer.core.records import CONTENT
from materializer.replica.replay import replay
from materializer.store import meta, scanning, totals
from materializer.store.connection import Connection

_NAMED: Final = 100


@dataclass(frozen=True)
class Named:
    memory_id: str
    names: tuple[str, ...]


@dataclass
class Comparison:
    replica: str
    is_digest_equal: bool
    equal: int = 0  # Of the memories in the scratch store.
    ahead: int = 0  # The live replica has all that was replayed of them, and more.
    lacking: int = 0  # It lacks something that was replayed.
    examples: list[Named] = field(default_factory=list)  # Of those.

    @property
    def count(self) -> int:
        return self.equal + self.ahead + self.lacking


class _Told(NamedTuple):
    digest: bytes
    is_retired: bool  # By its workflow or tenant.
    bundles: list[Bundle]


def compare(scratch: Connection, live: Connection, on_progress: Callable[[int], object]) -> Comparison:
    """The scratch store is changed."""
    result = Comparison(meta.load(live).replica, totals.load(scratch).digest == totals.load(live).digest)
    for low, high in scanning.ranges(scratch):
        ids, differing = _held(scratch, low, high), {}
        for id_, ours, theirs in zip(ids, _tell_all(scratch, ids), _tell_all(live, ids), strict=True):
            if _has_all(theirs, ours) and _has_all(ours, theirs):
                result.equal += 1
            else:
                differing[id_] = theirs
        replay(scratch, [("live", 0, bundle) for each in differing.values() for bundle in each.bundles])
        ledger = scanning.roots(scratch, list(differing))
        for (id_, theirs), merged in zip(differing.items(), _tell_all(scratch, list(differing)), strict=True):
            if theirs.is_retired or _has_all(theirs, merged):
                result.ahead += 1
                continue
            result.lacking += 1
            if result.lacking <= _NAMED:
                result.examples.append(Named(id_.hex(), ledger.memory(id_).names))
        on_progress(result.count)
    return result


def _held(connection: Connection, low: bytes, high: bytes) -> list[Id]:
    """A memory whose writes all wait has no share of the digest."""
    shares = scanning.shares(connection, low, high)
    ids = [id_ for id_ in scanning.ids_in(connection, low, high) if id_ > low]
    ledger = scanning.roots(connection, ids)
    return sorted({*shares, *[id_ for id_ in ids if ledger.memory(id_).generations]})


def _tell_all(connection: Connection, ids: list[Id]) -> Iterator[_Told]:
    return scanning.whole(connection, ids, _tell)


def _tell(ledger: Ledger, id_: Id) -> _Told:
    """A workflow's or tenant's forget is left out: it would sweep away what is yet to be compared."""
    is_retired = ledger.is_retired_by_owner(id_)
    return _Told(ledger.memory(id_).digest, is_retired, [] if is_retired else [*telling.bundles(ledger, id_)])


def _has_all(one: _Told, other: _Told) -> bool:
    """The digest leaves out embeddings and writes that wait, so those are looked for by their bodies."""
    known = {
        (bundle.generation, fact.revision, fact.write.content_hash)
        for bundle in one.bundles
        for fact in bundle.facts
        if isinstance(fact, Joined | Offered)
    }
    held = _bodies(one)
    return one.digest == other.digest and all(
        held.get((version, part)) == body
        # A version without its content is dead there, perhaps for a source that the other has not seen end.
        or (version in known and (version, CONTENT) not in held)
        for (version, part), body in _bodies(other).items()
    )


def _bodies(told: _Told) -> dict[tuple[tuple[int, int, bytes], int], bytes]:
    return {
        ((bundle.generation, fact.revision, fact.content_hash), fact.part): fact.body
        for bundle in told.bundles
        for fact in bundle.facts
        if isinstance(fact, Body)
    }
