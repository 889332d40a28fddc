"""Compares a scratch store with a live replica, which it only reads.

The live one may have seen more. So where they differ, its facts are merged into the scratch store: if that
makes them equal, it had everything that was replayed.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Final

from materializer.core import telling
from materializer.core.facts import Bundle
from materializer.core.ledger import Ledger
from materializer.core.names import Id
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


def compare(scratch: Connection, live: Connection, on_progress: Callable[[int], object]) -> Comparison:
    """The scratch store is changed."""
    result = Comparison(meta.load(live).replica, totals.load(scratch).digest == totals.load(live).digest)
    for low, high in scanning.ranges(scratch):
        ours = scanning.shares(scratch, low, high)
        theirs = scanning.roots(live, list(ours))
        differing = [id_ for id_ in ours if theirs.memory(id_).digest != ours[id_]]
        result.equal += len(ours) - len(differing)
        told = list(scanning.whole(live, differing, _tell))
        replay(scratch, [("live", 0, bundle) for _, bundles in told for bundle in bundles])
        merged = scanning.roots(scratch, differing)
        for id_, (digest, _) in zip(differing, told, strict=True):
            if merged.memory(id_).digest == digest or theirs.is_retired_by_owner(id_):
                result.ahead += 1
                continue
            result.lacking += 1
            if result.lacking <= _NAMED:
                result.examples.append(Named(id_.hex(), merged.memory(id_).names))
        on_progress(result.equal + result.ahead + result.lacking)
    return result


def _tell(ledger: Ledger, id_: Id) -> tuple[bytes, list[Bundle]]:
    """A workflow's or tenant's forget is left out: it would sweep away what is yet to be compared."""
    return ledger.memory(id_).digest, [] if ledger.is_retired_by_owner(id_) else list(
        telling.bundles(ledger, id_)
    )
