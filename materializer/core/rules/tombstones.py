"""The life of a tombstone: a forget makes it, and collection turns it into a fence.

A tombstone is held only until every member has it. Its fence keeps the ID and the last forgotten generation,
without the names. Collection changes no read, label or digest, and an invalid revision stays invalid. History
needs no collection, because `slots` packs it from the start.
"""

from materializer.core.model import names
from materializer.core.model.events import MemoryEvent
from materializer.core.model.names import MEMORY_BYTES, TENANT_BYTES, Id
from materializer.core.model.records import FOREVER, HeldRecord
from materializer.core.txn.task_queue import REVIEW, SWEEP, UNCITE, UNFENCE, UNLINK
from materializer.core.txn.transaction import Transaction


def last_generation_ended_by(event: MemoryEvent) -> int:
    """Return the last generation that a forget ends: FOREVER unless it gives one of a memory or subject."""
    has_generations = event.memory_key is not None or event.kind == "forget_subject"
    return event.generation if event.generation and has_generations else FOREVER


def forget(txn: Transaction, id_: Id, through: int) -> None:
    """End the generations up to `through` of a memory or subject, or retire a workflow or tenant.

    Reads are right from this commit on. The tasks that it plans erase the rest: SWEEP and UNFENCE remove what
    lies under a workflow or tenant, and REVIEW taints what cites the forgotten memories.
    """
    memory = txn.edit(id_)
    txn.end_generations(id_, through)
    memory.has_tombstone, memory.has_tags = True, False
    txn.changes.held.append(HeldRecord(id_, through))
    if len(id_) < MEMORY_BYTES:
        txn.plan(UNFENCE, id_, names.upper_bound(id_))
        txn.plan(SWEEP, id_, names.upper_bound(id_))
        if len(id_) > TENANT_BYTES:
            txn.plan(REVIEW, id_, names.upper_bound(id_))
        return
    # The generation after the last forgotten one begins, which changes its trust as a source too.
    for generation in [number for number in memory.cited_through if number <= through + 1]:
        txn.plan(REVIEW, names.node(id_, generation, 0), _end_of(id_, generation))
        if generation <= through:
            del memory.cited_through[generation]


def sweep(txn: Transaction, id_: Id) -> None:
    """Remove a record that the tombstone of its workflow or tenant has made redundant."""
    memory = txn.edit(id_)
    if memory.forgotten_through:
        txn.changes.fences[id_] = 0
    txn.end_generations(id_, FOREVER)
    memory.forgotten_through, memory.has_tombstone, memory.tags = 0, False, ()
    memory.cited_through.clear()


def collect(txn: Transaction, record: HeldRecord) -> None:
    """Collect a held record that every member is proven to have. See `replication.stability`.

    For a tombstone, this clears the names and plans the removal of its citations. If that leaves the root
    record empty, `batch_end` replaces it with a fence.
    """
    if record.receipt:
        return  # It only marks a root of a receipt.
    if record.revision:  # An invalidation. The revision stays invalid.
        txn.changes.gauges["invalidations"] -= 1
        return
    id_ = record.id
    memory = txn.memory(id_)
    if not memory.has_tombstone or memory.forgotten_through != record.generation:
        return  # A wider or later forget has taken its place, and has a record of its own.
    if txn.is_retired_by_owner(id_):
        return sweep(txn, id_)
    is_owner = len(id_) < MEMORY_BYTES
    if is_owner and txn.stored.has_open_tasks(id_[:TENANT_BYTES]):
        return txn.changes.held.append(record)  # Its memories may not all have been swept yet.
    txn.edit(id_).has_tombstone = False
    if not memory.generations:
        memory.names = ()
    if is_owner:  # Even if a tag keeps its root. It swept away fences, and a store with none seems damaged.
        txn.changes.fences[id_] = memory.forgotten_through
    if is_owner or memory.is_linked:
        end = names.upper_bound(id_) if is_owner else _end_of(id_, record.generation)
        txn.plan(UNCITE, id_, end)
        txn.plan(UNLINK, id_, end)


def _end_of(id_: Id, generation: int) -> bytes:
    """Return a bound that sorts after every node of the generation."""
    return names.upper_bound(names.node(id_, generation, FOREVER))
