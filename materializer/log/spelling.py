"""What files may spell loosely: the letter case of field names and of `kind`, and null for absent."""

from collections.abc import Callable
from typing import Any, TypeAlias

from materializer.core.events import MemoryEvent, field_label, parse_event
from materializer.errors import BadRecord
from materializer.log.framing import check_size

# An object is a dict or, where a key might repeat, a tuple of (key, value) pairs.
_OBJECT = (dict, tuple)

Speller: TypeAlias = Callable[[object], MemoryEvent]


def event_from(record: object, complete: Callable[[dict[str, Any]], None] | None = None) -> MemoryEvent:
    """The event that a file's record spells. Raises BadRecord unless it could also be published.

    `complete` can fill in fields before they are checked.
    """
    if not isinstance(record, _OBJECT):
        raise BadRecord("malformed", "an event should be an object")
    fields = _fields(record, "")
    if isinstance(kind := fields.get("kind"), str):
        fields["kind"] = kind.lower()
    # Objects anywhere else are values, whose keys must not reach an error message.
    for name in ("merges", "sources"):
        if isinstance(items := fields.get(name), list):
            fields[name] = [
                _fields(item, f"{name}.{index}.") if isinstance(item, _OBJECT) else item
                for index, item in enumerate(items)
            ]
    if complete is not None:
        complete(fields)
    event = parse_event(fields)
    check_size(event)
    return event


def _fields(record: dict[str, Any] | tuple[tuple[str, Any], ...], prefix: str) -> dict[str, Any]:
    fields = {}
    for key, value in record.items() if isinstance(record, dict) else record:
        name = key.lower()
        if name in fields:
            raise BadRecord("malformed", "is given more than once", prefix + field_label(name))
        fields[name] = value
    return {name: value for name, value in fields.items() if value is not None}
