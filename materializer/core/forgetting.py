"""Ending generations of a memory, or retiring a memory, a workflow or a tenant for good."""

from materializer.core import names
from materializer.core.agenda import REVIEW, SWEEP, UNFENCE
from materializer.core.ledger import Ledger
from materializer.core.names import MEMORY_BYTES, TENANT_BYTES, Id
from materializer.core.records import FOREVER, Held


def forget(ledger: Ledger, id_: Id, through: int) -> None:
    """Reads are right from this commit on. The tasks that it plans erase what is left."""
    memory = ledger.edit(id_)
    _end(ledger, id_, through)
    memory.has_tombstone = True
    ledger.changes.held.append(Held(id_, through))
    if len(id_) < MEMORY_BYTES:
        ledger.plan(UNFENCE, id_, names.past(id_))
        ledger.plan(SWEEP, id_, names.past(id_))
        if len(id_) > TENANT_BYTES:
            ledger.plan(REVIEW, id_, names.past(id_))
        return
    # The generation after the last forgotten one begins, which changes what citing it is worth too.
    for generation in [number for number in memory.cited_through if number <= through + 1]:
        ledger.plan(REVIEW, names.node(id_, generation, 0), names.past(names.node(id_, generation, FOREVER)))
        if generation <= through:
            del memory.cited_through[generation]


def sweep(ledger: Ledger, id_: Id) -> None:
    """Remove a record that the tombstone of its workflow or tenant has made redundant."""
    memory = ledger.edit(id_)
    if memory.forgotten_through:
        ledger.changes.fences[id_] = 0
    _end(ledger, id_, FOREVER)
    memory.forgotten_through, memory.has_tombstone = 0, False
    memory.cited_through.clear()


def _end(ledger: Ledger, id_: Id, through: int) -> None:
    for generation, state in ledger.memory(id_).generations.items():
        if generation <= through:
            for (revision, _), head in state.heads.items():
                if head.expires_at is not None:
                    ledger.changes.expiries[names.node(id_, generation, revision)] = None
    ledger.end_generations(id_, through)
