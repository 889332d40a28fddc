"""`get` and `status`: what a replica serves, and whether to trust it."""

from dataclasses import asdict
from typing import Any

import click

from materializer.cli import options, output
from materializer.core.reads import Read
from materializer.errors import Unavailable
from materializer.ops import status as judging
from materializer.store import reader, totals
from materializer.store.connection import Connection

_WHY_WITHHELD = {
    "forgotten": "it, its workflow or its tenant was forgotten",
    "missing": "no write of it has joined",
    "conflicted": "no head can be trusted over the others; a write that merges them settles it",
    "invalidated": "its latest revision was declared wrong; a new revision replaces it",
    "tainted": "a source was forgotten or declared wrong; rebuild it without that source",
    "unproven": "a source has not arrived, is in doubt or leads back to it, or writes are still joining",
    "expired": "its expires_at has passed",
}


def read_fields(read: Read) -> dict[str, Any]:
    """The JSON form of a read. It has no field that only a current memory has unless this one is."""
    return {name: value for name, value in asdict(read).items() if value is not None or name == "generation"}


@click.command()
@click.argument("tenant", type=options.NAME)
@click.argument("workflow", type=options.NAME)
@click.argument("key", type=options.NAME)
@options.redis
@options.as_json
@options.config
def get(tenant: str, workflow: str, key: str, redis: str, as_json: bool) -> None:
    """Read one memory. Only the state `current` has content; the exit code is 0 for any state."""
    with Connection(redis) as connection:
        read = reader.read(connection, tenant, workflow, key)
    if as_json:
        return output.print_json(read_fields(read))
    fields: list[tuple[str, object]] = [("state", read.state)]
    if read.state != "current":
        fields.append(("because", _WHY_WITHHELD[read.state]))
    fields.append(("generation", str(read.generation or "none: the name is retired for good")))
    fields += [
        ("head", f"revision {head.revision}, writer_epoch {head.writer_epoch}, hash {head.content_hash}")
        for head in read.heads
    ]
    if read.content is not None:
        fields.append(("revision", str(read.revision)))
        fields += [
            ("" if number else "content", line) for number, line in enumerate(read.content.split("\n"))
        ]
    output.print_fields(fields)


@click.command()
@options.redis
@click.option("--partitions", is_flag=True, help="Show each partition's position.")
@options.as_json
@options.config
def status(redis: str, partitions: bool, as_json: bool) -> int:
    """Say how a replica is doing and what to do next. It needs only Redis, not the workers."""
    try:
        with Connection(redis) as connection:
            report = judging.assess(totals.load(connection))
    except Unavailable as error:
        if as_json:
            unknown = dict.fromkeys(["digest", "outcomes", "tombstones"])
            failure = {"error": "unavailable", "detail": str(error)}
            output.print_json({"verdict": "unknown", "state": "unknown", **unknown, **failure})
        else:
            output.print_fields([("unknown", error)])
        return judging.EXIT_CODES["unknown"]
    if as_json:
        output.print_json(report)
    else:
        _print_status(report, partitions)
    return judging.EXIT_CODES[report.verdict]


def _print_status(report: judging.Status, with_partitions: bool) -> None:
    output.print_fields([(report.verdict, f"seen from {report.replica}, {report.at}")])
    for finding in report.findings:
        output.print_fields([("problem", finding.problem), ("next", finding.next)])
    click.echo()
    row = {
        "REPLICA": report.replica,
        "STATE": report.state,
        "BEHIND": report.behind,
        "MEMORIES": report.memories,
        "BUFFERED": report.buffered,
        "CONFLICTS": report.conflicts,
        "QUARANTINED": report.quarantined,
        "TOMBSTONES": report.tombstones,
        "CASCADES": report.open_cascades,
    }
    output.print_table(list(row), [list(row.values())])
    click.echo()
    output.print_fields([("outcomes", output.counts(report.outcomes)), ("digest", report.digest)])
    if with_partitions:
        click.echo()
        rows = [list(asdict(partition).values()) for partition in report.partitions]
        output.print_table(["TOPIC", "PARTITION", "POSITION", "LOG END", "BEHIND", "HEARD (S AGO)"], rows)


COMMANDS = [get, status]
