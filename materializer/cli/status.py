"""`status`: whether to trust a replica, and what to do next."""

import sys
import time

import click

from materializer.cli import options, output
from materializer.errors import Unavailable
from materializer.ops import status as judging
from materializer.ops.findings import EXIT_CODES, span
from materializer.ops.peers import Peer
from materializer.store.connection import Connection

_WATCH_PERIOD_S = 2.0


@click.command()
@options.redis
@click.option("--partitions", is_flag=True, help="Show each partition's position and watermarks.")
@click.option("--watch", is_flag=True, help="Repeat until Ctrl-C. With --json, print one object a line.")
@options.as_json
@options.config
def status(redis: str, partitions: bool, watch: bool, as_json: bool) -> int:
    """Say how a replica is doing and what to do next. It needs only Redis, not the workers."""
    with Connection(redis) as connection:
        code = _report(connection, partitions, as_json)
        try:
            while watch:
                time.sleep(_WATCH_PERIOD_S)
                if not as_json:
                    click.clear() if sys.stdout.isatty() else click.echo()
                code = _report(connection, partitions, as_json)
        except KeyboardInterrupt:
            pass
    return code


def _report(connection: Connection, with_partitions: bool, as_json: bool) -> int:
    try:
        report = judging.assess(connection)
    except Unavailable as error:
        if as_json:
            unknown = dict.fromkeys(["digest", "outcomes", "tombstones"])
            failure = {"error": "unavailable", "detail": str(error)}
            output.print_json({"verdict": "unknown", "state": "unknown", **unknown, **failure})
        else:
            output.print_fields([("unknown", error)])
        return EXIT_CODES["unknown"]
    if as_json:
        output.print_json(report)
    else:
        _print(report, with_partitions)
    return EXIT_CODES[report.verdict]


def _print(report: judging.Status, with_partitions: bool) -> None:
    output.print_fields([(report.verdict, f"seen from {report.replica}, {report.at}")])
    output.print_findings(report.findings)
    click.echo()
    rows = [_row(peer, report.replica) for peer in report.replicas]
    output.print_table(list(rows[0]), [list(row.values()) for row in rows])
    click.echo()
    held = f"{report.tombstones:,} tombstones, {report.invalidations:,} invalidations"
    output.print_fields(
        [
            ("memories", report.memories),
            ("held", held if report.members else f"{held}; with no --member, none is ever collected"),
            ("cascades", report.open_cascades),
            ("outcomes", output.counts(report.outcomes)),
            ("digest", report.digest),
        ]
    )
    if with_partitions:
        click.echo()
        output.print_table(
            ["TOPIC", "PARTITION", "POSITION", "LOG END", "BEHIND", "HEARD", "WATERMARKS"],
            [
                [
                    *(each.topic, each.partition, each.position, each.log_end, each.behind),
                    _ago(each.heard_s_ago),
                    " ".join(f"{name}={tick}" for name, tick in each.watermarks.items()) or None,
                ]
                for each in report.partitions
            ],
        )


def _row(peer: Peer, me: str) -> dict[str, object]:
    return {
        "REPLICA": peer.replica
        if peer.role == "member" or peer.replica == me
        else f"{peer.replica} ({peer.role})",
        "STATE": peer.state,
        "BEHIND": None if peer.behind_s is None else span(peer.behind_s),
        "LAST BEACON": _ago(peer.last_beacon_s_ago),
        "WATERMARK": peer.watermark and str(peer.watermark),
        "OUR LAG": None if peer.our_lag_s is None else span(peer.our_lag_s),
        "BUFFERED": peer.buffered,
        "CONFLICTS": peer.conflicts,
        "QUARANTINED": peer.quarantined,
    }


def _ago(seconds: float | None) -> str | None:
    return None if seconds is None else f"{span(seconds)} ago"


COMMANDS = [status]
