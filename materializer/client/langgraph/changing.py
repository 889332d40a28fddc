"""Puts, corrections and deletes."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from functools import partial
from typing import Any

from materializer.client.langgraph import items, sidecars
from materializer.client.memories import Memories
from materializer.client.writing import Written
from materializer.core.reads import Read
from materializer.core.versions import Version
from materializer.errors import Forgotten, WriteRefused


@dataclass(frozen=True)
class Put:
    """A checked request to store a value."""

    workflow: str
    key: str
    value: dict[str, Any] = field(repr=False)
    lifetime: timedelta | None
    sources: Sequence[Version] = ()
    rebuild: bool = False
    recreate: bool = False
    corrects: bool = False


def put(memories: Memories, request: Put, vectors: Sequence[Sequence[float]]) -> Written:
    read = memories.get(request.workflow, request.key)
    if request.corrects and read.content == items.DELETED:
        # It would declare the delete wrong, and leave what derives from the value in place.
        raise WriteRefused("the item was deleted, so there is nothing to correct; forget it instead")
    write = memories.correct if request.corrects else partial(memories.write, recreate=request.recreate)
    written = write(
        request.workflow,
        request.key,
        items.content_of(request.value, items.item_of(read)),
        sources=request.sources,
        rebuild=request.rebuild,
        lifetime=request.lifetime,
        embedding=vectors[0] if vectors else (),  # None would call the client's own embed function.
    )
    sidecars.write(memories, written, vectors[1:], request.lifetime)
    sidecars.sweep(memories, request.workflow, request.key)
    return written


def delete(memories: Memories, workflow: str, key: str) -> None:
    """Follows every head with a revision that has no value, no vector and no sources."""
    read = memories.get(workflow, key)
    while _needs_deleting(read):
        write = memories.resolve if len(read.heads) > 1 else memories.write
        try:
            write(workflow, key, items.DELETED, rebuild=True, embedding=())
            break
        except Forgotten:
            break
        except WriteRefused:
            seen, read = read, memories.get(workflow, key)
            if read.heads == seen.heads:  # Otherwise a fork opened or closed meanwhile.
                raise
    sidecars.sweep(memories, workflow, key)


def _needs_deleting(read: Read) -> bool:
    if read.content is None:
        return bool(read.heads)  # What is withheld now may be served later, and its sources bind a put.
    return items.item_of(read) is not None or (read.content == items.DELETED and len(read.heads) > 1)
