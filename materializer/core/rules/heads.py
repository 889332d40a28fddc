"""Which head of a lineage is served, if any."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from heapq import heapify, heappop, heappush
from typing import Final, Literal, TypeAlias

from materializer.core.model.records import Head, StoredVersion, VersionKey
from materializer.core.txn.lineage import Lineage

Obstacle: TypeAlias = Literal["missed_correction", "lower_revision", "same_revision", "lower_epoch"]
_READ_AHEAD: Final = 256
_LONGEST_SKIP: Final = 4096  # Revisions. Their slots come in one round trip, of about 200 KB.


def choose_winner(lineage: Lineage) -> None:
    """Set the lineage's winner: the head that beats all others, unless it may be a retry."""
    state = lineage.state
    heads = state.heads
    winner: VersionKey | None
    if len(heads) > 1:
        if lineage.reshaped and state.first_correction is not None:
            _find_corrections(lineage, state.first_correction)
        winner = _strongest(heads)
    else:
        winner = next(iter(heads), None)
        if winner is not None:
            heads[winner].corrections.clear()
    if winner is not None and state.reused_operations and _repeats_an_ancestor(lineage, winner):
        winner = None
    state.winner = winner


def _strongest(heads: dict[VersionKey, Head]) -> VersionKey | None:
    # No two heads beat each other, so one that beats all the others ends up as the champion.
    champion, *rivals = heads
    for rival in rivals:
        if not obstacle(heads, rival, champion):
            champion = rival
    return None if any(obstacle(heads, champion, ref) for ref in heads if ref != champion) else champion


def obstacle(heads: dict[VersionKey, Head], ref: VersionKey, rival: VersionKey) -> Obstacle | None:
    """Return what keeps one head from beating another, or None if it beats it. This is the winner rule."""
    if missed_corrections(heads, ref, rival):
        return "missed_correction"
    if ref[0] < rival[0]:
        return "lower_revision"
    if missed_corrections(heads, rival, ref):
        return None
    if ref[0] == rival[0]:
        return "same_revision"
    return "lower_epoch" if heads[ref].writer_epoch < heads[rival].writer_epoch else None


def missed_corrections(heads: dict[VersionKey, Head], ref: VersionKey, rival: VersionKey) -> list[int]:
    """Return the revisions that a head is built on and that only its rival's history invalidated."""
    return [revision for revision in heads[rival].corrections - heads[ref].corrections if revision <= ref[0]]


def _find_corrections(lineage: Lineage, lowest: int) -> None:
    """Recompute each head's `corrections`: what its history invalidated and another's did not."""
    heads = lineage.state.heads
    everyone = (1 << len(heads)) - 1
    frontier = {ref: 1 << place for place, ref in enumerate(heads)}
    known_to: dict[int, int] = {}  # For each invalidated revision, the heads whose history did it.
    disputed: set[int] = set()
    for ref, version, reached_by in _descend(lineage, frontier, [lowest]):
        for revision in version.invalidates:
            known_to[revision] = known_to.get(revision, 0) | reached_by
            (disputed.discard if known_to[revision] == everyone else disputed.add)(revision)
        # Below this, history is shared, and too old to settle any dispute.
        shared = reached_by == everyone and all(mask == everyone for mask in frontier.values())
        if shared and all(revision >= ref[0] for revision in disputed):
            break
    for place, head in enumerate(heads.values()):
        head.corrections = {revision for revision in disputed if known_to[revision] >> place & 1}


def _repeats_an_ancestor(lineage: Lineage, head: VersionKey) -> bool:
    """Return whether one of the head's operations also wrote one of its ancestors."""
    operations = lineage.revision(head[0]).versions[head[1]].operations
    written = sorted({revision for each in operations for revision in lineage.operation(each).revisions})
    return any(
        ref != head and not operations.isdisjoint(version.operations)
        for ref, version, _ in _descend(lineage, {head: 1}, written)
    )


def _descend(
    lineage: Lineage, frontier: dict[VersionKey, int], stops: Sequence[int]
) -> Iterator[tuple[VersionKey, StoredVersion, int]]:
    """Visit versions and their ancestors, highest first, down to the first of the ascending `stops`.

    `frontier` holds what is still to visit, each with a bit mask that is passed on to its parents.
    Between the revisions in `stops`, it may skip a version that has one parent and invalidates nothing.
    """
    lowest = stops[0]
    order = [(-revision, content_hash) for revision, content_hash in frontier]
    heapify(order)
    while order and -order[0][0] >= lowest:
        negated, content_hash = heappop(order)
        revision = -negated
        mask = frontier.pop((revision, content_hash))
        next_stop = stops[bisect_right(stops, revision) - 1]
        above_rest = 1 - order[0][0] if order else 0  # The rest of the frontier may have masks to add.
        skip_to = max(next_stop, above_rest, revision - _LONGEST_SKIP)
        revision, content_hash = lineage.skip_plain_run((revision, content_hash), skip_to)
        if not lineage.is_fetched(revision):
            lineage.prefetch_revisions(range(max(lowest, revision - _READ_AHEAD), revision + 1))
        version = lineage.revision(revision).versions[content_hash]
        for parent in version.parents:
            if parent not in frontier:
                heappush(order, (-parent[0], parent[1]))
            frontier[parent] = frontier.get(parent, 0) | mask
        yield (revision, content_hash), version, mask
