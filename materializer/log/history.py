"""Reads a stretch of a topic without joining a group or storing an offset."""

import time
from collections.abc import Collection, Iterator
from datetime import datetime
from typing import Final, TypeAlias

from confluent_kafka import Consumer, KafkaError, KafkaException, Message, TopicPartition

from materializer.core.places import Partition
from materializer.errors import Refused, Unavailable
from materializer.log import clients
from materializer.log.clients import Brokers

Bound: TypeAlias = int | datetime | None
"""An offset, which holds for every partition, or a time by the records' timestamps."""

_TIMEOUT_S: Final = 10.0


def read_range(
    brokers: Brokers, topic: str, start: Bound, end: Bound, only: Collection[int] = ()
) -> Iterator[tuple[Partition, int, Message]]:
    """Committed records from `start` and before `end`, with their offsets. `only` picks partitions."""
    consumer = Consumer(
        clients.settings(
            brokers,
            group_id="materializer.replay",
            enable_auto_commit=False,
            enable_partition_eof=True,
            auto_offset_reset="error",
            isolation_level="read_committed",
            queued_max_messages_kbytes=16 * 1024,
            fetch_queue_backoff_ms=10,
        )
    )
    try:
        found = consumer.list_topics(topic, timeout=_TIMEOUT_S).topics[topic]
        if found.error is not None or not set(only) <= found.partitions.keys():
            raise Refused(
                f"topic {topic!r} "
                + (
                    f"has partitions 0 to {len(found.partitions) - 1}"
                    if found.partitions
                    else "does not exist"
                )
            )
        spans = {
            number: _span(consumer, Partition(topic, number), start, end)
            for number in only or found.partitions
        }
        yield from _read(consumer, topic, {number: span for number, span in spans.items() if span})
    except KafkaException as error:
        raise Unavailable(f"Kafka at {brokers} is unavailable: {clients.explain(error)}") from None
    finally:
        consumer.close()


def _span(consumer: Consumer, partition: Partition, start: Bound, end: Bound) -> range:
    log_start, log_end = consumer.get_watermark_offsets(TopicPartition(*partition), timeout=_TIMEOUT_S)

    def offset_of(bound: int | datetime) -> int:
        if isinstance(bound, int):
            return bound
        asked = TopicPartition(*partition, max(0, round(bound.timestamp() * 1000)))
        offset: int = consumer.offsets_for_times([asked], timeout=_TIMEOUT_S)[0].offset
        return log_end if offset < 0 else offset

    first = log_start if start is None else offset_of(start)
    if first < log_start:
        raise Refused(f"{partition} starts at offset {log_start}; the records before it have been deleted")
    return range(first, log_end if end is None else min(log_end, offset_of(end)))


def _read(
    consumer: Consumer, topic: str, spans: dict[int, range]
) -> Iterator[tuple[Partition, int, Message]]:
    consumer.assign([TopicPartition(topic, number, span.start) for number, span in spans.items()])
    deadline = time.monotonic() + _TIMEOUT_S
    while spans:
        if (message := consumer.poll(0.2)) is None:
            if time.monotonic() > deadline:
                raise Unavailable(f"Kafka stopped delivering {topic!r} before the end of the range")
            continue
        error, number, offset = message.error(), message.partition() or 0, message.offset() or 0
        if error is not None and error.code() != KafkaError._PARTITION_EOF:
            raise KafkaException(error)
        if number in spans:
            if error is None and offset in spans[number]:
                yield Partition(topic, number), offset, message
            if error is not None or offset + 1 >= spans[number].stop:
                del spans[number]
                consumer.pause([TopicPartition(topic, number)])
        deadline = time.monotonic() + _TIMEOUT_S
