"""How the rules meet a store: `StoredState` is what they read, and `Effects` what they want written."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Literal, Protocol, TypeAlias

from materializer.core.model.names import Id, Node
from materializer.core.model.receipts import ReceiptRequest
from materializer.core.model.records import HeldRecord

GenerationKey: TypeAlias = tuple[Id, int]
"""A memory and one of its generations."""

Index: TypeAlias = Literal["catalog", "citations", "links", "agenda", "names", "prefixes"]
"""Sorted sets: IDs with a root record; (source, dependent) nodes; the same reversed; tasks; names;
(prefix, workflow) IDs, in a tenant that has tags."""

Recalled: TypeAlias = Literal["proven", "too_far"] | None
"""How an earlier read's walk through some sources ended."""


class StoredState(Protocol):
    """A view of the store for one transaction. It notes what it returns, so that a commit can check it."""

    def roots(self, ids: Sequence[Id]) -> Sequence[bytes | None]:
        """Return the packed `Memory` of each ID."""

    def has_fences(self) -> bool:
        """Return whether the store may have any fence, as of the roots that were returned."""

    def fences(self, ids: Sequence[Id]) -> dict[Id, int]:
        """Return the last forgotten generation of each ID that has a fence. A root overrides its fence."""

    def fenced(self, start: bytes, end: bytes, limit: int) -> list[Id]:
        """Return the first IDs with a fence, strictly between two bounds."""

    def rows(
        self, wanted: Sequence[tuple[GenerationKey, Sequence[bytes]]]
    ) -> Sequence[Sequence[bytes | None]]:
        """Return packed rows of spilled generations, as of the roots that were returned."""

    def members(self, index: Index, start: bytes, end: bytes, limit: int) -> list[bytes]:
        """Return the first members strictly between two bounds. Both start with one tenant's ID."""

    def prefetch_members(self, index: Index, ranges: Sequence[tuple[bytes, bytes]]) -> list[bytes]:
        """Read those of the ranges that are short in one round trip, for `members`. Return what they hold."""

    def prefetch_open_tasks(self, tenants: Sequence[Id]) -> None:
        """Read what `has_open_tasks` needs for these tenants in one round trip."""

    def has_open_tasks(self, tenant: Id) -> bool:
        """Return whether a cascade of the tenant is unfinished."""

    def tasks(self, tenant: Id, limit: int) -> list[bytes]:
        """Return the first packed tasks of the tenant's task queue, in byte order."""

    def remember(self, sources: tuple[Node, ...], ids: Collection[Id] | None) -> None:
        """Cache, for later reads, that the loaded roots of `ids` prove these sources.

        With None for `ids`, cache that the sources lead too far to walk.
        """

    def recall(self, sources: tuple[Node, ...]) -> Recalled:
        """Return what `remember` cached. A proof counts only if none of its roots has changed."""

    def lowering_tasks(self, tenant: Id, limit: int, unchanged: Collection[Id]) -> list[bytes] | None:
        """Return the first tasks below `LOWERING_END`, or None if a root in `unchanged` has changed."""


@dataclass
class Effects:
    """What one transaction wants written. A value of None deletes."""

    roots: dict[Id, bytes | None] = field(default_factory=dict)
    rows: dict[GenerationKey, dict[bytes, bytes | None]] = field(default_factory=dict)
    dropped: list[GenerationKey] = field(default_factory=list)  # Spilled generations that go whole.
    added: dict[tuple[Index, Id], list[bytes]] = field(default_factory=dict)
    removed: dict[tuple[Index, Id], list[bytes]] = field(default_factory=dict)
    task_queues: dict[Id, bool] = field(default_factory=dict)  # Those that changed: is there work left?
    expiries: dict[Node, int | None] = field(default_factory=dict)
    fences: dict[Id, int] = field(default_factory=dict)  # Zero deletes.
    held: list[HeldRecord] = field(default_factory=list)
    waits: dict[Id, int | None] = field(default_factory=dict)  # Memories that began or ceased to wait.
    forks: dict[Id, bool] = field(default_factory=dict)  # Memories that began or ceased to have one.
    to_index: list[Id] = field(default_factory=list)
    erased: list[Id] = field(default_factory=list)  # Memories whose names came up, and were not kept.
    unnamed: list[Id] = field(default_factory=list)  # Of those, the ones whose names were stored until now.
    requests: list[ReceiptRequest] = field(default_factory=list)  # For receipts.
    digest: int = 0  # To combine with the state digest by exclusive or.
    gauges: Counter[str] = field(default_factory=Counter)
