"""What has become of one version, whether or not it has joined."""

from collections.abc import Callable
from typing import Final, Literal, TypeAlias

from materializer.core import reads
from materializer.core.ledger import Ledger
from materializer.core.names import Id
from materializer.core.reads import State
from materializer.core.records import FENCED, RETRY, TAINTED, WAITING

Fate: TypeAlias = (
    State
    | Literal[
        "superseded", "beaten", "archived", "awaits_parent", "awaits_forget", "stale_writer_epoch", "retry"
    ]
)
_OF_PENDING: Final[dict[int, Fate]] = {WAITING: "awaits_parent", FENCED: "stale_writer_epoch", RETRY: "retry"}


def of_version(
    ledger: Ledger, id_: Id, generation: int, revision: int, is_its_hash: Callable[[bytes], bool]
) -> Fate:
    live = ledger.forgotten_through(id_) + 1
    if generation < live:
        return "forgotten"
    if (lineage := ledger.lineage(id_, generation)) is None:
        return "missing"
    state, row = lineage.state, lineage.revision(revision)
    if row.invalid:
        return "invalidated"
    if (content_hash := next(filter(is_its_hash, [*row.versions, *row.pending]), None)) is None:
        return "missing"
    if generation > live:
        return "awaits_forget"
    if (version := row.versions.get(content_hash)) is None:
        copies = row.pending[content_hash]
        statuses = [each.status for each in copies if not each.is_archived]
        return _OF_PENDING[min(statuses)] if statuses else "archived"
    ref = revision, content_hash
    if ref == state.winner:
        return reads.state_of(ledger, lineage, ref)
    if ref in state.heads and state.winner is None:
        return "conflicted"
    if row.withheld:
        return "invalidated"
    if version.standing == TAINTED or reads.is_tainted(ledger, version.sources):
        return "tainted"
    return "beaten" if ref in state.heads else "superseded"
