"""Work that follows from events but need not share their commit, done in bounded steps."""

from collections.abc import Collection, Iterable

from materializer.core import archiving, bodies, buffering, forgetting, names, provenance
from materializer.core.agenda import ARCHIVE, ASSESS, RELEASE, REVIEW, UNCITE, UNFENCE, UNLINK, Task
from materializer.core.changes import Index
from materializer.core.ledger import Ledger
from materializer.core.names import NODE_BYTES, Id, Node


def advance(ledger: Ledger, tenants: Iterable[Id] = ()) -> None:
    """While steps last, work through the agendas that are open in the ledger and those of `tenants`."""
    for tenant in [*ledger.agendas, *tenants]:
        while ledger.steps_left > 0 and (task := ledger.agenda(tenant).take()):
            _run(ledger, task)
            ledger.steps_left -= 1


def erase_expired(ledger: Ledger, nodes: Collection[Node]) -> None:
    """Look at revisions whose time has come."""
    provenance.prefetch(ledger, nodes)
    for node in nodes:
        id_, generation, revision = names.split_node(node)
        ledger.changes.expiries[node] = None
        if generation > ledger.forgotten_through(id_) and (lineage := ledger.lineage(id_, generation)):
            ledger.edit(id_)
            row = lineage.revision(revision)
            row.due_at = None
            bodies.erase_dead(ledger, lineage, revision, row)


def _run(ledger: Ledger, task: Task) -> None:
    if task.kind == ASSESS:
        provenance.assess(ledger, task.start)
    elif task.kind in (RELEASE, ARCHIVE):
        id_, generation, revision = names.split_node(task.start)
        if generation <= ledger.forgotten_through(id_):
            return
        if task.kind == RELEASE:
            buffering.release(ledger, ledger.edit_lineage(id_, generation))
        else:
            archiving.archive(ledger, ledger.edit_lineage(id_, generation), revision)
    elif task.kind in (REVIEW, UNCITE):
        citations = _next_page(ledger, "citations", task)
        pairs = [(citation[:NODE_BYTES], citation[NODE_BYTES:]) for citation in citations]
        provenance.prefetch(ledger, {node for pair in pairs for node in pair})
        for source, dependent in pairs:
            provenance.review(ledger, source, dependent)  # A citation may go only once it has done its work.
            if task.kind == UNCITE:
                provenance.uncite(ledger, source, dependent)
    elif task.kind == UNLINK:
        for link in _next_page(ledger, "links", task):
            provenance.uncite(ledger, link[NODE_BYTES:], link[:NODE_BYTES])
    else:
        ids = _next_page(ledger, "catalog", task)
        ledger.prefetch(ids)
        # What this unit of work wrote goes at once. It may not be in the catalog, and must not be stored.
        written = (*ledger.edited, *ledger.changes.roots)
        for id_ in {*ids, *[id_ for id_ in written if task.start < id_ < task.end]}:
            forgetting.sweep(ledger, id_)


def _next_page(ledger: Ledger, index: Index, task: Task) -> list[bytes]:
    limit = ledger.steps_left
    if task.kind == UNFENCE:
        page = ledger.stored.fenced(task.start, task.end, limit)
    else:
        page = ledger.members(index, task.start, task.end, limit)
    if len(page) == limit:
        ledger.plan(task.kind, page[-1], task.end)
    ledger.steps_left -= len(page)
    return page
