"""One transaction: the records that the rules have opened, and how much work they may still do."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable
from itertools import compress
from typing import Final

from msgspec import Raw, msgpack

from materializer.core.model import levels, limits
from materializer.core.model.names import TENANT_BYTES, WORKFLOW_BYTES, Id, Node, node, owners_of, split_node
from materializer.core.model.records import Generation, GenerationOutline, Memory, Outline
from materializer.core.txn import digest
from materializer.core.txn.cascade_reach import CascadeReach
from materializer.core.txn.effects import Effects, Index, StoredState
from materializer.core.txn.lineage import Lineage, insert_new, pack
from materializer.core.txn.lookups import Lookups
from materializer.core.txn.rows import Spilled
from materializer.core.txn.task_queue import Task, TaskQueue

_MEMORY: Final = msgpack.Decoder(Memory)
_OUTLINE: Final = msgpack.Decoder(Outline)
_NO_ROWS: Final = GenerationOutline(Raw(pack(None)))


class Transaction:
    """Loads each record once, and tracks the edited ones. `batch_end.finish` turns those into `Effects`."""

    def __init__(self, stored: StoredState, now_ms: int, steps: int = 0, level: int = levels.FIRST) -> None:
        self.level = level  # The store's format level, which bounds what may be written.
        self.now_ms = now_ms
        self.steps_left = steps  # For cascades. Work that is cut short goes on the tenant's task queue.
        self.changes = Effects()
        self.stored = stored
        self.packed: dict[Id, bytes | None] = {}
        self.fences: dict[Id, int] = {}
        self.edited: dict[Id, Memory] = {}
        self.lineages: dict[Id, dict[int, Lineage]] = {}
        self.open_lookups: dict[Lineage, Lookups] = {}
        self.task_queues: dict[Id, TaskQueue] = {}
        self.reaches: dict[Id, CascadeReach] = {}  # By tenant. Only reads use them.
        self.levels_walked = 0  # Of sources, by those reads.
        self.dead_on_arrival: set[bytes] = set()  # Nodes whose body came, and could never be served.
        self.unpacked: dict[Id, Memory] = {}
        self._retired: dict[Id, int] = {}  # By workflow.

    def prefetch(self, ids: Iterable[Id]) -> None:
        """Load several roots, with those of their workflows and tenants, in one round trip."""
        if missing := list(_with_owners(ids).difference(self.packed)):
            roots = self.stored.roots(missing)
            self.packed.update(zip(missing, roots, strict=True))
            if None in roots and self.stored.has_fences():
                # An owner becomes a fence only once every root under it has been swept away.
                unfenced = _with_owners(compress(missing, roots))
                self.fences.update(self.stored.fences(list(set(missing) - unfenced)))

    def prefetch_rows(self, wanted: dict[Lineage, list[bytes]]) -> None:
        """Fetch rows of several lineages in one round trip."""
        missing = [
            (lineage.generation_key, lineage.rows, keys)
            for lineage in wanted
            if isinstance(lineage.rows, Spilled) and (keys := lineage.rows.unfetched(wanted[lineage]))
        ]
        if missing:
            found = self.stored.rows([(line, keys) for line, _, keys in missing])
            for (_, rows, keys), packed in zip(missing, found, strict=True):
                rows.take(keys, packed)

    def memory(self, id_: Id) -> Memory:
        """Return a root record, empty if none is stored. Changes to it are kept only after `edit`."""
        memory = self.unpacked.get(id_)
        if memory is None:
            if id_ not in self.packed:
                self.prefetch([id_])
            packed = self.packed[id_]
            memory = self.unpacked[id_] = Memory() if packed is None else _MEMORY.decode(packed)
            if packed is None and id_ in self.fences:
                memory.forgotten_through = self.fences[id_]
                memory.digest = digest.share_of(id_, memory)
        return memory

    def spilled_among(self, ids: Iterable[Id]) -> set[Id]:
        """Return the IDs that have a spilled generation. Their roots must have been prefetched."""
        return {
            id_
            for id_ in ids
            if (packed := self.packed[id_]) and _NO_ROWS in _OUTLINE.decode(packed).generations.values()
        }

    def edit(self, id_: Id) -> Memory:
        """Return a root record, and have it written back at the end."""
        memory = self.edited[id_] = self.memory(id_)
        return memory

    def forgotten_through(self, id_: Id) -> int:
        """Return the last forgotten generation of a name, counting forgets of its workflow and tenant."""
        workflow = id_[:WORKFLOW_BYTES]
        retired = self._retired.get(workflow)
        if retired is None:
            retired = self._retired[workflow] = (
                self.memory(workflow).forgotten_through or self.memory(id_[:TENANT_BYTES]).forgotten_through
            )
        return retired or self.memory(id_).forgotten_through

    def is_retired_by_owner(self, id_: Id) -> bool:
        """Return whether the workflow or the tenant above this ID is forgotten."""
        return any(self.memory(owner).forgotten_through for owner in owners_of(id_) if owner != id_)

    def has_room_for(self, id_: Id, generation: int) -> bool:
        """Return whether a memory may hold this generation, which has not begun, besides its others."""
        known = self.memory(id_).generations
        return generation in known or len(known) < limits.OPEN_GENERATIONS

    def end_generations(self, id_: Id, through: int) -> None:
        """Drop the generations up to `through`, with their rows and expiry times, as forgotten."""
        memory = self.edit(id_)
        memory.forgotten_through = through
        if len(id_) <= WORKFLOW_BYTES:
            self._retired.clear()
        for generation in [number for number in memory.generations if number <= through]:
            lineage = self.lineages.get(id_, {}).pop(generation, None)
            if lineage:
                self.open_lookups.pop(lineage, None)
                self.changes.expiries.update(dict.fromkeys(map(lineage.node, lineage.expiring)))
            state = memory.generations.pop(generation)
            for (revision, _), head in state.heads.items():
                if head.expires_at is not None:
                    self.changes.expiries[node(id_, generation, revision)] = None
            if state.rows is None:
                self.changes.dropped.append((id_, generation))

    def lineage(self, id_: Id, generation: int) -> Lineage | None:
        """Open a lineage if it exists. Changes to it are kept only if its memory is passed to `edit`."""
        memory = self.memory(id_)
        return self._open(id_, memory, generation) if generation in memory.generations else None

    def edit_lineage(self, id_: Id, generation: int) -> Lineage:
        """Open a lineage for editing, and create it if it does not exist."""
        memory = self.edited[id_] = self.memory(id_)
        if generation not in memory.generations:
            memory.generations[generation] = Generation({})
        return self._open(id_, memory, generation)

    def edit_node(self, packed: Node) -> tuple[Lineage | None, int]:
        """Open a node's lineage for editing, and return it with the revision. It is None if forgotten."""
        id_, generation, revision = split_node(packed)
        is_forgotten = generation <= self.forgotten_through(id_)
        return None if is_forgotten else self.edit_lineage(id_, generation), revision

    def _open(self, id_: Id, memory: Memory, generation: int) -> Lineage:
        opened = self.lineages.setdefault(id_, {})
        lineage = opened.get(generation)
        if lineage is None:
            lineage = opened[generation] = Lineage(self.stored, id_, memory, generation)
        return lineage

    def lookups(self, lineage: Lineage) -> Lookups:
        lookups = self.open_lookups.get(lineage)
        if lookups is None:
            lookups = self.open_lookups[lineage] = Lookups(lineage)
        return lookups

    def add_member(self, index: Index, member: bytes) -> None:
        insert_new(self.changes.added.setdefault((index, member[:TENANT_BYTES]), []), member)

    def remove_member(self, index: Index, member: bytes) -> None:
        key = index, member[:TENANT_BYTES]
        self.changes.removed.setdefault(key, []).append(member)
        # A commit removes before it adds.
        if index == "links" and (added := self.changes.added.get(key)):
            del added[bisect_left(added, member) : bisect_right(added, member)]

    def members(self, index: Index, start: bytes, end: bytes, limit: int) -> list[bytes]:
        """Return the first members strictly between two bounds, including those added here."""
        added = self.changes.added.get((index, start[:TENANT_BYTES]), [])
        first = bisect_right(added, start)
        new = added[first : min(first + limit, bisect_left(added, end))]
        return sorted({*new, *self.stored.members(index, start, end, limit)})[:limit]

    def task_queue(self, tenant: Id) -> TaskQueue:
        if tenant not in self.task_queues:
            if len(self.task_queues) == 1:  # Where there is a second, more usually follow.
                self.stored.prefetch_open_tasks([id_ for id_ in self.packed if len(id_) == TENANT_BYTES])
            limit = limits.CASCADE_STEP
            page = self.stored.tasks(tenant, limit) if self.stored.has_open_tasks(tenant) else []
            self.task_queues[tenant] = TaskQueue(page, len(page) == limit)
        return self.task_queues[tenant]

    def plan(self, kind: int, start: bytes, end: bytes = b"") -> None:
        """Add a task to the queue of the tenant that `start` belongs to."""
        self.task_queue(start[:TENANT_BYTES]).add(Task(kind, start, end))


def _with_owners(ids: Iterable[Id]) -> set[Id]:
    """Return the IDs together with those of their workflows and tenants."""
    found = set(ids)
    workflows = {id_[:WORKFLOW_BYTES] for id_ in found}
    found.update(workflows, [id_[:TENANT_BYTES] for id_ in workflows])
    return found
