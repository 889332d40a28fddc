"""Once a second: commit every position again with how fresh it is, renew the lease, and send beacons.

The commit also shows that we are alive, and finds out if Redis went back in time.
"""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Executor
from typing import Final

import structlog
from msgspec import structs

from materializer.core import membership
from materializer.core.beacons import Beacon, Member
from materializer.core.places import Partition
from materializer.core.progress import Progress
from materializer.log.outbox import Outbox
from materializer.log.topics import Topic, Topics
from materializer.replica import beaconing
from materializer.replica.freshness import Freshness
from materializer.replica.settings import WorkerSettings
from materializer.replica.tenure import Tenure
from materializer.store import clock, durability, epochs, holes, lease, members, purging, setup, totals
from materializer.store.commit import Commit
from materializer.store.connection import Connection
from materializer.store.totals import Totals

log = structlog.get_logger()

_PERIOD_S: Final = 1.0
_EAGER_PERIOD_S: Final = 0.1  # While only a fresher look at the log stands between us and the lease.


class Heartbeat:
    """Lasts as long as its tenure. It waits for nothing slow, so that events keep flowing."""

    def __init__(
        self,
        settings: WorkerSettings,
        connection: Connection,
        tenure: Tenure,
        admin: Topics,
        outbox: Outbox,
        background: Executor,
        check_topics: Callable[[], Mapping[str, Topic | None]],
    ) -> None:
        self.count = 0  # Beats committed.
        self.is_in_progress = False
        self._settings, self._connection, self._tenure = settings, connection, tenure
        self._admin, self._outbox, self._background = admin, outbox, background
        self._check_topics = check_topics
        self._freshness: dict[Partition, Freshness] = defaultdict(Freshness)
        self._has_sent: set[Partition] = set()
        self._beat: Iterator[bool] = iter(())
        self._began_at = self._beacons_at = -_PERIOD_S
        self._is_eager = False

    def step(self, is_idle: bool) -> None:
        now = time.monotonic()
        is_due = now >= self._beacons_at + _PERIOD_S
        if not self.is_in_progress and (
            is_due or (is_idle and self._is_eager and now >= self._began_at + _EAGER_PERIOD_S)
        ):
            self._beat, self._began_at = self._run(with_beacons=is_due), now
            self._beacons_at = now if is_due else self._beacons_at
        self.is_in_progress = next(self._beat, False)

    def _run(self, with_beacons: bool) -> Iterator[bool]:
        """One beat. It yields wherever it has to wait."""
        connection, tenure, home = self._connection, self._tenure, self._settings.topics[0]
        asked_ms = clock.now(connection)
        self._admin.ask_for_log_ends(tenure.claims)
        while (log_ends := self._admin.log_ends()) is None:
            yield True

        # In this order, a beacon follows all that was in the topic when we heard what it acknowledges.
        seen = totals.load(connection)
        drawn = clock.draw(
            connection, max((each.progress.sent for each in seen.positions.values()), default=0)
        )
        topics = self._check_topics()

        work, beacons = Commit(extra=[setup.record(self._setup(topics))]), []
        if tenure.lead is not None:
            applied = {name: sender.applied for name, sender in seen.senders.items()}
            work.extra += [
                purging.advance(connection, seen.purge, applied),
                epochs.raise_to(_told_epochs(seen)),
            ]
        for partition, claim in tenure.claims.items():
            progress, topic = claim.position.progress.copy(), topics[partition.topic]
            log_end = log_ends.get(partition) if topic else None
            _tidy(seen, partition, progress, drawn.now_ms, work)
            if topic is not None and log_end is not None:
                self._note_contact(partition, progress, log_end, asked_ms, work)
                if partition.topic == home:
                    progress.known_logs = sorted({*progress.known_logs, topic.log_id})
                    if with_beacons and partition.number < topic.partitions:
                        is_first = partition not in self._has_sent
                        self._has_sent.add(partition)
                        meta = tenure.applier.meta
                        beacons.append(
                            beaconing.compose(meta, seen, drawn, topic, partition.number, progress, is_first)
                        )
            offset = tenure.reached(partition)
            work.moves.append(
                (claim, structs.replace(claim.position, offset=offset, log_end=log_end, progress=progress))
            )
        if tenure.lead is not None:
            work.extra += [
                command for change in self._new_members(seen) for command in members.record(change)
            ]
        tenure.applier.submit(work)
        self.count += 1
        self._is_eager = not (seen.has_lease or seen.holes or seen.comeback) and bool(log_ends)

        self._renew_lease()
        if beacons:
            yield from self._publish(beacons)

    def _setup(self, topics: Mapping[str, Topic | None]) -> setup.Setup:
        counts = {name: topic.partitions if topic else 0 for name, topic in topics.items()}
        given = self._settings
        return setup.Setup(
            counts,
            given.lease_ms,
            given.repair_after_ms,
            given.audit,
            given.tenancy,
            given.durability.replicas,
        )

    def _note_contact(
        self, partition: Partition, progress: Progress, log_end: int, asked_ms: int, work: Commit
    ) -> None:
        away_ms = asked_ms - progress.contact_ms if progress.contact_ms else 0
        if away_ms > self._settings.away_ms:
            cause = f"it was away for {away_ms // 1000:,}s"
            work.extra += lease.begin_comeback(self._connection, cause)
            log.warning("catching_up", source=str(partition), detail=cause)
        progress.contact_ms = asked_ms
        self._freshness[partition].aim_at(log_end, asked_ms)
        progress.fresh_ms = (
            self._freshness[partition].reach(self._tenure.reached(partition)) or progress.fresh_ms
        )

    def _new_members(self, seen: Totals) -> list[Member]:
        listed = (self._settings.replica, *self._settings.members) if self._settings.members else ()
        seeds = {name: Member(name, 0, False, "materializer", "named by --member") for name in listed}
        known = seeds | seen.members
        told = membership.news(seen.replica, known, [sender.latest for sender in seen.senders.values()])
        return [*[seed for name, seed in seeds.items() if name not in seen.members], *told]

    def _renew_lease(self) -> None:
        if (claim := self._tenure.lead) is None:
            return
        seen = totals.load(self._connection)
        known = {each for position in seen.positions.values() for each in position.progress.known_logs}
        chains = [chain for progress in seen.partitions.values() for chain in progress.chains.values()]
        if known and (unknown := {each for chain in chains for each in chain.echoed_logs} - known):
            # Both Redis and the topic are new, so only the peers remember that there was an earlier one.
            progress = claim.position.progress.copy()
            progress.known_logs = sorted({*progress.known_logs, *unknown})
            detail = "peers have read an earlier topic of this replica's, which it has not"
            self._tenure.record_hole(
                claim, structs.replace(claim.position, progress=progress), "recreated", detail
            )
        elif not (seen.has_lease or seen.comeback) and (elders := self._elders(seen)):
            cause = f"it is new to {', '.join(elders)}, whose mirror may still be copying old events"
            self._connection.pipeline(lease.begin_comeback(self._connection, cause), atomic=True)
            log.info("joining", detail=cause)
        elif (judgement := seen.judge()).state == "ok":
            packed_meta = self._tenure.applier.packed_meta
            if lease.renew(self._connection, packed_meta, seen.comeback, judgement, self._settings.lease_ms):
                self._is_eager = False
                if not seen.has_lease:
                    log.info("serving")

    def _elders(self, seen: Totals) -> list[str]:
        """Members whose beacons come through a mirror, and all date from before they knew this replica."""
        mirrored = [each for at, each in seen.partitions.items() if at.topic != self._settings.topics[0]]
        heard = {name for progress in mirrored for name in progress.chains}
        return [name for name in seen.peers if name in heard and not seen.senders[name].echo]

    def _publish(self, beacons: list[Beacon]) -> Iterator[bool]:
        wanted = self._settings.durability
        if wanted != durability.Durability():
            partition = Partition(self._settings.topics[0], beacons[0].partition)
            answer = self._background.submit(
                durability.confirm, self._connection, wanted, partition, beacons[0].tick
            )
            while not answer.done():
                yield True
            if not answer.result():
                detail = "no watermark is sent until Redis confirms writes; check its replicas and appendonly"
                log.warning("not_durable", detail=detail)
                beacons = [beaconing.without_watermark(beacon) for beacon in beacons]
        self._outbox.settle()
        for beacon in beacons:
            self._outbox.send(beacon)


def _told_epochs(seen: Totals) -> epochs.Epochs:
    """Our own beacons count too, in case Redis has lost what they say."""
    told = {name: sender.latest.summary for name, sender in seen.senders.items()}
    own = told[seen.replica].own_epoch if seen.replica in told else 0
    fencing = [told[name].fencing_epoch for name in (seen.replica, *seen.peers) if name in told]
    return epochs.Epochs(own, max(fencing, default=0))


def _tidy(seen: Totals, partition: Partition, progress: Progress, now_ms: int, work: Commit) -> None:
    """Bring a partition's progress in line with the clock, and with what operators have resolved."""
    if progress.fresh_ms > now_ms:  # The clock was put back.
        progress.fresh_ms = 0
    for chain in progress.chains.values():
        chain.heard_ms = min(chain.heard_ms or now_ms, now_ms)
        if partition not in seen.stalled:
            chain.vouched = chain.proven
    progress.gaps = {hole.id: progress.gaps[hole.id] for hole in seen.holes if hole.id in progress.gaps}
    for hole in seen.covered_by(seen.imported):
        if hole.id in progress.gaps:
            work.extra += holes.close_as_covered(hole)
