"""The forms of a read and of a status that the command line and HTTP share."""

from dataclasses import asdict
from typing import Any, NamedTuple

from materializer.core.reads import Read
from materializer.ops.findings import span
from materializer.ops.peers import Peer
from materializer.ops.status import Status


class Table(NamedTuple):
    headings: list[str]
    rows: list[list[object]]  # A cell is None for what is not known.


def read_fields(read: Read) -> dict[str, Any]:
    """The JSON form of a read. It has no field that only a current memory has unless this one is."""
    return {name: value for name, value in asdict(read).items() if value is not None or name == "generation"}


def unknown_status(detail: str) -> dict[str, object]:
    """The JSON form of a status when the store does not answer."""
    unknown = dict.fromkeys(["digest", "outcomes", "tombstones"])
    return {"verdict": "unknown", "state": "unknown", **unknown, "error": "unavailable", "detail": detail}


def replicas(report: Status) -> Table:
    rows = [_row(peer, report.replica) for peer in report.replicas]
    return Table(list(rows[0]), [list(row.values()) for row in rows])


def partitions(report: Status) -> Table:
    return Table(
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


def totals(report: Status) -> list[tuple[str, object]]:
    held = f"{report.tombstones:,} tombstones, {report.invalidations:,} invalidations"
    outcomes = ", ".join(f"{count:,} {name}" for name, count in report.outcomes.items() if count)
    return [
        ("memories", report.memories),
        ("held", held if report.members else f"{held}; with no --member, none is ever collected"),
        ("cascades", report.open_cascades),
        ("outcomes", outcomes or "none"),
        ("digest", report.digest),
    ]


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


def plain(value: object) -> str:
    """Text with control characters spelt out, so that it can neither steer a terminal nor forge a line."""
    text = "?" if value is None else f"{value:,}" if type(value) is int else str(value)
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
