"""A version that inherits has its parents' sources, at a cost that does not grow with their number."""

import random
from itertools import islice, permutations

import pytest

from materializer import Version
from materializer.core.model import limits, names
from materializer.core.model.records import TAINTED
from materializer.core.query import explain_taint, history, next_write, self_check
from materializer.core.rules import provenance
from materializer.core.sync import export_facts, facts
from materializer.core.txn.lineage import pack, revision_key
from materializer.core.txn.transaction import Transaction
from materializer.errors import WithheldSource
from materializer.store.client.connection import Connection
from materializer.store.memories import citations, memory_scan
from materializer.store.memories.view import View
from tests.core import test_against_oracle
from tests.core.histories import Author
from tests.replica.test_snapshots import collect
from tests.support.calls import calls_of
from tests.support.events import forget, invalidate, sha, write
from tests.support.in_memory import InMemoryStore, digest_in_memory

SUMMARY = names.id_of("t", "w", "summary")


def summary(turns):
    """Facts from f1 up, and a summary that takes in one of them at each revision."""
    numbers = range(1, turns + 1)
    return [
        *[write(f"f{n}", 1) for n in numbers],
        *[write("summary", n, cites=[(f"f{n}", 1)], inherits=n > 1) for n in numbers],
    ]


def heir(revision, content, parent, **fields):
    return write("summary", revision, content, parent_hash=sha(parent), inherits=True, **fields)


def fed(events):
    store = InMemoryStore()
    store.feed(events)
    return store


def draft(store, cites=(), level=2, content="next", **options):
    sources = [Version("t", "w", key, 1, 1) for key in cites]
    request = next_write.WriteRequest(("t", "w", "summary"), f"op-{content}", content, sources, **options)
    [event] = next_write.draft(Transaction(store.state, 0, level=level), SUMMARY, request)
    return event


def cited(event):
    return event.inherits, sorted(source.memory_key for source in event.sources)


A, B = write("summary", 1, "a", cites=[("fact", 1)]), write("summary", 1, "b")
MERGE_A = [{"revision": 1, "content_hash": sha("a")}]
STORIES = {
    "a parent that is adopted late": ([A, B, write("summary", 2, inherits=True), forget("fact")], "tainted"),
    "a second write of the version inherits": (
        [A, write("summary", 2), write("summary", 2, operation="again", inherits=True), forget("fact")],
        "tainted",
    ),
    "a merge from further back": (
        [A, write("summary", 5, "e", baseline=True), heir(6, "f", "e", merges=MERGE_A), forget("fact")],
        "tainted",
    ),
    "a baseline has no parent": (
        [A, write("summary", 2, baseline=True, inherits=True), forget("fact")],
        "current",
    ),
    "the parent was wrong": ([A, write("fact", 1), heir(2, "c", "a"), invalidate("summary", 1)], "current"),
    "the source never came": ([A, heir(2, "c", "a"), heir(3, "d", "c")], "unproven"),
    "a cycle": (
        [A, heir(2, "c", "a"), heir(3, "d", "c"), write("fact", 1, cites=[("summary", 3)])],
        "unproven",
    ),
    "a cycle through a baseline that inherits": (
        [
            write("summary", 5, "e", baseline=True),
            write("summary", 5, "e", "again", baseline=True, cites=[("fact", 1)]),
            heir(6, "f", "e"),
            write("summary", 6, "f", "import", baseline=True),
            write("fact", 1, cites=[("summary", 2)]),
        ],
        "unproven",
    ),
}


@pytest.mark.parametrize("story", STORIES)
def test_every_order_gives_the_same_read_and_digest(story):
    events, state = STORIES[story]
    results = set()
    for order in permutations(events):
        store = InMemoryStore()
        store.feed(order, batch=1)
        results.add((store.read("summary").state, test_against_oracle.check(store, events)[0]))
    assert [each for each, _ in results] == [state]


def test_the_digest_shows_whether_a_version_inherits():
    assert fed([A, heir(2, "c", "a")]).totals().digest != fed([A, write("summary", 2, "c")]).totals().digest


@pytest.mark.parametrize(
    "waits",
    [{"writer_epoch": 0}, {"writer_epoch": 1, "merges": [{"revision": 1, "content_hash": sha("lost")}]}],
)
def test_a_write_that_never_joins_is_erased_with_what_it_would_inherit(waits):
    for order in permutations([A | {"writer_epoch": 1}, heir(2, "a leak", "a", **waits), forget("fact")]):
        store = InMemoryStore()
        store.feed(order, batch=1)
        assert b"a leak" not in store.everything()


def test_a_rebuild_cuts_the_line():
    store = fed([*summary(5), forget("f1")])
    assert store.read("summary").state == "tainted"
    store.feed([draft(store, ["f2"], rebuild=True).as_fields()])
    store.feed([draft(store, ["f3"], content="later").as_fields()])
    assert store.read("summary").content == "later"
    store.feed([forget("f2")])
    assert store.read("summary").state == "tainted"


@pytest.mark.slow
def test_a_long_summary_is_withheld_from_the_forget_on_and_served_during_another_cascade(store, monkeypatch):
    monkeypatch.setattr(limits, "READ_WALK", 200)
    leaves = [write(f"leaf{n}", 1, cites=[("other", 1)]) for n in range(300)]
    store.feed([*summary(1000), write("profile", 1, cites=[("summary", 1000)]), write("other", 1), *leaves])
    monkeypatch.setattr(limits, "CASCADE_STEP", 100)
    store.take(forget("other"))
    assert store.totals().open_cascades
    calls = calls_of(monkeypatch, Connection, "pipeline")
    assert [store.read(key).state for key in ("summary", "profile")] == ["current", "current"]
    assert len(calls) < 80
    store.settle()

    store.take(forget("f1"))
    steps = 0
    while store.totals().open_cascades:
        assert {store.read(key).state for key in ("summary", "profile")} <= {"unproven", "tainted"}
        steps += store.step()
    assert 9 <= steps <= 25
    assert [store.read(key).state for key in ("summary", "profile")] == ["tainted", "tainted"]
    assert b"<summary@1000>" not in store.everything()


@pytest.mark.slow
def test_histories_that_are_thick_with_sources_agree_with_the_oracle_after_every_commit(
    tiny_steps, monkeypatch
):
    def thick(rng, tenant, level):
        author = Author(rng, tenant)
        author.rates |= {"source": 0.3, "odd_source": 0.3, "fork": 0.25, "merge": 0.6, "copy": 0.25}
        return [e | {"inherits": rng.random() < 0.8} if e["kind"] == "write" else e for e in author.compose()]

    monkeypatch.setattr(test_against_oracle, "history", thick)
    for seed in test_against_oracle.SEEDS:
        test_against_oracle.check_after_every_commit(InMemoryStore(), seed)
        events, digests = test_against_oracle.histories(seed, 2), set()
        for arrival in (events, test_against_oracle.shuffled(events, random.Random(seed))):
            store = InMemoryStore()
            store.feed(arrival, batch=7)
            digests.add(test_against_oracle.check(store, events)[0])
        assert len(digests) == 1


def test_a_draft_sends_only_new_sources_at_level_2_and_all_at_level_1():
    store = fed([*summary(3), write("new", 1)])
    assert cited(draft(store, ["f2", "f3", "new"])) == (True, ["new"])
    assert cited(draft(store, ["new"], level=1)) == (False, ["f1", "f2", "f3", "new"])
    assert draft(fed([B])).level == 1


def test_a_draft_loads_as_much_at_any_turn():
    def loaded(turns):
        store = fed([*summary(turns), write("new", 1)])
        txn, source = Transaction(store.state, 0, level=2), Version("t", "w", "new", 1, 1)
        next_write.draft(txn, SUMMARY, next_write.WriteRequest(("t", "w", "summary"), "op", "next", [source]))
        return len(txn.packed), len(txn.lineage(SUMMARY, 1).rows.known)

    assert loaded(100) == loaded(100 + 32 * 32)


@pytest.mark.parametrize(
    ("events", "options"),
    [
        ([*summary(40), forget("f1")], {}),
        ([A], {}),
        (
            [write("summary", 1, cites=[("summary", 2)]), write("summary", 2, cites=[("summary", 2)])],
            {"corrects": True},
        ),
    ],
)
def test_a_draft_refuses_a_bad_inherited_source(events, options):
    with pytest.raises(WithheldSource, match="an inherited source"):
        draft(fed(events), **options)


def test_a_draft_copies_where_a_reference_would_say_something_else(monkeypatch):
    assert cited(draft(fed([*summary(2), invalidate("summary", 3)]))) == (False, ["f1", "f2"])  # A baseline.
    fork = fed([*summary(3), write("f9", 1), write("summary", 3, "rival", cites=[("f9", 1)])])
    pick = {"content": None, "resolves": True, "pick": (3, bytes.fromhex(sha("<summary@3>")))}
    assert cited(draft(fork, **pick)) == (False, ["f1", "f2", "f3"])
    monkeypatch.setattr(limits, "SOURCES", 2)
    assert cited(draft(fork, **pick)) == (True, [])


def test_a_head_lists_inherited_sources_up_to_a_limit_and_says_if_there_are_more(monkeypatch):
    def listed(turns):
        [head] = history.heads(Transaction(fed(summary(turns)).state, 0), SUMMARY)
        return {each.memory_key for each in head.sources}, head.has_more_sources

    monkeypatch.setattr(limits, "SOURCES", 3)
    assert [listed(3), listed(9)] == [({"f1", "f2", "f3"}, False), ({"f7", "f8", "f9"}, True)]


def derived_from(store, key):
    pages = citations.walk(store.connection, [(names.id_of("t", "w", key), 1)])
    return sorted(
        (node[: names.MEMORY_BYTES] == SUMMARY, names.split_node(node)[2]) for page in pages for node in page
    )


def test_a_receipt_counts_what_inherited_and_what_cites_that(store):
    rebuilt = [write("summary", 41), write("summary", 42, inherits=True)]
    profile = [write("profile", n, cites=[("summary", cited)]) for n, cited in ((1, 2), (2, 40), (3, 42))]
    store.feed([*summary(40), *rebuilt, *profile])
    assert derived_from(store, "f3") == [(False, 2), *[(True, n) for n in range(3, 41)]]
    store.feed([forget("summary")])  # Its rows go, so every later revision counts.
    assert derived_from(store, "f3") == [(False, 2), (False, 3), (True, 3)]


def test_a_receipt_ends_on_a_forgotten_summary_that_cited_itself(store):
    store.feed([*summary(1), write("summary", 2, cites=[("summary", 2)], inherits=True), forget("summary")])
    pages = list(islice(citations.walk(store.connection, [(names.id_of("t", "w", "f1"), 1)]), 2))
    assert [len(page) for page in pages] == [2]


def test_explain_names_the_revision_that_took_in_the_bad_source(monkeypatch):
    monkeypatch.setattr(limits, "READ_WALK", 20)
    txn = Transaction(fed([*summary(100), forget("f2")]).state, 0)
    lineage = txn.lineage(SUMMARY, 1)
    source = names.node(names.id_of("t", "w", "f2"), 1, 1)
    assert explain_taint.find(txn, lineage, lineage.state.winner, TAINTED) == (
        "forgotten",
        [(source, None, 2)],
    )


def test_the_verifier_finds_an_heir_that_a_cascade_missed(monkeypatch):
    monkeypatch.setattr(provenance, "review_heirs", lambda *_: None)
    txn = Transaction(fed([*summary(2), forget("f1")]).state, 0)
    lineage = txn.lineage(SUMMARY, 1)
    [fault] = self_check.faults(txn, lineage, 2, lineage.peek(2))
    assert "inherits a forgotten or invalid source" in fault


def test_facts_need_level_2_only_if_a_version_inherits(store):
    def levels():
        pager = memory_scan.RedisPager(store.connection)
        bundles = export_facts.bundles(pager.roots([SUMMARY]), SUMMARY, pager)
        return [facts.parse_bundle(pack(bundle)).level for bundle in bundles]

    store.feed([A])
    assert levels() == [1]
    store.feed([heir(2, "c", "a")])
    assert levels() == [2]


@pytest.mark.parametrize("seed", test_against_oracle.SEEDS[:1])
def test_what_level_1_stored_is_read_and_changed_at_level_2(seed):
    events, store = test_against_oracle.histories(seed), InMemoryStore(level=1)
    arrival = test_against_oracle.shuffled(events, random.Random(seed))
    store.feed(arrival[: len(arrival) // 2], batch=50)
    store.level = 2
    store.feed(arrival[len(arrival) // 2 :], batch=50)
    assert test_against_oracle.check(store, events)[0] == digest_in_memory(events)


def test_level_2_stores_sources_in_pages_and_level_1_does_not():
    def stored(level):
        store = InMemoryStore(level=level)
        store.feed([write("summary", n, cites=[("fact", n)]) for n in range(1, 161)], batch=7)
        lineage = Transaction(store.state, 0).lineage(SUMMARY, 1)
        assert lineage.peek(77).versions.popitem()[1].sources == (
            names.node(names.id_of("t", "w", "fact"), 1, 77),
        )
        links = store.state.members("links", SUMMARY, names.upper_bound(SUMMARY), 1000)
        return bool(lineage.rows.get(revision_key(77))), len(links)

    assert [stored(1), stored(2)] == [(True, 160), (False, 11)]


@pytest.mark.parametrize("batch", [1, 1000])
def test_collecting_a_summary_leaves_none_of_its_citations(new_store, tiny_steps, batch):
    store = new_store()
    store.feed(summary(40), batch)
    store.feed([forget("summary")])
    store.collect() if isinstance(store, InMemoryStore) else collect(store)
    stored = store.state if isinstance(store, InMemoryStore) else View(store.connection)
    tenant = names.id_of("t")
    for index in ("citations", "links"):
        assert stored.members(index, tenant, names.upper_bound(tenant), 10) == []
