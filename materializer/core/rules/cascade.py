"""Work that follows from events but need not share their commit, done in bounded steps."""

from collections.abc import Collection, Iterable
from typing import Final

from materializer.core.model import names
from materializer.core.model.names import NODE_BYTES, TENANT_BYTES, WORKFLOW_BYTES, Id, Node
from materializer.core.rules import archive, bodies, provenance, tags, tombstones, waiting_writes
from materializer.core.txn import links
from materializer.core.txn.effects import Index
from materializer.core.txn.task_queue import (
    ARCHIVE,
    ASSESS,
    RELEASE,
    REVIEW,
    TAG_BELOW,
    TAG_REVISIONS,
    TAG_TENANT,
    TAG_WORKFLOW,
    TAGGING,
    TO_HEIRS,
    UNCITE,
    UNFENCE,
    UNLINK,
    Task,
)
from materializer.core.txn.transaction import Transaction

_LINKS_PER_PAGE: Final = 64  # Each may be a block of links.
_PREFETCHED_RANGES: Final = 256


def advance(txn: Transaction, tenants: Iterable[Id] = ()) -> None:
    """Run tasks while steps are left: those of the transaction's open queues, then those of `tenants`."""
    _prefetch_reviews(txn)
    for tenant in [*txn.task_queues, *tenants]:
        while txn.steps_left > 0 and (task := txn.task_queue(tenant).take()):
            _run(txn, task)
            txn.steps_left -= 1


def _prefetch_reviews(txn: Transaction) -> None:
    """Load what the planned reviews need together, where each would take round trips of its own.

    Catching up plans many small ones, because a source can be in a partition that is read later.
    """
    ranges = [each for queue in txn.task_queues.values() for each in queue.citation_ranges()]
    if len(ranges := ranges[: min(_PREFETCHED_RANGES, max(0, txn.steps_left))]) > 1:
        citations = txn.stored.prefetch_members("citations", ranges)
        provenance.prefetch(txn, {citation[NODE_BYTES:] for citation in citations})


def erase_expired(txn: Transaction, nodes: Collection[Node]) -> None:
    """Erase the expired bodies of these revisions, and schedule the next expiry of each."""
    provenance.prefetch(txn, nodes)
    for node in nodes:
        id_, generation, revision = names.split_node(node)
        txn.changes.expiries[node] = None
        if generation > txn.forgotten_through(id_) and (lineage := txn.lineage(id_, generation)):
            txn.edit(id_)
            row = lineage.revision(revision)
            row.due_at = None
            bodies.erase_dead(txn, lineage, revision, row)


def _run(txn: Transaction, task: Task) -> None:
    if task.kind == ASSESS:
        provenance.assess(txn, task.start)
    elif task.kind in (RELEASE, ARCHIVE):
        lineage, revision = txn.edit_node(task.start)
        if lineage and task.kind == RELEASE:
            waiting_writes.release(txn, lineage)
        elif lineage:
            archive.archive(txn, lineage, revision)
    elif task.kind == REVIEW and task.end == TO_HEIRS:
        provenance.review_heirs(txn, task.start)
    elif task.end == TAG_REVISIONS:
        tags.tag_revisions(txn, task.start)
    elif task.end == TAG_BELOW:
        for member in _next_page(txn, "prefixes", task):
            txn.plan(REVIEW, member[WORKFLOW_BYTES:], TAG_WORKFLOW)
    elif task.end in (TAG_TENANT, TAG_WORKFLOW):
        tags.tag_memories(txn, _next_roots(txn, task))
    elif task.reviews_citations or task.kind == UNCITE:
        citations = _next_page(txn, "citations", task)
        pairs = [(citation[:NODE_BYTES], citation[NODE_BYTES:]) for citation in citations]
        provenance.prefetch(txn, {node for pair in pairs for node in pair})
        for source, dependent in pairs:
            provenance.review(txn, source, dependent)  # Always before the citation is removed.
            if task.kind == UNCITE:
                provenance.uncite(txn, source, dependent)
    elif task.kind == UNLINK:
        for member in _next_page(txn, "links", task):
            txn.remove_member("links", member)
            for source, dependent in (pairs := links.citations_in(member)):
                txn.remove_member("citations", source + dependent)
            txn.steps_left -= len(pairs) - 1
    else:  # SWEEP or UNFENCE.
        for id_ in _next_roots(txn, task):
            tombstones.sweep(txn, id_)


def _next_roots(txn: Transaction, task: Task) -> list[Id]:
    """Return a page of the IDs in a task's range, with all that this transaction wrote there.

    Those may not be in the catalog yet.
    """
    ids, end = _next_page(txn, "catalog", task), _end_of(task)
    txn.prefetch(ids)
    return sorted({*ids, *[id_ for id_ in (*txn.edited, *txn.changes.roots) if task.start < id_ < end]})


def _end_of(task: Task) -> bytes:
    """Return the end of a task's range. A task that tags goes to the end of its tenant or workflow."""
    if task.end not in TAGGING:
        return task.end
    return names.upper_bound(task.start[: TENANT_BYTES if task.end == TAG_TENANT else WORKFLOW_BYTES])


def _next_page(txn: Transaction, index: Index, task: Task) -> list[bytes]:
    """Return as much of a task's range as the steps allow, and plan a task for the rest."""
    limit = min(txn.steps_left, _LINKS_PER_PAGE) if task.kind == UNLINK else txn.steps_left
    if task.kind == UNFENCE:
        page = txn.stored.fenced(task.start, task.end, limit)
    else:
        page = txn.members(index, task.start, _end_of(task), limit)
    if len(page) == limit:
        txn.plan(task.kind, page[-1], task.end)
    txn.steps_left -= len(page)
    return page
