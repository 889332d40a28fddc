"""Settings that every Kafka client of ours shares, and those that a user may add."""

import logging
import re
from collections.abc import Callable, Mapping
from typing import Any, Final, TypeAlias, TypeVar

from confluent_kafka import KafkaError, KafkaException, Producer

from materializer.errors import BadArgument, Unavailable

T = TypeVar("T")

CLIENT_ID: Final = "materializer"

_POSITIONS: Final = "positions are kept in Redis, and one that the log has lost must be noticed"
_GROUP: Final = "workers hand their partitions over in a group of their own, by one protocol"
_DELIVERY: Final = "a forget that was confirmed must be on every in-sync replica, in its order"
_TIMING: Final = "reservations and beacons count on how long a record can stay on its way"
_RESERVED: Final = {
    **dict.fromkeys(["auto.offset.reset", "enable.auto.commit", "auto.commit.enable"], _POSITIONS),
    **dict.fromkeys(["enable.auto.offset.store", "enable.partition.eof"], _POSITIONS),
    **dict.fromkeys(["group.id", "group.protocol", "partition.assignment.strategy"], _GROUP),
    **dict.fromkeys(["acks", "request.required.acks", "enable.idempotence"], _DELIVERY),
    **dict.fromkeys(["delivery.report.only.error", "queuing.strategy"], _DELIVERY),
    **dict.fromkeys(["delivery.timeout.ms", "message.timeout.ms"], _TIMING),
    "isolation.level": "an aborted write must never be applied",
    "check.crcs": "a damaged record could pass for another event",
    "partitioner": "every producer must put a memory's events in the partition that Java's would",
    "transactional.id": "events and beacons are sent outside transactions",
    "allow.auto.create.topics": "a lost topic would come back empty, with whatever policy is the default",
}
_SAFE: Final = {
    "auto.offset.reset": ("error",),
    **dict.fromkeys(
        ["enable.auto.commit", "enable.auto.offset.store", "allow.auto.create.topics"], ("false",)
    ),
    **dict.fromkeys(["enable.idempotence", "check.crcs"], ("true",)),
    **dict.fromkeys(["acks", "request.required.acks"], ("all", "-1")),
    "isolation.level": ("read_committed",),
    "partitioner": ("murmur2_random",),
}
_SERVERS: Final = ("bootstrap.servers", "metadata.broker.list")


class Configured:
    """Brokers with a user's librdkafka settings. As text it is the address alone."""

    def __init__(self, given: Mapping[str, Any]) -> None:
        """Raises BadArgument for a setting that is unknown, wrong or unsafe."""
        self.settings = {name: value for name, value in given.items() if _is_passed_on(name, value)}
        if not (servers := next((given[name] for name in _SERVERS if given.get(name)), None)):
            raise BadArgument("the Kafka settings need bootstrap.servers")
        self._servers, self.trouble = str(servers), ""
        try:
            # With no brokers it connects nowhere. It loads the certificates, though.
            Producer({**self.settings, "logger": logging.getLogger("librdkafka"), "enable.idempotence": True})
        except (KafkaException, TypeError, ValueError) as error:
            detail = explain(error) if isinstance(error, KafkaException) else str(error)
            raise BadArgument(f"librdkafka refuses the Kafka settings: {self._redacted(detail)}") from None

    def __repr__(self) -> str:
        return self._servers

    def note(self, error: KafkaError) -> None:
        """A call that fails says only that it timed out. Why no connection was made is told here."""
        if error.code() != KafkaError._ALL_BROKERS_DOWN:
            self.trouble = self._redacted(error.str())

    def _redacted(self, text: str) -> str:
        for name, value in self.settings.items():
            if value and re.search("password|secret|key.pem|jaas|oauthbearer.config|passphrase", name):
                text = text.replace(str(value), "[hidden]")
        return text


Brokers: TypeAlias = str | Configured


def _is_passed_on(name: str, value: object) -> bool:
    if not isinstance(name, str):
        raise BadArgument("the name of a Kafka setting should be text")
    plain = name.removeprefix("topic.")  # librdkafka takes a topic's settings with or without it.
    if name == "default.topic.config":
        raise BadArgument("give the settings in default.topic.config beside the others")
    if plain in _RESERVED and str(value).lower() not in _SAFE.get(plain, ()):
        raise BadArgument(f"the Kafka setting {name} cannot be changed: {_RESERVED[plain]}")
    return plain not in _RESERVED and name not in _SERVERS


def settings(brokers: Brokers, **more: Any) -> dict[str, Any]:
    """Underscores in the names of `more` stand for dots. A user's settings come last, and so prevail."""
    return {
        "bootstrap.servers": str(brokers),
        "client.id": CLIENT_ID,
        "logger": logging.getLogger("librdkafka"),
        "reconnect.backoff.max.ms": 2000,
        "socket.keepalive.enable": True,
        **{name.replace("_", "."): value for name, value in more.items()},
        **({"error_cb": brokers.note, **brokers.settings} if isinstance(brokers, Configured) else {}),
    }


def make(kind: Callable[[dict[str, Any]], T], brokers: Brokers, **more: Any) -> T:
    """Raises BadArgument where a user's setting is at odds with one of this client's."""
    try:
        return kind(settings(brokers, **more))
    except KafkaException as error:
        raise BadArgument(f"librdkafka refuses the Kafka settings: {explain(error)}") from None


def is_embedded(cluster_id: str | None) -> bool:
    """Whether it is librdkafka's built-in cluster."""
    return (cluster_id or "").startswith("mockCluster")


def explain(error: KafkaException) -> str:
    return str(error.args[0].str())


def unavailable(brokers: Brokers, error: KafkaException) -> Unavailable:
    """Poll the client first, so that it has told of any trouble."""
    return Unavailable(f"Kafka at {brokers} is unavailable: {explain(error)}{trouble(brokers)}")


def trouble(brokers: Brokers) -> str:
    return (
        f". The last error was: {brokers.trouble}"
        if isinstance(brokers, Configured) and brokers.trouble
        else ""
    )
