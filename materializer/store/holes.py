"""Stretches of the log that this replica never applied. While there is one, it serves no reads."""

from msgspec import Struct, json

from materializer.store import actions, keys
from materializer.store.connection import Command, Connection, fields


class Hole(Struct):
    id: str
    source: str  # The topic and partition.
    cause: str
    detail: str


def add(hole: Hole) -> Command:
    return ("HSET", keys.HOLES, hole.id, json.encode(hole))


def parse(reply: list[bytes]) -> list[Hole]:
    found = [json.decode(packed, type=Hole) for packed in fields(reply).values()]
    return sorted(found, key=lambda hole: (hole.source, hole.id))


def load(connection: Connection) -> list[Hole]:
    return parse(connection.call("HGETALL", keys.HOLES))


def accept(connection: Connection, hole: Hole, who: str, why: str) -> None:
    action = actions.Action(f"accepted the loss on {hole.source}: {hole.detail}", who, why)
    connection.pipeline([actions.record(action), ("HDEL", keys.HOLES, hole.id)], atomic=True)
