"""A client's connections, which the clients of several tenants can share."""

import time
from collections.abc import Iterator, Sequence
from threading import Lock
from typing import Final

from materializer.core.events import MemoryEvent
from materializer.core.places import DEFAULT_TOPIC
from materializer.core.tenancy import Tenancy
from materializer.errors import Refused, Unavailable
from materializer.log.clients import Brokers
from materializer.log.courier import Courier
from materializer.store import keys, meta, reservations, setup
from materializer.store.connection import Connection

TIMEOUT_S: Final = 15.0  # Outlasts a reservation whose holder died, and the takeover from a killed worker.


class Link:
    """Kafka is left alone until something is sent, so that a reader needs no broker."""

    def __init__(
        self, redis: str, kafka: Brokers | None, topic: str | None, timeout_s: float = TIMEOUT_S
    ) -> None:
        self.connection = Connection(redis)
        self.timeout_s = timeout_s
        self._kafka, self._topic = kafka, topic
        self._courier: Courier | None = None
        self._tenancy = Tenancy()
        self._lock = Lock()

    def close(self) -> None:
        self._courier = None
        self.connection.close()

    def send(self, events: Sequence[MemoryEvent]) -> None:
        courier = self.courier()
        if any(self._tenancy.objection(each.tenant_id, courier.topic) for each in events):
            self._choose_topic()  # The policy may have changed.
            for event in events:
                if objection := self._tenancy.objection(event.tenant_id, courier.topic):
                    raise Refused(f"{objection}: {event.tenant_id!r}. See the workers' --tenants")
        try:
            courier.send(events)
        except Unavailable:
            self._courier = None  # An idempotent producer can be left unusable.
            raise

    def courier(self) -> Courier:
        with self._lock:
            if (courier := self._courier) is None:
                if self._kafka is None:
                    raise Refused("this client can only read, because it was given no Kafka brokers")
                courier = self._courier = Courier(self._kafka, self._choose_topic(), reservations.SEND_MS)
            return courier

    def _choose_topic(self) -> str:
        replica = meta.load(self.connection).replica
        known = setup.parse(self.connection.call("GET", keys.SETUP))
        if known is None:
            return self._topic or DEFAULT_TOPIC
        home, self._tenancy = next(iter(known.topics)), known.tenancy
        if self._topic not in (None, *known.topics):
            raise Refused(f"replica {replica!r} does not read topic {self._topic!r}; its home is {home!r}")
        return self._topic or home


def polls(timeout_s: float, longest_pause_s: float = 0.05) -> Iterator[None]:
    """Yields at once, and then after longer and longer pauses until the time is up."""
    started = time.monotonic()
    yield
    while (waited_s := time.monotonic() - started) < timeout_s:
        time.sleep(min(0.001 + waited_s / 8, longest_pause_s))
        yield
