"""Whether a replica may serve reads."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Literal, TypeAlias

from msgspec import Struct

from materializer.core.watermarks import Sender

ReplicaState: TypeAlias = Literal["ok", "catching_up", "needs_rebootstrap", "unknown"]


class Comeback(Struct):
    """The replica was away or lost writes, so its peers may know of forgets that its own log lacks."""

    cause: str
    since_ms: int
    tick: int


@dataclass(frozen=True)
class Judgement:
    state: ReplicaState
    fresh_ms: int  # All that the local topics held at this time is applied. Zero if that was never so.
    peers_fresh_ms: int  # The same for every member's home topic.
    awaited: list[str]  # Members that have yet to answer a comeback.


def judge(
    *,
    now_ms: int,
    lease_ms: int,
    fresh_ms: Collection[int],
    has_holes: bool,
    comeback: Comeback | None,
    peers: Collection[str],
    waived: Collection[str],
    senders: Mapping[str, Sender],
) -> Judgement:
    """`fresh_ms` has a time for each partition. All times are by the clock of this replica's Redis."""
    fresh = min(min(fresh_ms, default=0), now_ms)
    echoes = {name: senders[name].echo if name in senders else 0 for name in peers}
    awaited = [name for name in peers if comeback and echoes[name] < comeback.tick and name not in waived]
    is_behind = fresh + lease_ms <= now_ms or (comeback is not None and fresh < comeback.since_ms)
    state: ReplicaState = (
        "needs_rebootstrap" if has_holes else "catching_up" if is_behind or awaited else "ok"
    )
    return Judgement(state, fresh, min([fresh, *echoes.values()]), awaited)
