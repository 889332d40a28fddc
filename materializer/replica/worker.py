"""The loop behind `materializer run`.

There is one way to recover from anything: stop fetching, claim the assigned partitions in Redis again, and
fetch from the positions stored there.
"""

import random
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Final

import structlog

from materializer.core.places import Partition
from materializer.errors import Unavailable
from materializer.log.consumer import Fetched, GroupConsumer
from materializer.log.topics import Topic, Topics
from materializer.replica.applier import Applier
from materializer.replica.tenure import Tenure
from materializer.store import audit, positions, setup
from materializer.store.commit import Fenced
from materializer.store.connection import Connection

log = structlog.get_logger()

_IDLE_WAIT_S: Final = 0.1
_HEARTBEAT_S: Final = 1.0
_TOPIC_CHECK_S: Final = 5.0
_BACKOFF_MIN_S: Final = 0.1
_BACKOFF_MAX_S: Final = 3.0
_FENCED_WAIT_S: Final = 1.5  # Long enough to hear from the group whether the partitions are still ours.
_CHORE_STEPS_PER_BATCH: Final = 4


@dataclass(frozen=True)
class WorkerSettings:
    replica: str
    kafka: str
    topics: tuple[str, ...]  # The first is home.
    members: tuple[str, ...] = ()
    audit_limit_bytes: int = audit.DEFAULT_LIMIT_BYTES


class Worker:
    def __init__(self, settings: WorkerSettings, connection: Connection) -> None:
        self._settings = settings
        self._connection = connection
        self._admin = Topics(settings.kafka)
        self._consumer = GroupConsumer(settings.kafka, f"materializer.{settings.replica}", settings.topics)
        self._tenure: Tenure | None = None
        self._topics: dict[str, Topic | None] = {}
        self._has_chores = False
        self._backoff_s = _BACKOFF_MIN_S
        self._claim_at = self._heartbeat_at = self._topic_check_at = self._chores_at = 0.0

    def run(self, should_stop: Callable[[], bool]) -> None:
        """Waits out any outage. Raises Refused when the set-up is unsafe."""
        log.info("started", replica=self._settings.replica, topics=list(self._settings.topics))
        try:
            while not should_stop():
                self.step()
        finally:
            self._consumer.close()
        log.info("stopped")

    def step(self) -> None:
        fetched = self._consumer.fetch(0 if self._has_chores else _IDLE_WAIT_S)
        try:
            if self._tenure is not None and self._consumer.is_fetching:
                self._work(self._tenure, fetched)
            elif time.monotonic() >= self._claim_at:
                self._claim()
        except Fenced:
            log.warning("fenced", detail="another worker took over, or Redis lost writes")
            self._let_go(_FENCED_WAIT_S)
        except Unavailable as error:
            log.warning("waiting", detail=str(error), retry_in_s=round(self._backoff_s, 1))
            self._let_go(self._backoff_s * random.uniform(0.8, 1.2))
            self._backoff_s = min(2 * self._backoff_s, _BACKOFF_MAX_S)

    def _let_go(self, wait_s: float) -> None:
        self._consumer.stop()
        self._tenure, self._has_chores = None, False
        self._claim_at = time.monotonic() + wait_s

    def _claim(self) -> None:
        applier = Applier(self._connection, self._settings.replica, self._settings.audit_limit_bytes)
        tenure = Tenure(applier, positions.claim(self._connection, self._consumer.assigned))
        self._check_topics(tenure)
        self._consumer.start(tenure.positions)
        self._admin.ask_for_log_ends(tenure.positions)
        self._tenure, self._heartbeat_at = tenure, 0.0
        if tenure.positions:
            log.info("claimed", offsets={str(each): at.offset for each, at in tenure.positions.items()})

    def _work(self, tenure: Tenure, fetched: Fetched) -> None:
        tenure.apply(fetched)
        if fetched.fault is not None:
            raise Unavailable(f"Kafka could not deliver {fetched.fault}")
        if fetched.lost is not None:
            if not self._check_topics(tenure):
                tenure.skip_to(fetched.lost, self._admin.log_start(fetched.lost))
            return self._let_go(0)

        now = time.monotonic()
        if now >= self._topic_check_at and self._check_topics(tenure):
            return self._let_go(0)
        if now >= self._heartbeat_at and (log_ends := self._admin.log_ends()) is not None:
            self._heartbeat(tenure, log_ends)
        if (self._has_chores or now >= self._chores_at) and self._does_chores():
            self._has_chores = all(tenure.applier.do_chores() for _ in range(_CHORE_STEPS_PER_BATCH))
            self._chores_at = now + _IDLE_WAIT_S

    def _does_chores(self) -> bool:
        """One busy worker does them, and any idle one: more would only get in each other's way."""
        assigned = self._consumer.assigned
        return not assigned or any(partition.number == 0 for partition in assigned)

    def _heartbeat(self, tenure: Tenure, log_ends: dict[Partition, int]) -> None:
        counts = {name: topic.partitions if topic else 0 for name, topic in self._topics.items()}
        tenure.heartbeat(log_ends, [setup.record(setup.Setup(counts, list(self._settings.members)))])
        self._consumer.report(tenure.positions)
        self._admin.ask_for_log_ends(tenure.positions)
        if self._backoff_s > _BACKOFF_MIN_S and self._heartbeat_at:
            log.info("recovered")
            self._backoff_s = _BACKOFF_MIN_S
        self._heartbeat_at = time.monotonic() + _HEARTBEAT_S

    def _check_topics(self, tenure: Tenure) -> bool:
        """Returns whether a position had to start over."""
        for name in self._settings.topics:
            topic = self._admin.describe(name)
            if topic is None and self._topics.get(name, True):
                log.warning("topic_missing", topic=name, detail="it will be read as soon as it exists")
            self._topics[name] = topic
        self._topic_check_at = time.monotonic() + _TOPIC_CHECK_S
        return tenure.check_identity(self._topics)
