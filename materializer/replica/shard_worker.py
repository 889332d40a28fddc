"""What a worker does for one shard. A failure there releases that shard, and no other."""

import random
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Executor, Future, wait
from contextlib import contextmanager, suppress
from typing import Final, NamedTuple

import structlog

from materializer.core.model import limits
from materializer.errors import Refused, Unavailable
from materializer.log.kafka.topics import Topic
from materializer.log.kafka.worker_producer import WorkerProducer
from materializer.replica.apply.applier import Applier
from materializer.replica.background import indexer, repairer, settler
from materializer.replica.background.collector import Collector
from materializer.replica.background.verifier import Verifier
from materializer.replica.heartbeat.shard_beat import ShardBeat
from materializer.replica.partition_ownership import PartitionOwnership, PositionReset
from materializer.replica.settings import WorkerSettings
from materializer.replication.partitions import Partition
from materializer.store import meta
from materializer.store.client.connection import Connection
from materializer.store.memories import integrity
from materializer.store.memories.commit import OwnershipLost
from materializer.store.records.quarantine import Quarantined
from materializer.store.replication import positions

log = structlog.get_logger()

IDLE_WAIT_S: Final = 0.1
_JOBS_S: Final = 0.2
_INDEX_S: Final = 1.0  # The indexer starts no step after this, so that a worker can stop soon.
_INDEXED_IN_LOOP: Final = 32  # Memories a turn.
_GLANCE_S: Final = 0.005  # Too short to hold up a live write, and long enough that the loop does not spin.
_POLL_S: Final = 0.5  # The longest pause between two looks for background work in one of many shards.
_VERIFY_WAIT_S: Final = 0.09  # Lets events catch up between the verifier's steps, and delays no idle turn.
_BACKOFF_MIN_S: Final = 0.1
_BACKOFF_MAX_S: Final = 3.0
_LOST_OWNERSHIP_WAIT_S: Final = 1.5  # Enough to hear from the group whether the partitions are still ours.
_SILENCE_S: Final = 1.0  # A failure that took this long was probably a timeout.
_BACKGROUND_STEPS_PER_BATCH: Final = 4


class Jobs(NamedTuple):
    """What a worker runs on a shard for as long as it owns its partitions there."""

    ownership: PartitionOwnership
    beat: ShardBeat
    collector: Collector
    verifier: Verifier


class ShardWorker:
    """Claims the partitions in one shard, runs its background jobs, and backs off when it fails."""

    def __init__(
        self,
        settings: WorkerSettings,
        connection: Connection,
        producer: WorkerProducer,
        all_: Sequence["ShardWorker"],
    ) -> None:
        """`all_` will hold this and the worker's other shards."""
        self.connection = connection
        self.jobs: Jobs | None = None
        self.new_records = 0  # Applied since the indexer last ran.
        self.probe: Future[None] | None = None  # See `ask`.
        self._indexing: Future[None] | None = None  # See `_index`.
        self._settings, self._producer, self._all = settings, producer, all_
        self._log_fields = {"shard": connection.shard.number} if connection.is_part else {}
        self._has_background_work = self._has_more_to_collect = False
        self._backoff_s, self._is_refused = _BACKOFF_MIN_S, False
        self._beats_seen = 0
        self._claim_at = self._background_work_at = self._verify_at = 0.0

    @property
    def is_busy(self) -> bool:
        return self._has_background_work or self._has_more_to_collect or self._indexing is not None

    @property
    def is_due_to_claim(self) -> bool:
        return self.jobs is None and time.monotonic() >= self._claim_at

    @contextmanager
    def attempt(self) -> Iterator[None]:
        """Run a block of work on this shard. If it fails, release the shard, to be claimed again later.

        Raises Refused only once every shard has been refused.
        """
        began = time.monotonic()
        with structlog.contextvars.bound_contextvars(**self._log_fields):
            try:
                yield
            except PositionReset:
                self.release(0)
            except OwnershipLost:
                if self._has_level_changed():
                    self.release(0)
                else:
                    log.warning(
                        "fenced", detail="lost ownership: another worker took over, or Redis lost writes"
                    )
                    self.release(_LOST_OWNERSHIP_WAIT_S)
            except Unavailable as error:
                if isinstance(error, integrity.KeysLost):
                    with suppress(Unavailable):  # The next attempt finds the loss again.
                        integrity.mark_damaged(self.connection, error)
                log.warning("waiting", detail=str(error), retry_in_s=round(self.back_off(), 1))
                if time.monotonic() - began > _SILENCE_S:
                    self._release_neighbours()
            except Refused as error:
                # Settings and users are each node's own, and one wrong node must not end all reads.
                self._is_refused = True
                if all(each._is_refused for each in self._all):
                    raise
                log.error("refused", detail=str(error), retry_in_s=round(self.back_off(), 1))

    def _release_neighbours(self) -> None:
        """Release the other shards of a silent node. A timeout on each would cost every shard its lease."""
        for other in self._all:
            if other.jobs is not None and other.connection.node == self.connection.node:
                other.connection.doubt()
                other.release(0)

    def _has_level_changed(self) -> bool:
        """Return whether a commit failed because the store's format level has changed since the claim."""
        with suppress(Unavailable):
            if self.jobs is not None:
                old, new = self.jobs.ownership.applier.meta, meta.load(self.connection)
                return new != old and new.incarnation == old.incarnation
        return False

    def release(self, wait_s: float) -> None:
        """Give up the claim, and claim again after `wait_s`."""
        if self.jobs is not None:
            self.jobs.ownership.is_released = True
        self.jobs = self._indexing = None
        self._has_background_work = self._has_more_to_collect = False
        self._claim_at = time.monotonic() + wait_s

    def back_off(self) -> float:
        """Release the shard for longer than after the last failure, and return about how many seconds."""
        wait_s, self._backoff_s = self._backoff_s, min(2 * self._backoff_s, _BACKOFF_MAX_S)
        self.release(wait_s * random.uniform(0.8, 1.2))
        return wait_s

    def ask(self, threads: Executor) -> Future[None] | None:
        """Begin to find out whether the shard's node answers, unless that has begun. Return a new request.

        The loop must not wait for a silent node while it has other shards to look after.
        """
        if self.probe is not None or not self.connection.is_part:
            return None
        self.probe = threads.submit(positions.probe, self.connection)
        return self.probe

    def open(self) -> Applier | None:
        """Open the shard for a claim. Return None while its node has yet to answer `ask`."""
        if self.probe is not None:
            if not self.probe.done():
                return None
            answer, self.probe = self.probe, None
            answer.result()
        settings, home = self._settings, self._settings.topics[0]
        applier = Applier(
            self.connection,
            settings.replica,
            settings.audit,
            home=home,
            on_quarantine=_log_quarantine,
            cache_bytes=limits.CACHE_BYTES // self.connection.shard.of,
        )
        if self._backoff_s > _BACKOFF_MIN_S:
            # Erasure needs no Kafka, and frees room in a Redis that is too full to take a claim.
            _do_background_work(applier)
        return applier

    def claim(
        self, applier: Applier, assigned: Sequence[Partition], topics: Mapping[str, Topic | None]
    ) -> None:
        """Take ownership of the assigned partitions in this shard."""
        ownership = PartitionOwnership(applier, positions.claim(self.connection, assigned), self._settings)
        ownership.check_identity(topics)
        beat = ShardBeat(self._settings, ownership, self.attempt)
        collector = Collector(self.connection, ownership, self._producer)
        self.jobs = Jobs(ownership, beat, collector, Verifier(self.connection))
        self._is_refused, self._beats_seen = False, 0
        if ownership.positions:
            offsets = {str(each): at.offset for each, at in ownership.positions.items()}
            log.info("claimed", offsets=offsets, format_level=applier.meta.format)

    def work(self, jobs: Jobs, does_background_work: bool, threads: Executor) -> None:
        """Give each background job one bounded step."""
        ownership, beat, collector, verifier = jobs
        if has_beaten := beat.count > self._beats_seen:
            self._beats_seen = beat.count
            if ownership.level_watch.may_resume():
                raise PositionReset
            if self._backoff_s > _BACKOFF_MIN_S and beat.count > 1:
                log.info("recovered")
                self._backoff_s = _BACKOFF_MIN_S
        if ownership.lead is not None:
            if has_beaten or self._has_more_to_collect:
                self._has_more_to_collect = all(collector.step() for _ in range(_BACKGROUND_STEPS_PER_BATCH))
            if has_beaten:
                repairer.step(self.connection, self._producer, self._settings.repair_after_ms)
                if self._settings.settles_forks:
                    settler.step(self.connection, self._producer)
            if has_beaten or time.monotonic() >= self._verify_at:
                verifier.step(is_due=has_beaten and self.connection.shard.has_turn(beat.count))
                self._verify_at = time.monotonic() + _VERIFY_WAIT_S
        is_due = does_background_work and (
            self._has_background_work or time.monotonic() >= self._background_work_at
        )
        if is_due or self.new_records or self._indexing is not None:
            self._index(threads)
        if is_due:
            self._has_background_work = _do_background_work(ownership.applier)
            self._background_work_at = time.monotonic() + min(IDLE_WAIT_S * self.connection.shard.of, _POLL_S)

    def _index(self, threads: Executor) -> None:
        """Index as many memories as the new records can have queued: the oldest here, the rest in a thread.

        Redis then adds those vectors while the next fetch is applied. A memory that every commit changes
        is always out of date in that thread, so it stays queued until it is among the oldest.
        """
        if self._indexing is not None:
            # Waiting after a large fetch makes the index keep pace. It is never so long that a beat is late.
            if not wait([self._indexing], _JOBS_S if self.new_records >= indexer.STEP else _GLANCE_S).done:
                return
            self._indexing.result()
        steps, self.new_records = 1 + self.new_records // indexer.STEP, 0
        has_more = indexer.step(self.connection, _INDEXED_IN_LOOP)
        self._indexing = threads.submit(_run_indexer, self.connection, steps) if has_more else None


def _run_indexer(connection: Connection, steps: int) -> None:
    """Take up to this many steps of the indexer."""
    deadline = time.monotonic() + _INDEX_S
    for _ in range(steps):
        if not indexer.step(connection) or time.monotonic() > deadline:
            break


def work_in_turn(
    shards: Sequence[ShardWorker], last: int, does_background_work: bool, threads: Executor
) -> int:
    """Step the jobs of the shards after number `last`, but not for so long that a beat is late.

    Returns the number of the shard that it stopped at.
    """
    deadline = time.monotonic() + _JOBS_S
    for _ in shards:
        last = (last + 1) % len(shards)
        if (jobs := shards[last].jobs) is not None:
            with shards[last].attempt():
                shards[last].work(jobs, does_background_work, threads)
        if time.monotonic() > deadline:
            break
    return last


def _do_background_work(applier: Applier) -> bool:
    return all(applier.do_background_work() for _ in range(_BACKGROUND_STEPS_PER_BATCH))


def _log_quarantine(record: Quarantined) -> None:
    log.warning(
        "quarantined", source=record.source, offset=record.offset, cause=record.cause, detail=record.detail
    )
