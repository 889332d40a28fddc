"""Judges a replica from what its store says. Old or missing data is never taken for health."""

from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Final, Literal, TypeAlias

from materializer.core.places import Partition
from materializer.store.totals import Totals

Verdict: TypeAlias = Literal["ok", "warning", "critical", "unknown"]
ReplicaState: TypeAlias = Literal["ok", "catching_up", "needs_rebootstrap", "unknown"]

EXIT_CODES: Final[dict[Verdict, int]] = {"ok": 0, "warning": 1, "critical": 2, "unknown": 3}
SILENCE_S: Final = 10  # Workers commit every second, and a takeover needs about seven.
_SEVERITY: Final = ("critical", "unknown", "warning")


@dataclass(frozen=True)
class Finding:
    verdict: Verdict
    problem: str
    next: str


@dataclass(frozen=True)
class PartitionStatus:
    topic: str
    partition: int
    position: int | None
    log_end: int | None
    behind: int | None  # In offsets. None when it is not known.
    heard_s_ago: float | None


@dataclass(frozen=True)
class Status:
    verdict: Verdict
    state: ReplicaState
    replica: str
    at: str
    findings: list[Finding]
    digest: str
    outcomes: dict[str, int]
    memories: int
    tombstones: int
    buffered: int
    conflicts: int
    quarantined: int
    open_cascades: int
    audit_bytes: int
    behind: int | None
    members: list[str]
    partitions: list[PartitionStatus]


def assess(totals: Totals) -> Status:
    topics = totals.setup.topics if totals.setup else {}
    partitions = [
        _partition(totals, Partition(topic, number)) for topic in topics for number in range(topics[topic])
    ]
    lags = [partition.behind for partition in partitions if partition.behind is not None]
    behind = sum(lags) if partitions and len(lags) == len(partitions) else None
    findings = sorted(_findings(totals, partitions, behind), key=lambda each: _SEVERITY.index(each.verdict))
    state: ReplicaState = "unknown" if behind is None else "catching_up" if behind else "ok"
    return Status(
        verdict=findings[0].verdict if findings else "ok",
        state="needs_rebootstrap" if totals.holes else state,
        replica=totals.replica,
        at=timestamp(totals.now_ms),
        findings=findings,
        digest=totals.digest,
        outcomes=totals.outcomes,
        quarantined=totals.quarantined,
        open_cascades=totals.open_cascades,
        audit_bytes=totals.audit_bytes,
        behind=behind,
        members=totals.setup.members if totals.setup else [],
        partitions=partitions,
        **totals.gauges,
    )


def timestamp(at_ms: int) -> str:
    return datetime.fromtimestamp(at_ms / 1000, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def _partition(totals: Totals, partition: Partition) -> PartitionStatus:
    position, heard_ms = totals.positions.get(partition), totals.heard_ms.get(partition)
    if position is None or heard_ms is None:
        return PartitionStatus(*partition, None, None, None, None)
    heard_s_ago = round((totals.now_ms - heard_ms) / 1000, 1)
    log_end = position.log_end if heard_s_ago <= SILENCE_S else None
    behind = None if log_end is None else max(0, log_end - position.offset)
    return PartitionStatus(*partition, position.offset, log_end, behind, heard_s_ago)


def _findings(totals: Totals, partitions: list[PartitionStatus], behind: int | None) -> list[Finding]:
    findings = [
        Finding("critical", f"reads are off: on {hole.source}, {hole.detail}", "materializer holes list")
        for hole in totals.holes
    ]
    if unknown := [partition for partition in partitions if partition.behind is None]:
        ages = [partition.heard_s_ago for partition in unknown if partition.heard_s_ago is not None]
        since = f" for {max(ages):.0f}s" if ages and max(ages) > SILENCE_S else ""
        problem = (
            f"no news of {len(unknown)} of {len(partitions)} partitions{since}; these figures may be old"
        )
        findings.append(Finding("unknown", problem, "check that `materializer run` is up and reaches Kafka"))
    elif totals.setup is None:
        findings.append(
            Finding("unknown", "no worker has reached Kafka yet", "read the log of `materializer run`")
        )
    for topic, count in totals.setup.topics.items() if totals.setup else ():
        if not count:
            remedy = "create it, start its mirror, or drop its --topic"
            findings.append(
                Finding("warning" if partitions else "unknown", f"topic {topic} does not exist", remedy)
            )
    if behind:
        findings.append(Finding("warning", f"{behind:,} records behind the log", "wait, or add workers"))
    if totals.quarantined:
        problem = f"{totals.quarantined:,} in quarantine; one may be a forget or a correction"
        findings.append(Finding("warning", problem, "materializer quarantine list"))
    return findings
