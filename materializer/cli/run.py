"""`run`: the worker."""

import gc
import signal
import sys
from collections.abc import Callable

import click
import structlog

from materializer.cli import logs, options
from materializer.core.places import DEFAULT_TOPIC
from materializer.errors import Refused
from materializer.store.audit import DEFAULT_LIMIT_BYTES
from materializer.store.connection import Connection

_MIB = 1024 * 1024


def stop_on_signal() -> Callable[[], bool]:
    """Returns a test for SIGTERM or SIGINT. The handler only takes note: raising could drop a batch."""
    received: list[int] = []
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda number, _: received.append(number))
    return lambda: bool(received)


@click.command()
@options.setting("replica", required=True, type=options.REPLICA, help="The name of this replica.")
@options.kafka
@options.redis
@options.setting(
    "topic",
    multiple=True,
    type=options.TOPIC,
    default=[DEFAULT_TOPIC],
    show_default=True,
    help="A topic to read; repeat it. The first is home.",
)
@options.setting(
    "member", multiple=True, type=options.REPLICA, help="A replica of the deployment; repeat it."
)
@options.setting(
    "audit-mib",
    type=click.IntRange(min=1, max=_MIB),
    default=DEFAULT_LIMIT_BYTES // _MIB,
    show_default=True,
    help="The size at which the audit trail drops its oldest entries.",
)
@options.setting(
    "log-level",
    type=click.Choice(["debug", "info", "warning", "error"], case_sensitive=False),
    default="info",
    show_default=True,
)
@options.setting(
    "log-format",
    type=click.Choice(["auto", "json", "text"], case_sensitive=False),
    default="auto",
    help="By default text on a terminal, and JSON anywhere else.",
)
@options.config
def run(
    replica: str,
    kafka: str,
    redis: str,
    topic: tuple[str, ...],
    member: tuple[str, ...],
    audit_mib: int,
    log_level: str,
    log_format: str,
) -> None:
    """Apply events from Kafka to the replica's Redis until stopped. Several workers can share a replica."""
    from materializer.replica.worker import Worker, WorkerSettings

    should_stop = stop_on_signal()
    logs.configure(log_level, log_format)
    topics, members = tuple(dict.fromkeys(topic)), tuple(dict.fromkeys(member))
    with Connection(redis) as connection:
        worker = Worker(WorkerSettings(replica, kafka, topics, members, audit_mib * _MIB), connection)
        # A batch allocates far more than the default threshold, and almost none of it is cyclic.
        gc.freeze()
        gc.set_threshold(100_000)
        # Freeing one large block makes glibc keep that much, where it would unmap it after every batch.
        bytes(16 * _MIB)
        try:
            worker.run(should_stop)
        except Refused as error:
            structlog.get_logger().error("refused", detail=str(error))
            sys.exit(2)


COMMANDS = [run]
