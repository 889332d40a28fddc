"""Puts dead vectors back into a sandbox's search index, as if it had not heard of what ended them."""

from msgspec import json

from materializer.core import names
from materializer.core.intake import pack_floats
from materializer.core.vectors import Stamp
from materializer.drill.script import WORKFLOW, Script, vector_of
from materializer.store import keys, vectors
from materializer.store.connection import Command, Connection


def plant_dead_vectors(connection: Connection, tenant: str, script: Script) -> None:
    """Of the dead vectors of one memory, one stays."""
    commands: list[Command] = []
    for content_hash, (key, revision) in script.dead_vectors().items():
        vector, stamp = vector_of(content_hash), json.encode(Stamp(1, revision, content_hash))
        index = keys.vectors(vectors.set_name(names.id_of(tenant), len(vector)))
        id_ = names.id_of(tenant, WORKFLOW, key)
        commands.append(("VADD", index, "FP32", pack_floats(vector), id_, "NOQUANT", "SETATTR", stamp))
    connection.pipeline(commands)
