"""Takes records through the rules and into the store. `_commit_batch` has the whole commit order."""

import random
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from typing import Final

from msgspec import Struct, structs

from materializer.core import cascade, closing, intake, limits, names
from materializer.core.events import MemoryEvent
from materializer.core.ledger import Ledger
from materializer.errors import BadRecord
from materializer.store import audit, chores, commit, meta, quarantine
from materializer.store.commit import Commit
from materializer.store.connection import Connection, Meanwhile
from materializer.store.positions import Claim
from materializer.store.reader import now_ms
from materializer.store.view import Stale, View

_RULE_DETAILS: Final = {
    "retry_differs": "its operation_id was first seen with other content; a retry must repeat the content",
    "buffer_full": "too many writes of this memory are waiting; send what they wait for, then send it again",
}


class Record(Struct, gc=False):
    """One record of a partition, or one line of a file."""

    claim: Claim
    source: str
    offset: int
    leader_epoch: int | None
    size: int
    item: MemoryEvent | BadRecord


class Applier:
    """Its methods raise Fenced, or Unavailable with the outcome unknown. After either, claim again."""

    def __init__(
        self,
        connection: Connection,
        replica: str,
        audit_limit_bytes: int = audit.DEFAULT_LIMIT_BYTES,
        clock: Callable[[], int] = now_ms,
    ) -> None:
        self._connection = connection
        self._audit_limit_bytes = audit_limit_bytes
        self._clock = clock
        self.meta, self._packed_meta = meta.open_for_writing(connection, replica)
        self._auditor = audit.Auditor(self.meta.audit_key)
        self._chore_steps = limits.CASCADE_STEP

    def apply(self, records: Iterable[Record]) -> None:
        """Commit the records in order, in as many commits as their size calls for.

        The next batch is drawn while Redis commits the last, so an iterator that decodes costs no wait.
        """
        batches = _batches(records)
        ready = deque(islice(batches, 1))
        while ready:
            self._apply_contended(
                ready.popleft(), limits.CASCADE_STEP, lambda: ready.extend(islice(batches, 1))
            )

    def _apply_contended(self, batch: Sequence[Record], steps: int, meanwhile: Meanwhile = None) -> None:
        while True:
            try:
                self._commit_batch(batch, steps, meanwhile)
                return
            except Stale:
                # Another worker touches the same records. Less work fits between its commits.
                time.sleep(random.uniform(0, 0.002))
                steps = max(1, steps // 2)
                if half := len(batch) // 2:
                    self._apply_contended(batch[:half], steps)
                    batch = batch[half:]

    def _commit_batch(self, batch: Sequence[Record], steps: int, meanwhile: Meanwhile) -> None:
        view = View(self._connection)
        ledger = Ledger(view, self._clock(), steps)
        events = [record.item for record in batch if not isinstance(record.item, BadRecord)]
        ids = [names.id_of(event.tenant_id, event.workflow_id, event.memory_key) for event in events]
        intake.prefetch(ledger, events, ids)

        work, deliveries, next_id = Commit(meanwhile=meanwhile), [], iter(ids).__next__
        for record in batch:
            source, offset, item = record.source, record.offset, record.item
            if isinstance(item, BadRecord):
                delivery = audit.Delivery(source, offset, "quarantined", item.cause)
            else:
                delivery = self._auditor.describe(
                    source, offset, item, intake.receive(ledger, item, next_id())
                )
            if delivery.outcome == "quarantined":
                detail = str(item) if isinstance(item, BadRecord) else _RULE_DETAILS[delivery.reason]
                work.extra.append(
                    quarantine.add(quarantine.Quarantined(source, offset, delivery.reason, detail))
                )
            deliveries.append(delivery)
        cascade.advance(ledger)

        work.changes = closing.close(ledger)
        work.outcomes.update([delivery.outcome for delivery in deliveries])
        work.audit_entry = audit.pack_entry(deliveries)
        for last in {id(record.claim): record for record in batch}.values():
            position = structs.replace(
                last.claim.position, offset=last.offset + 1, leader_epoch=last.leader_epoch
            )
            work.moves.append((last.claim, position))
        self.submit(work, view)

    def do_chores(self) -> bool:
        """Take one bounded step of open cascades and of expiry. Returns whether anything was due."""
        at_ms, steps = self._clock(), self._chore_steps
        tenants, expired = chores.due(self._connection, at_ms, max(1, steps // 2))
        if not (tenants or expired):
            return False
        view = View(self._connection)
        ledger = Ledger(view, at_ms, max(1, steps - len(expired)))
        try:
            cascade.erase_expired(ledger, expired)
            cascade.advance(ledger, tenants)
            self.submit(Commit(closing.close(ledger), frees_memory=True), view)
        except Stale:
            self._chore_steps = max(1, steps // 2)
        else:
            self._chore_steps = min(limits.CASCADE_STEP, steps * 2)
        return True

    def submit(self, work: Commit, view: View | None = None) -> None:
        view = view or View(self._connection)
        commit.submit(self._connection, self._packed_meta, self._audit_limit_bytes, view, work)


def _batches(records: Iterable[Record]) -> Iterator[Sequence[Record]]:
    batch: list[Record] = []
    weight = size = 0
    for record in records:
        batch.append(record)
        weight += 1 if isinstance(record.item, BadRecord) else record.item.weight
        size += record.size
        if weight >= limits.COMMIT_WEIGHT or size >= limits.COMMIT_BYTES:
            yield batch
            batch, weight, size = [], 0, 0
    if batch:
        yield batch
