"""Removes what is held only until every member has it. No read, label or digest changes.

A tombstone becomes a fence: the ID and the last forgotten generation, without the names. An invalid
revision stays invalid. History needs no collection, because `slots` packs it from the start.
"""

from materializer.core import forgetting, names
from materializer.core.agenda import UNCITE, UNLINK
from materializer.core.ledger import Ledger
from materializer.core.names import MEMORY_BYTES, TENANT_BYTES
from materializer.core.records import FOREVER, Held


def collect(ledger: Ledger, record: Held) -> None:
    """The record must be stable; see `stability`."""
    if record.receipt:
        return
    if record.revision:
        ledger.changes.gauges["invalidations"] -= 1
        return
    id_ = record.id
    memory = ledger.memory(id_)
    if not memory.has_tombstone or memory.forgotten_through != record.generation:
        return  # A wider or later forget has taken its place, and has a record of its own.
    if ledger.is_retired_by_owner(id_):
        return forgetting.sweep(ledger, id_)
    is_owner = len(id_) < MEMORY_BYTES
    if is_owner and ledger.stored.has_agenda(id_[:TENANT_BYTES]):
        return ledger.changes.held.append(record)  # Its memories may not all have been swept yet.
    ledger.edit(id_).has_tombstone = False
    if not memory.generations:
        memory.names = ()
    if is_owner or memory.is_linked:
        end = names.past(id_ if is_owner else names.node(id_, record.generation, FOREVER))
        ledger.plan(UNCITE, id_, end)
        ledger.plan(UNLINK, id_, end)
