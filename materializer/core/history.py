"""What a memory's lineage looks like to a caller."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

from materializer.core import names, reads
from materializer.core.ledger import Ledger
from materializer.core.lineage import Lineage
from materializer.core.names import Id, Node
from materializer.core.reads import State
from materializer.core.records import CONTENT, PROVEN, TAINTED, Ref
from materializer.core.versions import Version


@dataclass(frozen=True)
class HistoryEntry:
    """One version. Only a head that could be served has content: all other content is erased."""

    generation: int
    revision: int
    content_hash: str
    writer_epoch: int
    state: State | Literal["superseded"]
    is_head: bool
    invalidates: tuple[int, ...]
    sources: tuple[Version, ...]
    unnamed_sources: int  # Those that are forgotten or have not arrived.
    content: str | None = field(default=None, repr=False)


def heads(ledger: Ledger, id_: Id) -> list[HistoryEntry]:
    lineage = reads.live_lineage(ledger, id_)
    return [_entry(ledger, lineage, ref) for ref in sorted(lineage.state.heads)] if lineage else []


def newest_first(ledger: Ledger, id_: Id, before: Ref | None) -> Iterator[HistoryEntry]:
    """Every row of the memory must have been loaded."""
    if lineage := reads.live_lineage(ledger, id_):
        for revision in reversed(lineage.known_revisions()):
            if before is None or revision <= before[0]:
                refs = sorted([(revision, each) for each in lineage.peek(revision).versions], reverse=True)
                yield from [_entry(ledger, lineage, ref) for ref in refs if before is None or ref < before]


def _entry(ledger: Ledger, lineage: Lineage, ref: Ref) -> HistoryEntry:
    row, is_head = lineage.revision(ref[0]), ref in lineage.state.heads
    version = row.versions[ref[1]]
    state: State | Literal["superseded"]
    if is_head:
        state = reads.state_of(ledger, lineage, ref)
    elif row.invalid or row.withheld:
        state = "invalidated"
    else:
        state = (
            "superseded"
            if version.standing == PROVEN
            else "tainted"
            if version.standing == TAINTED
            else "unproven"
        )
    content = (lineage.body(CONTENT, *ref) or b"").decode() if state == "current" else None
    ledger.prefetch([names.split_node(source)[0] for source in version.sources])
    sources = tuple(filter(None, [_named(ledger, source) for source in version.sources]))
    return HistoryEntry(
        lineage.generation,
        ref[0],
        ref[1].hex(),
        version.writer_epoch,
        state,
        is_head,
        version.invalidates,
        sources,
        len(version.sources) - len(sources),
        content,
    )


def _named(ledger: Ledger, node: Node) -> Version | None:
    id_, generation, revision = names.split_node(node)
    known = ledger.memory(id_).names
    if known and generation > ledger.forgotten_through(id_):
        return Version(known[0], known[1], known[2], generation, revision)
    return None
