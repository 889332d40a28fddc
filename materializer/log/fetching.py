"""Reads single records by their place, without joining a group."""

import time
from typing import Final

from confluent_kafka import Consumer, KafkaError, KafkaException, Message, TopicPartition

from materializer.core.places import Partition
from materializer.log import clients
from materializer.log.clients import Brokers

_TIMEOUT_S: Final = 10.0
_GONE: Final = (KafkaError._PARTITION_EOF, KafkaError._AUTO_OFFSET_RESET, KafkaError.UNKNOWN_TOPIC_OR_PART)


class Fetcher:
    """Quickest when a partition's records are asked for in order."""

    def __init__(self, brokers: Brokers, group: str) -> None:
        self._brokers = brokers
        self._next: tuple[Partition, int] | None = None
        self._consumer = clients.make(
            Consumer,
            brokers,
            group_id=group,
            enable_auto_commit=False,
            enable_partition_eof=True,
            auto_offset_reset="error",
            isolation_level="read_committed",
            check_crcs=True,
            queued_max_messages_kbytes=1024,
            fetch_queue_backoff_ms=10,
            fetch_wait_max_ms=10,
        )

    def close(self) -> None:
        self._consumer.close()

    def fetch(self, partition: Partition, offset: int) -> Message | None:
        """None if the log no longer has it. Raises Unavailable."""
        if self._next != (partition, offset):
            self._consumer.assign([TopicPartition(*partition, offset)])
        self._next, deadline = None, time.monotonic() + _TIMEOUT_S
        while (message := self._consumer.poll(0.2)) is None and time.monotonic() < deadline:
            pass
        error = KafkaError(KafkaError._TIMED_OUT) if message is None else message.error()
        if error is not None and error.code() not in _GONE:
            raise clients.unavailable(self._brokers, KafkaException(error))
        if error is not None or message is None or message.offset() != offset:
            return None
        self._next = partition, offset + 1
        return message
