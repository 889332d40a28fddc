"""What the brokers say about topics: identity, size and clean-up policy."""

from collections.abc import Iterable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, Final

from confluent_kafka import IsolationLevel, KafkaError, KafkaException, TopicCollection, TopicPartition
from confluent_kafka.admin import AdminClient, ConfigResource, OffsetSpec, ResourceType

from materializer.core.places import Partition, log_id
from materializer.errors import Refused, Unavailable
from materializer.log import clients
from materializer.log.clients import Brokers

_TIMEOUT_S: Final = 3.0


@dataclass(frozen=True)
class Topic:
    cluster_id: str | None
    topic_id: str | None
    partitions: int

    @property
    def log_id(self) -> str:
        return log_id(self.cluster_id, self.topic_id)


class Topics:
    def __init__(self, brokers: Brokers) -> None:
        self._brokers = brokers
        self._admin = AdminClient(clients.settings(brokers, allow_auto_create_topics=False))
        self._asked: dict[Any, Future[Any]] = {}

    def describe(self, name: str) -> Topic | None:
        """None if there is no such topic. Blocks briefly. Raises Unavailable, or Refused if compacted."""
        try:
            cluster = self._admin.list_topics(name, timeout=_TIMEOUT_S)
            found = cluster.topics[name]
            if found.error is not None:
                raise KafkaException(found.error)
            if clients.is_embedded(cluster.cluster_id):
                # librdkafka's built-in cluster has no admin calls, and can neither compact nor recreate.
                return Topic(cluster.cluster_id, None, len(found.partitions))
            described = self._admin.describe_topics(TopicCollection([name]), request_timeout=_TIMEOUT_S)
            resource = ConfigResource(ResourceType.TOPIC, name)
            configs = self._admin.describe_configs([resource], request_timeout=_TIMEOUT_S)
            topic_id, policy = described[name].result().topic_id, configs[resource].result()["cleanup.policy"]
        except KafkaException as error:
            if error.args[0].code() == KafkaError.UNKNOWN_TOPIC_OR_PART:
                return None
            if error.args[0].code() == KafkaError.TOPIC_EXCEPTION:
                raise Refused(f"{name!r} is not a valid name for a Kafka topic") from None
            raise self._unavailable(error) from None
        finally:
            self._admin.poll(0)
        if "compact" in policy.value:
            raise Refused(
                f"topic {name!r} is compacted, so Kafka keeps only the last arrival for each memory and may "
                "drop a forget. Set its cleanup.policy to delete"
            )
        return Topic(cluster.cluster_id, str(topic_id), len(found.partitions))

    def log_start(self, partition: Partition) -> int:
        try:
            [answer] = self._list_offsets([partition], OffsetSpec.earliest()).values()
            return int(answer.result().offset)
        except KafkaException as error:
            raise self._unavailable(error) from None

    def ask_for_log_ends(self, partitions: Iterable[Partition]) -> None:
        """Does not block. `log_ends` has the answers once they are in."""
        self._asked = self._list_offsets(partitions, OffsetSpec.latest())

    def log_ends(self) -> dict[Partition, int] | None:
        """None while answers are outstanding. A partition whose leader did not answer is left out."""
        self._admin.poll(0)
        if not all(answer.done() for answer in self._asked.values()):
            return None
        return {
            Partition(asked.topic, asked.partition): answer.result().offset
            for asked, answer in self._asked.items()
            if answer.exception() is None
        }

    def _list_offsets(self, partitions: Iterable[Partition], spec: Any) -> dict[Any, Future[Any]]:
        wanted = {TopicPartition(*partition): spec for partition in partitions}
        if not wanted:
            return {}
        # The committed end stops at an open transaction, and a forget can be waiting behind one.
        return self._admin.list_offsets(
            wanted, isolation_level=IsolationLevel.READ_UNCOMMITTED, request_timeout=_TIMEOUT_S
        )

    def _unavailable(self, error: KafkaException) -> Unavailable:
        self._admin.poll(0)
        return clients.unavailable(self._brokers, error)
