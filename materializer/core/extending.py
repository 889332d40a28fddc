"""A shortcut for the commonest event: a plain write on top of the only head, with nothing waiting.

It decides nothing of its own. Whenever it applies, `joining` would have stored the same bytes and given the
label `applied`, and a test holds it to that.
"""

from typing import cast

from materializer.core import names, slots
from materializer.core.events import MemoryEvent
from materializer.core.lineage import Lineage, body_key, operation_key, pack, page_key, revision_key
from materializer.core.records import CONTENT, EMBEDDING, FINGERPRINT_BYTES, Head


def extend(lineage: Lineage, event: MemoryEvent) -> bool:
    """Returns False, having changed nothing, unless the write is such a one. The generation is live."""
    state = lineage.state
    top = state.top
    revision, epoch = top + 1, event.writer_epoch
    if (
        event.revision != revision
        or (event.sources or event.invalidates or event.merges or event.baseline or event.embedding)
        or event.expires_at is not None
        or (state.pending or state.reused_operations or len(state.heads) > 1 or lineage.has_open_rows)
        or lineage.memory.cited_through.get(lineage.generation, 0) > top
    ):
        return False
    operation = names.operation_digest("write", event.operation_id)
    operation_row = operation_key(operation)
    if lineage.packed(revision_key(revision)) or lineage.packed(operation_row):
        return False

    flags, key = slots.PLAIN | CONTENT, page_key(top)
    page = lineage.packed(key)
    if top:
        parent_flags, parent, parent_operation, parent_epoch = slots.SLOT.unpack(slots.get(page, top))
        if not parent_flags & slots.PLAIN or parent_epoch > epoch:
            return False
        if event.parent_hash is None:
            flags |= slots.ADOPTS
        elif event.parent_hash != parent.hex():
            return False
        if parent_flags & EMBEDDING:
            lineage.put(body_key(EMBEDDING, top, parent), None)
        lineage.put(body_key(CONTENT, top, parent), None)
        followed = slots.SLOT.pack(parent_flags & ~slots.BODY, parent, parent_operation, parent_epoch)
        page = cast(bytes, page)[: -len(followed)] + followed  # Nothing has joined above it.

    content_hash = bytes.fromhex(cast(str, event.content_hash))
    slot = slots.SLOT.pack(flags, content_hash, operation, epoch)
    if page and revision % slots.PER_PAGE:
        lineage.put(key, page + slot)
    else:
        lineage.put(key, page)
        lineage.put(page_key(revision), slots.put(None, revision, slot))
    lineage.put(operation_row, pack(((content_hash[:FINGERPRINT_BYTES],), (revision,))))
    lineage.put_body(CONTENT, revision, content_hash, cast(str, event.content).encode())
    state.top, state.heads = revision, {(revision, content_hash): Head(epoch, None, event.scope)}
    return True
