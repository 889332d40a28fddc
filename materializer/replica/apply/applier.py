"""Takes records through the rules and into the store. `Applier._commit_batch` shows one commit in order."""

import random
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import islice
from typing import Final

from msgspec import structs

from materializer.core.model import levels, limits, names
from materializer.core.model.events import MemoryEvent
from materializer.core.model.receipts import ReceiptRequest
from materializer.core.rules import apply, batch_end, cascade
from materializer.core.sync import merge_facts
from materializer.core.sync.facts import Bundle, Repair
from materializer.core.txn.transaction import Transaction
from materializer.errors import BadRecord, MaterializerError
from materializer.replica.apply import track_beacons, track_purges
from materializer.replica.apply.records import InputRecord, batches
from materializer.replica.apply.tenant_filter import TenantNotHeld
from materializer.replication.dismissals import Dismissal
from materializer.replication.partitions import Position
from materializer.replication.progress import Progress
from materializer.replication.receipt_drafts import ReceiptPart
from materializer.store import meta
from materializer.store.client.connection import Command, Connection, Meanwhile
from materializer.store.client.request_size import TooLarge, indivisible
from materializer.store.memories import commit, due_work, integrity, waits
from materializer.store.memories.commit import AuditLimits, Commit
from materializer.store.memories.root_cache import RootCache
from materializer.store.memories.view import Stale, View
from materializer.store.records import (
    audit,
    dismissals,
    mistakes,
    quarantine,
    receipt_drafts,
    receipts,
    scrub,
)
from materializer.store.records.quarantine import Quarantined
from materializer.store.replication import epochs
from materializer.store.replication.clock import agreed_ms
from materializer.store.replication.positions import Claim

RULE_DETAILS: Final = {
    "retry_differs": "its operation_id was first seen with other content; a retry must repeat the content",
    "buffer_full": "too many writes of this memory are waiting; send what they wait for, then send it again",
}
_CACHE_PAUSE_S: Final = 5  # Workers that share memories lose one batch to the cache in this time, at most.


class Applier:
    """Commits records and background work to one replica's store.

    Its methods raise OwnershipLost, or Unavailable with the outcome unknown. After either, claim again.
    """

    def __init__(
        self,
        connection: Connection,
        replica: str,
        audit_limits: AuditLimits | None = None,
        *,
        home: str | None = None,
        clock: Callable[[], int] | None = None,
        on_quarantine: Callable[[Quarantined], object] = lambda _: None,
        cache_bytes: int = 0,
    ) -> None:
        """`home` is the home topic, if the records come from Kafka. `cache_bytes` bounds its `RootCache`."""
        self.connection = connection
        self._audit_limits = audit_limits or AuditLimits()
        self._home, self._on_quarantine = home, on_quarantine
        self._clock = clock or (lambda: agreed_ms(connection))
        level = levels.NEWEST if home is None else None  # A new store learns its level from the log.
        self.meta, self.packed_meta = meta.open_for_writing(connection, replica, level)
        self._auditor = audit.Auditor(self.meta.audit_key)
        self._background_steps = limits.CASCADE_STEP
        self._cache_bytes = cache_bytes
        self._start_cache(cache_bytes, limits.CACHE_SECONDS)

    def _start_cache(self, most_bytes: int, seconds: float) -> None:
        """Replace the cache by an empty one. The first commit after `seconds` replaces it again."""
        self._cache, self._cache_ends_at = RootCache(most_bytes), time.monotonic() + seconds

    def apply(self, records: Iterable[InputRecord]) -> None:
        """Commit the records in order, in as many commits as their size calls for.

        The next batch is read while Redis commits the last, so an iterator that decodes costs no wait.
        """
        remaining = batches(records)
        ready = deque(islice(remaining, 1))
        while ready:
            self._apply_batch(
                ready.popleft(), limits.CASCADE_STEP, lambda: ready.extend(islice(remaining, 1))
            )

    def _apply_batch(self, batch: Sequence[InputRecord], steps: int, meanwhile: Meanwhile = None) -> None:
        """Commit a batch with up to `steps` of cascade, halving both until the commits succeed."""
        while True:
            try:
                self._commit_batch(batch, steps, meanwhile)
                return
            except Stale:
                # An old entry may be the only cause, so try again without the cache.
                if len(self._cache) > 0:
                    self._start_cache(most_bytes=0, seconds=_CACHE_PAUSE_S)
                    continue
                # Another worker touches the same records. Less work fits between its commits.
                time.sleep(random.uniform(0, 0.002))
            except TooLarge as error:
                if len(batch) == steps == 1:
                    raise indivisible(f"The record at {batch[0].source}@{batch[0].offset}", error) from None
            steps = max(1, steps // 2)
            if half := len(batch) // 2:
                self._apply_batch(batch[:half], steps)
                batch = batch[half:]

    def _commit_batch(self, batch: Sequence[InputRecord], steps: int, meanwhile: Meanwhile) -> None:
        """Make one commit, from loading to writing."""
        # 1. Load the memories that the batch touches.
        view = View(self.connection, self._cache)
        txn = Transaction(view, self._clock(), steps, self.meta.format)
        events = [record.item for record in batch if type(record.item) is MemoryEvent]
        ids = [names.id_of(event.tenant_id, event.workflow_id, event.memory_key) for event in events]
        apply.prefetch(txn, events, ids)
        if len(events) < len(batch):
            txn.prefetch([record.item.id for record in batch if isinstance(record.item, Bundle)])

        # 2. Decide, in memory.
        work = Commit(meanwhile=meanwhile, is_divisible=len(batch) > 1 or steps > 1)
        with self._stale_on_error(view):
            deliveries, refused = self._run_rules(txn, batch, iter(ids), work)
            cascade.advance(txn)
            work.changes = batch_end.finish(txn)
        if isinstance(batch[0].item, Bundle):
            work.changes.held = [structs.replace(each, is_imported=True) for each in work.changes.held]
        work.changes.requests = receipts.still_open(self.connection, work.changes.requests)
        parts = [record.item for record in batch if type(record.item) is ReceiptPart]
        work.extra += receipt_drafts.take(self.connection, parts, self.meta.replica)

        # 3. Account for every record: outcome counts, the audit trail and quarantine.
        work.outcomes.update([delivery.outcome for delivery in deliveries])
        del work.outcomes["merged"]  # Outcomes count memory events.
        work.extra += mistakes.count(events, txn.now_ms)
        if self._home is not None:
            has_rejected = work.outcomes["rejected"] > 0
            work.extra += track_purges.note_forgotten_content(self.connection, txn, batch, has_rejected)
        work.audit_entry = audit.pack_entry(
            scrub.withhold_names(self.connection, deliveries, work.changes.erased)
        )
        dismissed = dismissals.find(self.connection, refused)
        refused = [each for each, dismissal in zip(refused, dismissed, strict=True) if dismissal is None]
        work.extra += [command for each in refused for command in quarantine.add(each)]
        work.on_success += [partial(self._on_quarantine, each) for each in refused]

        # 4. Move each partition's position past the batch, with what its beacons prove.
        self._advance_positions(batch, epochs.highest_plausible({each.writer_epoch for each in events}), work)

        # 5. Write all of it atomically, if nothing that was read has changed.
        self.submit(work, view)

    @contextmanager
    def _stale_on_error(self, view: View) -> Iterator[None]:
        """Turn an error in the block into Stale, if what the view has read has changed.

        Records of different moments, such as a cached root and a new task, may not fit together.
        """
        try:
            yield
        except (Stale, MaterializerError):
            raise
        except Exception:
            self.submit(Commit(frees_memory=True), view)  # It writes nothing, and checks all that was read.
            raise

    def _run_rules(
        self, txn: Transaction, batch: Sequence[InputRecord], event_ids: Iterator[names.Id], work: Commit
    ) -> tuple[list[audit.Delivery], list[Quarantined]]:
        """Apply each record to the transaction. Return the audit records, and what goes into quarantine."""
        deliveries: list[audit.Delivery] = []
        refused: list[Quarantined] = []
        for record in batch:
            source, offset, item = record.source, record.offset, record.item
            if type(item) is MemoryEvent:
                decision = apply.apply_event(txn, item, next(event_ids))
                deliveries.append(self._auditor.describe(source, offset, item, decision))
                if decision.outcome == "quarantined":
                    refused.append(_refused_by_rule(record, decision.reason))
            elif isinstance(item, BadRecord):
                deliveries.append(audit.Delivery(source, offset, "quarantined", item.cause))
                refused.append(_refused_as_bad(record, item, self.meta.replica))
            elif isinstance(item, Dismissal):
                work.extra += [dismissals.keep(item)] if item.digest else []
            elif isinstance(item, Repair):
                if item.replica != self.meta.replica:
                    work.extra += map(waits.note_ask, item.asks)
                if item.bundle is not None:
                    reason = "repair" if merge_facts.merge(txn, item.bundle) else "partial_repair"
                    delivery = audit.Delivery(source, offset, "merged", reason, source_region=item.replica)
                    deliveries.append(delivery)
            elif isinstance(item, Bundle) and not merge_facts.merge(txn, item):
                refused.append(_refused_by_rule(record, "buffer_full"))
        return deliveries, refused

    def _advance_positions(self, batch: Sequence[InputRecord], writer_epoch: int, work: Commit) -> None:
        """Add the new position of each partition in the batch to the commit."""
        by_claim: dict[int, list[InputRecord]] = defaultdict(list)
        for record in batch:
            by_claim[id(record.claim)].append(record)
        for records in by_claim.values():
            last = records[-1]
            progress = last.claim.position.progress
            if self._home is not None:
                progress = track_beacons.track(self.connection, self.meta.replica, self._home, records, work)
                progress.writer_epoch = epochs.highest_plausible([progress.writer_epoch, writer_epoch])
                work.extra += track_purges.take_reports(self.connection, records, progress)
                if work.changes.requests:
                    work.extra += _place_receipts(records, progress, work.changes.requests)
            position = structs.replace(
                last.claim.position, offset=last.offset + 1, leader_epoch=last.leader_epoch, progress=progress
            )
            work.moves.append((last.claim, position))

    def do_background_work(self) -> bool:
        """Take one bounded step of open cascades and of expiry. Returns whether anything was due."""
        at_ms, steps = self._clock(), self._background_steps
        tenants, expired = due_work.due(self.connection, at_ms, max(1, steps // 2))
        if not (tenants or expired):
            return False
        view = View(self.connection)
        txn = Transaction(view, at_ms, max(1, steps - len(expired)), self.meta.format)
        try:
            with self._stale_on_error(view):
                cascade.erase_expired(txn, expired)
                cascade.advance(txn, tenants)
                changes = batch_end.finish(txn)
            self.submit(Commit(changes, frees_memory=True, is_divisible=steps > 1), view)
        except (Stale, TooLarge) as error:
            if isinstance(error, TooLarge) and steps == 1:
                raise indivisible("One step of a cascade or an expiry", error) from None
            self._background_steps = max(1, steps // 2)
        else:
            self._background_steps = min(limits.CASCADE_STEP, steps * 2)
        return True

    def move(self, claim: Claim, position: Position, extra: Iterable[Command] = ()) -> None:
        """Commit a position for one partition, together with any `extra` commands."""
        self.submit(Commit(moves=[(claim, position)], extra=list(extra)))

    def submit(self, work: Commit, view: View | None = None) -> None:
        """Check that the store has lost no keys, and commit. Raises Stale if what `view` read has changed."""
        view = view or View(self.connection)
        integrity.check(self.connection, view.absent_roots())
        send = partial(commit.submit, self.connection, self.packed_meta, self._audit_limits, view, work)
        try:
            roots = send()
        except Stale:
            if not view.renew_fence_stamp():
                raise
            roots = send()
        if time.monotonic() >= self._cache_ends_at:
            self._start_cache(self._cache_bytes, limits.CACHE_SECONDS)
        self._cache.keep(roots)
        for report in work.on_success:
            report()


def _place_receipts(
    records: Sequence[InputRecord], progress: Progress, requests: list[ReceiptRequest]
) -> Iterator[Command]:
    """Note the newest beacons on a partition for the receipts whose forgets it has just delivered."""
    operations = {each.item.operation_id for each in records if type(each.item) is MemoryEvent}
    ticks = {name: chain.latest.tick for name, chain in progress.chains.items()}
    for receipt_id in {request.receipt_id for request in requests}:
        if any(receipt_id in operation for operation in operations):
            yield from receipts.note_place(receipt_id, ticks)


def _refused_by_rule(record: InputRecord, reason: str) -> Quarantined:
    was_dropped = reason == "buffer_full"  # A retry that differs is still offered to the lineage.
    # A dropped write has to be sent again, and no dismissal may hide that it was dropped a second time.
    digest = None if was_dropped else record.digest()
    detail = RULE_DETAILS[reason]
    return Quarantined(
        record.source, record.offset, reason, detail, was_dropped, record.checksum, digest, reason
    )


def _refused_as_bad(record: InputRecord, fault: BadRecord, replica: str) -> Quarantined:
    ground = f"{fault.cause} at {replica}" if isinstance(fault, TenantNotHeld) else fault.cause
    place = record.source, record.offset
    return Quarantined(
        *place, fault.cause, str(fault), fault.may_withhold, record.checksum, record.digest(), ground
    )
