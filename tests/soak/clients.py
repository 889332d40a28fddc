"""The soak's own Kafka clients. They outlast any outage, and keep quiet about it."""

import logging

from confluent_kafka import Consumer, Producer

_LOGGER = logging.getLogger(__name__)
_LOGGER.addHandler(logging.NullHandler())
_LOGGER.propagate = False


def _settings(kafka, more):
    shared = {"bootstrap.servers": kafka.address, "logger": _LOGGER, "reconnect.backoff.max.ms": 500}
    return shared | {name.replace("_", "."): value for name, value in more.items()}


def patient_producer(kafka):
    """Delivers each record once and in order, however long that takes."""
    settings = {"enable_idempotence": True, "delivery_timeout_ms": 0, "partitioner": "murmur2_random"}
    return Producer(_settings(kafka, settings))


def transactional_producer(kafka):
    """`init_transactions` on a new one aborts what the last one left open."""
    return Producer(_settings(kafka, {"transactional_id": "soak", "partitioner": "murmur2_random"}))


def committed_consumer(kafka):
    settings = {"group_id": "unused", "enable_auto_commit": False, "isolation_level": "read_committed"}
    return Consumer(_settings(kafka, settings | {"enable_partition_eof": True}))
