"""One throwaway region: a Redis, a broker and a worker."""

from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from threading import Event

from materializer.core.places import DEFAULT_TOPIC
from materializer.log.embedded import embedded_broker
from materializer.replica.worker import Worker, WorkerSettings
from materializer.sandbox.redis_server import RedisServer
from materializer.store import meta
from materializer.store.connection import Connection

REPLICA = "sandbox"


@dataclass(frozen=True)
class Region:
    kafka: str
    redis: str
    worker: Future[None]

    def check(self) -> None:
        """Raises whatever ended the worker, if it has ended."""
        if self.worker.done():
            self.worker.result()


@contextmanager
def start_region() -> Iterator[Region]:
    stopping = Event()
    with (
        RedisServer() as redis,
        embedded_broker(DEFAULT_TOPIC) as kafka,
        Connection(redis.url) as connection,
        ThreadPoolExecutor(1) as thread,
    ):
        meta.open_for_writing(connection, REPLICA)
        worker = Worker(WorkerSettings(REPLICA, kafka, (DEFAULT_TOPIC,), (REPLICA,)), connection)
        try:
            yield Region(kafka, redis.url, thread.submit(worker.run, stopping.is_set))
        finally:
            stopping.set()
