"""How an item is held as a memory: its names and its content."""

import builtins
import json
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from typing import Annotated, Any, Final, Literal

import msgspec
from langgraph.store.base import SearchItem

from materializer.client.searching import Hit
from materializer.core.reads import Read
from materializer.errors import BadArgument

# The content after a delete. It is always the same, so two regions that delete one revision make no fork.
DELETED: Final = '{"langgraph":1,"value":null}'


class _Content(msgspec.Struct, omit_defaults=True):
    langgraph: Literal[1]  # The format.
    value: dict[str, Any]
    created_at: datetime
    updated_at: datetime
    since: Annotated[int, msgspec.Meta(ge=1)] | None = None  # See `first_with_value`.


_CONTENT: Final = msgspec.json.Decoder(_Content)


class StoredItem(SearchItem):
    """An item that knows its revision, so that it can be a source of another."""

    __module__ = "materializer.langgraph"  # Checkpoints record it.
    __slots__ = ("generation", "revision", "tenant_id")

    def __init__(self, *, tenant_id: str, generation: int, revision: int, **fields: Any) -> None:
        super().__init__(**fields)
        self.tenant_id, self.generation, self.revision = tenant_id, generation, revision

    @property
    def workflow_id(self) -> str:
        return workflow_of(self.namespace)

    @property
    def memory_key(self) -> str:
        return self.key

    def dict(self) -> builtins.dict[str, Any]:
        """A checkpoint keeps these fields, and passes them back to the constructor."""
        version = {"tenant_id": self.tenant_id, "generation": self.generation, "revision": self.revision}
        return super().dict() | version


def workflow_of(namespace: Sequence[str]) -> str:
    """The labels must have passed LangGraph's check, which allows no dot and no empty one."""
    return ".".join(namespace)


def namespace_of(workflow: str) -> tuple[str, ...]:
    return tuple(workflow.split("."))


def plain(value: Mapping[str, Any], what: str) -> dict[str, Any]:
    """A copy, as it would come back from JSON."""
    if not isinstance(value, Mapping):
        raise BadArgument(f"{what} should be a mapping, not {type(value).__name__}")
    try:
        copy: dict[str, Any] = json.loads(json.dumps(dict(value), allow_nan=False))
    except (TypeError, ValueError) as error:  # These name a type, and quote no text.
        raise BadArgument(f"{what} should be JSON: {error}") from None
    except RecursionError:
        raise BadArgument(f"{what} is nested too deeply") from None
    return copy


def content_of(value: dict[str, Any], replaced: Read, corrects: bool) -> str:
    now, old = datetime.now(UTC), _parse(replaced.content)
    since = first_with_value(replaced) if old and old.value == value and not corrects else None
    try:
        return msgspec.json.encode(_Content(1, value, old.created_at if old else now, now, since)).decode()
    except UnicodeEncodeError:
        raise BadArgument("the value has text that is not valid Unicode") from None


def first_with_value(read: Read) -> int | None:
    """The revision from which every put has stored the value that is served."""
    content = _parse(read.content)
    return (content and content.since) or read.revision


def _parse(content: str | None) -> _Content | None:
    try:
        return None if content is None else _CONTENT.decode(content)
    except (msgspec.DecodeError, RecursionError):
        return None


def item_of(memory: Read | Hit) -> StoredItem | None:
    """None if the memory is not current, was deleted, or is not in the store's format."""
    if (content := _parse(memory.content)) is None or memory.generation is None or memory.revision is None:
        return None
    return StoredItem(
        tenant_id=memory.tenant_id,
        generation=memory.generation,
        revision=memory.revision,
        namespace=namespace_of(memory.workflow_id),
        key=memory.memory_key,
        value=content.value,
        created_at=content.created_at,
        updated_at=content.updated_at,
    )
