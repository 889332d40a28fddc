"""A tenant's unfinished cascade work, as a durable set of small tasks."""

from typing import Final, NamedTuple

from msgspec import msgpack

# Kinds of task. The packed form sorts by kind, so a page from the store holds every ASSESS last.
RELEASE: Final = 0  # Let the waiting writes of the generation of node `start` join.
REVIEW: Final = 1  # Pass the trust of sources on, through the citations between `start` and `end`.
SWEEP: Final = 2  # Erase the memories between `start` and `end`, whose workflow or tenant is forgotten.
UNFENCE: Final = 3  # The same for fences.
UNCITE: Final = 4  # Drop the citations of the collected nodes between `start` and `end`.
UNLINK: Final = 5  # Drop the citations that those nodes made.
ARCHIVE: Final = 6  # Archive the unjoined writes that lie below a baseline, from node `start` up.
ASSESS: Final = 15  # Try to prove the versions at node `start`, and work out whether they are erased.

TO_HEIRS: Final = b""
"""As the `end` of a REVIEW: pass the trust of the versions at node `start` on to their heirs."""

# As the `end` of a REVIEW, these pass tags on, from `start` on. See `rules/tags.py`.
TAG_TENANT: Final = b"T"  # To the memories of a tenant.
TAG_BELOW: Final = b"B"  # To the workflows below a prefix.
TAG_WORKFLOW: Final = b"W"  # To the memories of a workflow.
TAG_REVISIONS: Final = b"R"  # To the revisions of a generation.
TAGGING: Final = (TAG_TENANT, TAG_BELOW, TAG_WORKFLOW, TAG_REVISIONS)

LOWERING_END: Final = msgpack.encode((REVIEW + 1, b"", b""))
"""Packed tasks below this are RELEASE and REVIEW. While neither is open, no stored proof is stale."""


class Task(NamedTuple):
    kind: int
    start: bytes
    end: bytes = b""

    @property
    def reviews_citations(self) -> bool:
        """Whether this is a REVIEW whose `start` and `end` bound a range of citations."""
        return self.kind == REVIEW and self.end not in (TO_HEIRS, *TAGGING)


unpack_task: Final = msgpack.Decoder(Task).decode


class TaskQueue:
    """A tenant's tasks during one transaction: a page of the stored ones, and those planned since.

    It hands out ASSESS tasks only when no other task is left, here or in the store. Until then a stale proof
    may still be stored somewhere, and a cycle of sources could be proven from it.
    """

    def __init__(self, page: list[bytes], page_is_full: bool) -> None:
        self._stored = [unpack_task(packed) for packed in page]
        self._more_stored = page_is_full
        self._more_urgent = page_is_full and self._stored[-1].kind != ASSESS
        self._urgent: dict[Task, None] = {}
        self._assessments: dict[Task, None] = {}
        for task in self._stored:
            self.add(task)

    def add(self, task: Task) -> None:
        (self._assessments if task.kind == ASSESS else self._urgent)[task] = None

    def take(self) -> Task | None:
        """Remove and return the newest task. Going depth first keeps the queue short."""
        if self._urgent:
            return self._urgent.popitem()[0]
        if self._assessments and not self._more_urgent:
            return self._assessments.popitem()[0]
        return None

    def citation_ranges(self) -> list[tuple[bytes, bytes]]:
        """Return the bounds of each task that reviews a range of citations."""
        return [(task.start, task.end) for task in self._urgent if task.reviews_citations]

    @property
    def is_open(self) -> bool:
        return bool(self._urgent or self._assessments or self._more_stored)

    def difference(self) -> tuple[list[bytes], list[bytes]]:
        """Return the packed tasks to add to the store, and those to remove from it."""
        stored, left = set(self._stored), self._urgent.keys() | self._assessments.keys()
        return sorted(map(msgpack.encode, left - stored)), sorted(map(msgpack.encode, stored - left))
