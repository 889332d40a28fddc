"""The shortcut for plain writes is indistinguishable from the rules."""

import random

import pytest
from msgspec import msgpack

from materializer.core import extending
from materializer.core.records import Memory
from materializer.store import keys
from materializer.store.connection import fields
from materializer.store.view import STAMP_BYTES
from tests.histories import history
from tests.support import fresh_store, write


def stored(store):
    call = store.connection.call
    roots = {
        key: msgpack.decode(call("GET", key)[STAMP_BYTES:], type=Memory)
        for key in call("KEYS", keys.ROOT + b"*")
    }
    return roots, {key: fields(call("HGETALL", key)) for key in call("KEYS", keys.ROWS + b"*")}


@pytest.mark.parametrize("batch", [1, 25])
def test_it_stores_the_same_bytes_and_gives_the_same_labels(redis_url, monkeypatch, batch):
    events = [event for n in range(40) for event in history(random.Random(n), f"t{n}")]
    events += [write("long", revision, scope="session") for revision in range(1, 150)]
    extend, taken, results = extending.extend, [], []
    for shortcut in (lambda *given: taken.append(extend(*given)) or taken[-1], lambda *_: False):
        monkeypatch.setattr(extending, "extend", shortcut)
        store = fresh_store(redis_url, clock=lambda: 1_700_000_000_000)
        store.feed(events, batch)
        labels = [(each.outcome, each.reason, each.old_revision, each.new_revision) for each in store.trail()]
        results.append((stored(store), labels))
    assert sum(taken) > 200
    assert results[0] == results[1]
