"""Looks for what should have been withheld or erased and was not.

Each memory is checked against its direct sources only. Checking every memory then checks every path.
"""

from collections.abc import Iterator

from materializer.core import provenance
from materializer.core.ledger import Ledger
from materializer.core.names import Id
from materializer.core.records import TAINTED


def faults(ledger: Ledger, id_: Id, fenced_through: int) -> Iterator[str]:
    """The tenant must have no open cascade, and every row of the memory must have been loaded."""
    forgotten_through = max(ledger.forgotten_through(id_), fenced_through)
    for generation in ledger.memory(id_).generations:
        if generation <= forgotten_through:
            yield f"generation {generation} is forgotten and still stored"
        elif lineage := ledger.lineage(id_, generation):
            for revision in lineage.known_revisions():
                row = lineage.peek(revision)
                if row.invalid and (row.bodies or row.standing != TAINTED):
                    yield f"revision {revision} is invalid, and is still stored or trusted as a source"
                for content_hash, version in row.versions.items():
                    provenance.prefetch(ledger, version.sources)
                    is_erased = (
                        min(version.standing, row.standing) == TAINTED and content_hash not in row.bodies
                    )
                    standings = [provenance.standing_of(ledger, source) for source in version.sources]
                    if TAINTED in standings and not is_erased:
                        yield f"revision {revision} has a forgotten or invalid source and is not erased"
