"""While a cascade is open, what it will reach is withheld, and everything else is served."""

import random

import pytest

from materializer.core.model import limits, names
from materializer.core.query import reads
from materializer.core.rules import batch_end, cascade, source_trust
from materializer.core.txn import task_queue
from materializer.core.txn.cascade_reach import CascadeReach
from materializer.core.txn.transaction import Transaction
from materializer.store.client.connection import Connection
from materializer.store.memories import reader
from materializer.store.memories.commit import Commit
from materializer.store.memories.reader import now_ms
from materializer.store.memories.view import View
from tests.core import oracle, test_against_oracle
from tests.ops.test_on_call import collect
from tests.support.calls import calls_of
from tests.support.events import forget, invalidate, write


def chain(name, depth, first=()):
    """Memories from `name`0 up, each derived from the one before."""
    return [write(f"{name}{n}", 1, cites=[(f"{name}{n - 1}", 1)] if n else first) for n in range(depth + 1)]


def fan(source, width):
    return [write(f"{source}-leaf{n}", 1, cites=[(source, 1)]) for n in range(width)]


def run(store, kind, start, end):
    """Commit one task ahead of its turn, and nothing that follows from it."""
    txn = Transaction(view := View(store.connection), now_ms(), 1000)
    cascade._run(txn, task_queue.Task(kind, start, end))
    store.applier.submit(Commit(batch_end.finish(txn)), view)


@pytest.fixture
def short_steps(monkeypatch):
    return lambda: monkeypatch.setattr(limits, "CASCADE_STEP", 2)


@pytest.mark.parametrize("ending", [forget("bad0"), invalidate("bad0", 1)])
def test_an_unrelated_memory_is_served_however_deep_it_is(store, monkeypatch, short_steps, ending):
    store.feed([*chain("good", 600), *chain("bad", 400), *fan("bad0", 500)])
    monkeypatch.setattr(limits, "READ_WALK", 300)
    short_steps()
    store.take(ending)
    assert store.totals().open_cascades == 1
    assert store.read("good600").state == "current"
    calls = calls_of(monkeypatch, Connection, "pipeline")
    assert store.read("good600").state == "current"
    assert len(calls) < 60
    assert [store.read(key).state for key in ("bad0-leaf7", "bad200", "bad400")] == [
        "tainted",
        "tainted",
        "unproven",
    ]


@pytest.mark.parametrize(
    ("change", "state"),
    [
        (forget("first", workflow="other"), "tainted"),
        (forget(None, workflow="other"), "tainted"),
        (invalidate("good0", 1), "tainted"),
        (write("good0", 1, operation="again", cites=[("bad-leaf0", 1)]), "tainted"),
        (write("good0", 3, invalidates=[1]), "unproven"),
        (write("good0", 2), "current"),
    ],
)
def test_a_second_read_reuses_the_proof_until_a_source_changes(
    store, monkeypatch, short_steps, change, state
):
    first = write("good0", 1, sources=[{"workflow_id": "other", "memory_key": "first", "revision": 1}])
    store.feed([write("first", 1, workflow="other"), first, *chain("good", 20)[1:]])
    store.feed([write("bad", 1), *fan("bad", 900)])
    short_steps()
    store.take(forget("bad"))
    assert store.read("good20").state == "current"
    store.take(write("another", 1))  # The cascade takes a step.
    calls = calls_of(monkeypatch, Connection, "pipeline")
    assert (store.read("good20").state, len(calls)) == ("current", 2)
    store.take(change)
    assert store.read("good20").state == state


def test_the_reads_of_one_page_share_the_search(store, monkeypatch, short_steps):
    store.feed([*[each for n in range(20) for each in chain(f"good{n}-", 40)], *chain("bad", 200)])
    short_steps()
    store.take(forget("bad0"))
    ids = [names.id_of("t", "w", f"good{n}-40") for n in range(20)]
    calls = calls_of(monkeypatch, Connection, "pipeline")
    states = reader.checked(
        store.connection, ids, lambda txn, _: {reads.read_id(txn, id_).state for id_ in ids}
    )
    assert states == {"current"}
    assert len(calls) < 250  # Walking every chain takes 800.


def test_collection_costs_a_deep_memory_a_few_round_trips(store, monkeypatch):
    store.feed([*chain("good", 100), write("bad", 1), *fan("bad", 50), forget("bad")])
    with monkeypatch.context() as patched:
        patched.setattr(store, "settle", lambda: None)
        collect(store)
    assert store.totals().open_cascades == 1
    calls = calls_of(monkeypatch, Connection, "pipeline")
    assert (store.read("good100").state, len(calls) < 7) == ("current", True)


def test_the_search_follows_a_baseline_to_what_cites_a_revision_below_it(store, short_steps):
    base = write("base", 9, baseline=True, cites=[("bad5", 1)])
    store.feed([*chain("bad", 5), base, *chain("deep", 50, [("base", 2)])])
    assert store.read("deep50").state == "current"
    short_steps()
    store.take(forget("bad0"))
    assert store.read("deep50").state == "tainted"


def test_what_derives_from_a_memory_whose_writes_are_joining_is_withheld(store, short_steps):
    waiting = [write("long", n) for n in range(3, 20)]
    store.feed([write("long", 1), *waiting, *chain("deep", 50, [("long", 1)])])
    short_steps()
    store.take(write("long", 2))
    assert store.read("deep50").state == "unproven"


@pytest.mark.parametrize("method", ["lowering_tasks", "members"])
@pytest.mark.parametrize("meanwhile", ["finishes", "drops a citation"])
def test_a_worker_that_overtakes_the_search_gets_nothing_served(store, monkeypatch, method, meanwhile):
    store.feed(chain("bad", 60))
    monkeypatch.setattr(source_trust, "_BRIEF_TRIPS", 1000)
    with monkeypatch.context() as patched:
        patched.setattr(cascade, "advance", lambda *_: None)
        store.take(forget("bad0"))
    root, real = names.id_of("t", "w", "bad0"), getattr(View, method)

    def overtaken(*given):
        monkeypatch.setattr(View, method, real)
        if meanwhile == "finishes":
            store.settle()
        run(store, task_queue.UNCITE, root, names.upper_bound(root))
        return real(*given)

    monkeypatch.setattr(View, method, overtaken)
    assert store.read("bad60").state == "tainted"
    assert getattr(View, method) is real


@pytest.mark.slow
def test_the_forward_search_alone_serves_nothing_that_the_oracle_withholds(store, tiny_steps, monkeypatch):
    monkeypatch.setattr(source_trust, "_SHALLOW", 0)
    misses, answers = CascadeReach.misses, []
    monkeypatch.setattr(
        CascadeReach,
        "misses",
        lambda self, nodes, _: answers.append(misses(self, nodes, 4096)) or answers[-1],
    )
    test_against_oracle.check_after_every_commit(store, 101)
    assert {True, False} <= set(answers)


def test_in_a_random_graph_exactly_the_closure_is_withheld_at_every_step(store, monkeypatch):
    rng = random.Random(0)
    events = [write(f"m{n}", 1) for n in range(12)]
    for n in range(12, 240):
        cited = {n - 12, *([rng.randrange(n)] if rng.random() < 0.08 else [])}
        events.append(write(f"m{n}", 1, cites=[(f"m{each}", 1) for each in cited]))
    store.feed(events)
    endings = [forget("m0"), invalidate("m13", 1)]
    expected = {name[2]: read["state"] for name, read in oracle.reads(events + endings, now_ms()).items()}
    monkeypatch.setattr(limits, "CASCADE_STEP", 30)
    monkeypatch.setattr(source_trust, "_BRIEF_TRIPS", 1000)
    monkeypatch.setattr("materializer.core.txn.cascade_reach._SMALLEST_PAGE", 2)
    store.take(*endings)
    ids = {key: names.id_of("t", "w", key) for key in expected}
    assert store.totals().open_cascades
    while store.totals().open_cascades:
        states = reader.checked(
            store.connection,
            list(ids.values()),
            lambda txn, _: {key: reads.read_id(txn, id_).state for key, id_ in ids.items()},
        )
        assert states == expected
        store.applier.do_background_work()
