"""Forks in long histories. Choosing their winner skips the plain revisions, and gives the same answer."""

import random

import pytest

from materializer.core.rules import heads
from materializer.store.memories.reader import now_ms
from tests.core import oracle
from tests.core.test_against_oracle import observed
from tests.support.calls import total_calls
from tests.support.events import fresh_store, sha, write


def branch(name, revisions, parent=None, **fields):
    """Writes that each follow the one before. A field is a dict of its values by revision."""
    events = []
    for revision in revisions:
        given = {field: values[revision] for field, values in fields.items() if revision in values}
        if revision > 1 and not given.get("baseline"):
            given["parent_hash"] = sha(f"<<{parent or name}/{revision - 1}>>")
        events.append(write("k", revision, f"<<{name}/{revision}>>", **given))
        parent = name
    return events


LATE = {
    "a rival": (branch("b", [2], "a"), "current"),
    "a rival that corrects": (branch("b", [4], "a", invalidates={4: [3]}), "conflicted"),
}


@pytest.mark.parametrize(("late", "state"), LATE.values(), ids=LATE)
def test_a_fork_near_the_start_takes_under_two_calls_for_each_revision(redis_url, late, state):
    store, length = fresh_store(redis_url), 4000
    store.feed(branch("a", range(1, length + 1), invalidates={2: [1]}))
    assert total_calls(store.take, *late) < 2 * length
    assert (store.read("k").state, len(store.read("k").heads)) == (state, 2)


@pytest.mark.parametrize("length", [10, 100])
def test_a_correction_counts_in_the_commit_that_adds_it_to_a_plain_revision(new_store, length):
    store = new_store()
    store.feed([*branch("a", range(1, length + 1)), *branch("b", [5], "a", invalidates={5: [3]})])
    assert store.read("k").state == "conflicted"
    store.feed(branch("a", [7], invalidates={7: [3]}, operation={7: "again"}))
    assert (store.read("k").state, store.read("k").revision) == ("current", length)


def test_a_fork_near_the_end_takes_no_more_calls_in_a_longer_history(redis_url, monkeypatch):
    monkeypatch.setattr(heads, "_LONGEST_SKIP", 50)
    calls = []
    for length in (320, 3200):
        store = fresh_store(redis_url)
        store.feed(branch("a", range(1, length + 1), invalidates={2: [1]}))
        calls.append(total_calls(store.take, *branch("b", [length - 20], "a")))
    assert calls[1] < 1.3 * calls[0]


def test_a_correction_is_found_in_the_middle_of_a_plain_run(new_store):
    store = new_store()
    store.feed(branch("a", range(1, 100), invalidates={2: [1], 50: [49]}))
    store.feed(branch("b", [70], baseline={70: True}, invalidates={70: [49]}))
    assert (store.read("k").state, store.read("k").revision) == ("current", 99)


def test_an_operation_is_found_in_the_middle_of_a_plain_run(new_store):
    store = new_store()
    store.feed([*branch("a", range(1, 100), operation={50: "o"}), *branch("b", [10], "a")])
    store.feed(branch("c", [10], "a", operation={10: "o"}))
    # Above a baseline the operation may write again. This one has a parent too, so 50 stays an ancestor.
    store.feed(branch("a", [70], baseline={70: True}, operation={70: "rebase"}))
    store.feed(branch("a", [100], operation={100: "o"}))
    store.feed(branch("d", [5], "a"))
    assert store.read("k").state == "conflicted"


def long_history(rng):
    """A trunk of several pages, and branches off it. A few writes correct, rebase or reuse an operation."""

    def some(revisions, value):
        return {each: value(each) for each in revisions if each > 1 and rng.random() < 0.02}

    def grow(name, revisions, parent):
        return branch(
            name,
            revisions,
            parent,
            invalidates=some(revisions, lambda at: [rng.choice([at - 1, min(at - 1, 20), min(at - 1, 40)])]),
            baseline=some(revisions[::6], lambda _: True),
            operation=some(revisions, lambda _: "reused"),
        )

    starts = [rng.randint(2, 90) for _ in range(rng.randint(1, 2))]
    return [
        grow("a", range(1, 100), None),
        *[grow(f"b{n}", range(at, at + rng.randint(1, 70)), "a") for n, at in enumerate(starts)],
    ]


@pytest.mark.slow
def test_long_branches_agree_with_the_oracle(new_store):
    store, states = new_store(), set()
    for seed in range(40):
        rng, events = random.Random(seed), []
        for part in long_history(rng):
            events += (part := [each | {"tenant_id": f"t{seed}"} for each in part])
            store.feed(part, rng.choice([20, 1000]))
        [(name, expected)] = oracle.reads(events, now_ms()).items()
        assert observed(store, name) == expected, seed
        states.add(expected["state"])
    assert states >= {"current", "conflicted"}
