"""Quix Streams: a stateful revision check, then its Redis sink.

Usage: quix.py KAFKA TOPIC REDIS_URL SCHEMA STATE_DIRECTORY COMMIT_INTERVAL_S
"""

import json
import sys
import uuid
from io import BytesIO
from pathlib import Path
from urllib.parse import urlsplit

import redis
from fastavro import parse_schema, schemaless_reader
from quixstreams import Application
from quixstreams.sinks import BaseSink
from quixstreams.sinks.community.redis import RedisSink


class Progress(BaseSink):
    """Flushed after the Redis sink, so `done` counts what has been written or turned down."""

    def __init__(self, url):
        super().__init__()
        self.seen, self._client = 0, redis.Redis.from_url(url)

    def add(self, *_, **__):
        pass

    def flush(self):
        self._client.set("done", self.seen)


def main(kafka, topic, url, schema_file, directory, interval_s):
    schema, progress, server = (
        parse_schema(json.loads(Path(schema_file).read_text())),
        Progress(url),
        urlsplit(url),
    )

    def is_newer(event, state):
        progress.seen += 1
        if (event["revision"] or 0) <= state.get("revision", 0):
            return False
        state.set("revision", event["revision"])
        return True

    app = Application(
        kafka,
        consumer_group=uuid.uuid4().hex,
        auto_offset_reset="earliest",
        commit_interval=float(interval_s),
        consumer_poll_timeout=0.01,
        state_dir=directory,
        loglevel="ERROR",
        consumer_extra_config={"fetch.queue.backoff.ms": 10},
    )
    events = app.dataframe(app.topic(topic, value_deserializer="bytes"))
    events = events.filter(lambda _value, _key, _time, headers: not headers, metadata=True)  # No beacons.
    events = events.apply(lambda value: schemaless_reader(BytesIO(value[10:]), schema))
    events = events.filter(is_newer, stateful=True)
    events.sink(
        RedisSink(
            server.hostname,
            server.port,
            0,
            value_serializer=lambda event: f"{event['revision']} {event['content']}",
            key_serializer=lambda _, event: (
                f"{event['tenant_id']}:{event['workflow_id']}:{event['memory_key']}"
            ),
        )
    )
    events.sink(progress)
    app.run()


main(*sys.argv[1:])
