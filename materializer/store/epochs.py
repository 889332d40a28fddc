"""Which epoch this region's writers have been given, and which one fences them."""

from typing import Final, NamedTuple

from materializer.store import keys
from materializer.store.connection import Command

HIGHEST: Final = 2**53  # Scores are doubles.
LOAD: Final = ("ZMSCORE", keys.EPOCHS, "own", "fencing")


class Epochs(NamedTuple):
    own: int = 0
    fencing: int = 0  # The highest that any region has been given.


def parse(reply: list[bytes | None]) -> Epochs:
    return Epochs(*[int(float(score or 0)) for score in reply])


def raise_to(epochs: Epochs) -> Command:
    return ("ZADD", keys.EPOCHS, "GT", min(epochs.own, HIGHEST), "own", min(max(epochs), HIGHEST), "fencing")
