"""Settings that every Kafka client of ours shares."""

import logging
from typing import Any, Final

from confluent_kafka import KafkaException

CLIENT_ID: Final = "materializer"


def settings(brokers: str, **more: Any) -> dict[str, Any]:
    """Underscores in the names of `more` stand for dots."""
    return {
        "bootstrap.servers": brokers,
        "client.id": CLIENT_ID,
        "logger": logging.getLogger("librdkafka"),
        "reconnect.backoff.max.ms": 2000,
        "socket.keepalive.enable": True,
        **{name.replace("_", "."): value for name, value in more.items()},
    }


def explain(error: KafkaException) -> str:
    return str(error.args[0].str())
