"""Collects tombstones and invalidations in bounded steps, once `replication.stability` has the proof.

`Collector._prove_and_collect` shows one collection in order.
"""

from collections.abc import Iterator
from itertools import chain
from typing import Final

from msgspec import msgpack, structs

from materializer.core.model import limits
from materializer.core.model.names import is_subject
from materializer.core.model.receipts import ISSUE_LEVEL, Proof
from materializer.core.model.records import HeldRecord
from materializer.core.rules import batch_end, cascade, tombstones
from materializer.core.sync import export_facts
from materializer.core.sync.facts import Repair
from materializer.core.txn.transaction import Transaction
from materializer.log.kafka.worker_producer import WorkerProducer
from materializer.replica.background.dismisser import Dismisser
from materializer.replica.background.receipt_closure import Job, record_stable, record_unstable
from materializer.replica.background.receipt_issuer import ReceiptIssuer
from materializer.replica.partition_ownership import PartitionOwnership
from materializer.replication import membership, stability
from materializer.replication.stability import Round
from materializer.store.client.connection import Command, Connection
from materializer.store.client.request_size import TooLarge, indivisible
from materializer.store.memories.commit import Commit
from materializer.store.memories.view import Stale, View
from materializer.store.records import scrub
from materializer.store.replication import clock, held, overview
from materializer.store.replication.overview import Overview
from materializer.store.replication.positions import Claim

_ROUNDS: Final = 16  # They overlap, so that a record need not wait for the proof of an earlier one.
_RELAY_WAIT_S: Final = 2.0


class Collector:
    """Runs collection for a replica. Only the leader steps it."""

    def __init__(
        self, connection: Connection, ownership: PartitionOwnership, producer: WorkerProducer
    ) -> None:
        self._connection, self._producer = connection, producer
        self._ownership = ownership
        self._applier, self._lead = ownership.applier, ownership.lead
        self._receipt_job: Job = iter(())
        self._dismisser = Dismisser(connection, producer, self._applier.meta)
        self._scrub_job: Iterator[bool] = iter(())
        self._step_size = limits.COLLECTION_STEP
        # Entries of the held queue: how far closures have been recorded, and before collecting which one.
        self._recorded_through = self._recorded_for = ""

    def step(self) -> bool:
        """Take one bounded step, and return whether more may be ready at once.

        It begins with what can block the proof: a record in quarantine, and names in the audit trail.
        """
        has_more_to_dismiss, has_more_to_scrub = self._dismisser.step(), self._step_scrub()
        return self._step_collection() or has_more_to_dismiss or has_more_to_scrub

    def _step_scrub(self) -> bool:
        """Take the next step of the audit trail's rewrite, or start one. Return whether it has more."""
        if next(self._scrub_job, False):
            return True
        self._scrub_job = scrub.rewrite(self._connection)
        return next(self._scrub_job, False)

    def _step_collection(self) -> bool:
        """Take one step of collection. After a stale or too large commit, the next is half the size."""
        if not self._applier.meta.is_level_known:
            return False  # The level decides how a receipt completes, and a complete one never changes.
        if self._step_receipt_job():
            return True
        recorded = self._recorded_through, self._recorded_for
        try:
            return self._prove_and_collect()
        except (Stale, TooLarge) as error:
            if isinstance(error, TooLarge) and self._step_size == 1:
                raise indivisible("One step of collection", error) from None
            # A receipt's job that was cut short has to start again, or it would miss a page.
            self._receipt_job = iter(())
            self._recorded_through, self._recorded_for = recorded
            self._step_size = max(1, self._step_size // 2)
            return True

    def _prove_and_collect(self) -> bool:
        """Make one collection, from the proof to the commit. Return whether more may be ready at once."""
        # 1. Open a round of proof for the records that have come since the last round.
        view = View(self._connection)
        packed = held.load_rounds(view)
        rounds, newest = held.parse_rounds(packed), held.newest(self._connection)
        if newest is None and not rounds:
            return False
        if newest is not None and (not rounds or rounds[-1].last_record != newest):
            # Append a round, or replace the newest if there are `_ROUNDS` already.
            rounds[_ROUNDS - 1 :] = [Round(newest, clock.next_tick(self._connection).tick)]

        # 2. Find the rounds that the members' beacons have completed. `advance` updates a round in place,
        # and returns what it still waits for.
        if (store := self._ownership.with_others(overview.load(self._connection))) is None:
            return False  # A shard is down.
        work = Commit(frees_memory=True, is_divisible=self._step_size > 1)
        members = membership.active(store.members)
        stable = [
            each for each in rounds if not stability.advance(each, store.replica, members, store.senders)
        ]
        if stable:
            found = held.oldest(self._connection, stable[-1].last_record, self._step_size)
            records = _before_a_subject([record for _, record in found])
            is_the_rest = len(records) == len(found) < self._step_size
            del found[len(records) :]

            # 3. First write down what receipts need, since collection drops the citations.
            if self._record_stable_receipts(store, stable[-1], records):
                return True
            if found and newest and self._record_unstable_receipts(found[0][0].id, newest):
                return True

            # 4. Collect the oldest stable records, in memory.
            cascade_steps = max(1, limits.CASCADE_STEP * self._step_size // limits.COLLECTION_STEP)
            txn = Transaction(
                view, clock.agreed_ms(self._connection), cascade_steps, self._applier.meta.format
            )
            if not self._collect(txn, store, records):
                return False
            work.changes = batch_end.finish(txn)
            work.extra += [held.drop_through(entry) for entry, _ in found[-1:]]
            if is_the_rest:
                del rounds[: rounds.index(stable[-1]) + 1]

        # 5. Commit that together with the rounds.
        if stable or msgpack.encode(rounds) != packed:
            held.save_rounds(work, rounds)
            self._applier.submit(work, view)
        self._step_size = min(limits.COLLECTION_STEP, 2 * self._step_size)
        return bool(stable)

    def _record_stable_receipts(self, store: Overview, round_: Round, records: list[HeldRecord]) -> bool:
        """Start the job that completes these records' receipts. Return whether it had a step to take."""
        evicted = [name for name, member in store.members.items() if member.evicted]
        due = [each for each in records if each.receipt and not _needs_relay(store, each)]
        proof, level = Proof(store.now_ms, round_.acknowledged, evicted), self._applier.meta.format
        issuer = ReceiptIssuer(self._connection, self._producer, store, round_.tick)
        self._receipt_job = chain(
            record_stable(self._connection, due, proof, level),
            issuer.take_turns(due if level >= ISSUE_LEVEL else []),
        )
        return self._step_receipt_job()

    def _record_unstable_receipts(self, first: str, newest: str) -> bool:
        """Start the job that records the closures of other held records. Return whether it had a step to
        take.

        It starts only once for each step of collection, which a steady stream of forgets would otherwise
        starve.
        """
        if first != self._recorded_for:
            self._receipt_job = record_unstable(self._connection, self._recorded_through, newest)
            self._recorded_through, self._recorded_for = newest, first
        return self._step_receipt_job()

    def _step_receipt_job(self) -> bool:
        """Commit the next step of the current receipt job. Return whether there was one."""
        commands = next(self._receipt_job, None)
        if commands and self._lead is not None:
            self._write_in_order(self._lead, commands)
        return commands is not None

    def _write_in_order(self, lead: Claim, commands: list[Command]) -> None:
        """Commit a receipt's commands, in several commits if they are too large for one."""
        half = len(commands) // 2
        # The position shows if Redis has lost the earlier steps.
        work = Commit(moves=[(lead, lead.position)], extra=commands, frees_memory=True, is_divisible=half > 0)
        try:
            self._applier.submit(work)
        except TooLarge:
            if not half:
                raise
            self._write_in_order(lead, commands[:half])
            self._write_in_order(lead, commands[half:])

    def _collect(self, txn: Transaction, store: Overview, records: list[HeldRecord]) -> bool:
        """Collect each record, or relay it to the peers first if it needs that.

        Returns False if Kafka has not confirmed the relays. Nothing may be committed then.
        """
        txn.prefetch([record.id for record in records])
        has_relayed = False
        for record in records:
            if _needs_relay(store, record):
                self._producer.send(Repair(store.replica, bundle=export_facts.relay(txn, record)))
                txn.changes.held.append(structs.replace(record, is_relayed=True))
                has_relayed = True
            else:
                tombstones.collect(txn, record)
        cascade.advance(txn)
        return not has_relayed or self._producer.settle(_RELAY_WAIT_S)


def _before_a_subject(records: list[HeldRecord]) -> list[HeldRecord]:
    """Return the records to collect now: all, or those before a subject's receipt that follows a tombstone.

    A tombstone has its memory's names, which may be that person's. They must go before the receipt completes.
    """
    has_names = False
    for place, record in enumerate(records):
        if has_names and record.receipt and is_subject(record.id):
            return records[:place]
        has_names |= not (record.receipt or record.revision or is_subject(record.id))
    return records


def _needs_relay(store: Overview, record: HeldRecord) -> bool:
    """Return whether a record must be sent through our own topic, and then wait for a second round.

    Beacons prove nothing about a record that came from a snapshot, or from a topic that is home to no member.
    """
    return not record.is_relayed and bool(store.peers) and (record.is_imported or store.has_foreign_events)
