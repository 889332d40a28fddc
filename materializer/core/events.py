"""Memory events as validated models. A test holds them to `schemas/memory_event.avsc`, field by field."""

from hashlib import sha256
from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, StringConstraints, ValidationError, model_validator
from pydantic_core import PydanticCustomError

from materializer.core import limits
from materializer.errors import BadRecord

LONG_MAX = 2**63 - 1
_FLOAT_MAX = 3.4028234663852886e38

Kind = Literal["write", "invalidate", "forget", "index"]
Name = Annotated[str, Field(min_length=1, max_length=limits.NAME_CHARACTERS)]
Label = Annotated[str, Field(max_length=limits.NAME_CHARACTERS)]
Ordinal = Annotated[int, Field(ge=1, le=LONG_MAX)]
Long = Annotated[int, Field(ge=-LONG_MAX - 1, le=LONG_MAX)]
Hash = Annotated[str, StringConstraints(pattern=r"^[0-9a-fA-F]{64}$", to_lower=True)]
Float = Annotated[float, Field(ge=-_FLOAT_MAX, le=_FLOAT_MAX, allow_inf_nan=False)]


class _Record(BaseModel):
    # Avro writers drop misspelt keys and coerce values, so nothing may reach one unchecked.
    model_config = ConfigDict(strict=True, extra="forbid", hide_input_in_errors=True)


class Merge(_Record):
    revision: Ordinal
    content_hash: Hash


class Source(_Record):
    workflow_id: Name
    memory_key: Name
    generation: Ordinal = 1
    revision: Ordinal


class MemoryEvent(_Record):
    """A well-formed event. On a write, `content_hash` is always present and right. Hashes are lower case."""

    kind: Kind
    tenant_id: Name
    workflow_id: Name | None = None
    memory_key: Name | None = None
    operation_id: Name
    event_id: Label | None = None
    generation: Ordinal | None = None
    revision: Ordinal | None = None
    content: Annotated[str, Field(max_length=limits.CONTENT_BYTES)] | None = Field(None, repr=False)
    content_hash: Hash | None = None
    parent_hash: Hash | None = None
    merges: list[Merge] = Field(default_factory=list, max_length=limits.MERGES)
    baseline: bool = False
    invalidates: list[Ordinal] = Field(default_factory=list, max_length=limits.INVALIDATES)
    sources: list[Source] = Field(default_factory=list, max_length=limits.SOURCES)
    scope: Label | None = None
    expires_at: Long | None = None
    embedding: list[Float] | None = Field(None, max_length=limits.EMBEDDING_DIMENSIONS, repr=False)
    writer_epoch: Annotated[int, Field(ge=0, le=LONG_MAX)] = 0
    source_region: Label | None = None
    policy_version: Label | None = None
    checkpoint_id: Label | None = None
    emitted_at: Long | None = None

    @model_validator(mode="after")
    def _fits_its_kind(self) -> Self:
        if self.workflow_id is None or self.memory_key is None:
            if self.kind != "forget":
                self._require("workflow_id", "memory_key")
            elif self.memory_key is not None:
                raise _fault("workflow_id", "required to forget a memory; omit memory_key to forget a tenant")
        if self.kind == "write":
            self._check_write()
        elif self.kind == "invalidate":
            self._require("invalidates")
        elif self.kind == "index":
            self._require("revision", "content_hash", "embedding")
        return self

    def _require(self, *fields: str) -> None:
        for field in fields:
            if getattr(self, field) in (None, []):
                raise _fault(field, f"required when kind is {self.kind}")

    def _check_write(self) -> None:
        revision, content = self.revision, self.content
        if revision is None or content is None:
            raise _fault("revision" if revision is None else "content", "required when kind is write")
        encoded = content.encode()
        if len(encoded) > limits.CONTENT_BYTES:
            raise _fault("content", f"is over the limit of {limits.CONTENT_BYTES} bytes", "too_long")
        content_hash = sha256(encoded).hexdigest()
        if self.content_hash != content_hash:
            if self.content_hash is not None:
                raise _fault("content_hash", "is not the SHA-256 of content")
            self.__dict__["content_hash"] = content_hash  # Skips pydantic's slow __setattr__.
        if self.invalidates and max(self.invalidates) >= revision:
            raise _fault("invalidates", "a write can only invalidate revisions lower than its own")
        if self.merges and max(merge.revision for merge in self.merges) >= revision:
            raise _fault("merges", "a write can only merge revisions lower than its own")

    @property
    def weight(self) -> int:
        """About how many records applying this event touches."""
        return 1 + len(self.sources) + len(self.invalidates) + len(self.merges)


def _fault(field: str, detail: str, kind: Literal["rule", "too_long"] = "rule") -> PydanticCustomError:
    return PydanticCustomError(kind, "{detail}", {"field": field, "detail": detail})


_validate = MemoryEvent.__pydantic_validator__.validate_python
_PLAIN_WORDS = {
    "missing": "is required",
    "extra_forbidden": "is not a field of a memory event",
    "string_pattern_mismatch": "should be a SHA-256 in 64 hex digits",
    "string_unicode": "is not valid UTF-8 text",
    "string_too_short": "should not be empty",
    "model_type": "should be an object",
}


def field_label(name: str | int) -> str:
    """A key from the input, made short and printable enough for a log line or a terminal."""
    return repr(str(name)[:64])[1:-1]


def parse_event(fields: object) -> MemoryEvent:
    """Validate plain values. Raises BadRecord, which names the field and never quotes a value."""
    try:
        event: MemoryEvent = _validate(fields)
    except ValidationError as error:
        faults = error.errors(include_url=False, include_input=False)
        # A misspelt key also shows as a missing one, and the spelling is the cause.
        fault = min(faults, key=lambda fault: fault["type"] != "extra_forbidden")
        field = ".".join(map(field_label, fault["loc"])) or fault.get("ctx", {}).get("field")
        detail = _PLAIN_WORDS.get(fault["type"], fault["msg"].removeprefix("Input "))
        cause = "oversized" if fault["type"].endswith("too_long") else "malformed"
        raise BadRecord(cause, detail, field) from None
    return event
