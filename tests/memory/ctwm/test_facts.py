import random

import pytest

from ctwm_gym.memory import Budget, Driver, Group, Store, make_policy, parse
from ctwm_gym.memory.ctwm.facts import FactRetriever
from ctwm_gym.percept import Fact, Percept

ROOMS = [f"room {number}" for number in range(1, 21)]
ACTIONS = tuple(f"enter {room}" for room in ROOMS)
BUDGET = Budget(64)


def make_swept_fact(room, found="dust"):
    return Fact(f"{room} holds {found}", room, "swept", found)


def make_location_fact(item, room):
    return Fact(f"{item} lies in {room}", item, "lies", room)


def store_facts(facts, cue="find the key", actions=ACTIONS, capacity=None):
    """A retriever, its store and the percept of one step after the last fact."""
    store, retriever = Store(capacity=capacity), FactRetriever()
    retriever.reset()
    for step in [*((fact,) for fact in facts), ()]:
        percept = Percept("hall", cue, actions, step)
        store.observe(None, percept)
        retriever.rank(store, percept, BUDGET)
    return retriever, store, percept


def rank_facts(retriever, store, percept):
    return [(each.record.fact.text, each.score > 2) for each in retriever.rank(store, percept, BUDGET)]


def test_links_rank_above_transitions_and_mentions_below():
    facts = [
        make_swept_fact("room 2", "a hat, a key, a long rope"),
        make_swept_fact("room 3"),
        make_location_fact("hat", "room 3"),
        make_swept_fact("room 4"),
    ]
    assert rank_facts(*store_facts(facts, cue="take the key to room 3"))[:4] == [
        ("room 2 holds a hat, a key, a long rope", True),
        ("room 3 holds dust", True),
        ("hat lies in room 3", False),
        ("room 4 holds dust", False),
    ]


def test_link_outranks_a_fact_within_the_cue():
    facts = [make_swept_fact("room 2", "a hat, a key, a long rope"), make_location_fact("key", "room 3")]
    first, second = rank_facts(*store_facts(facts, cue="take the key to room 3"))
    assert (first, second) == ((facts[0].text, True), (facts[1].text, True))


def test_numbered_name_matches_exactly_and_bare_noun_matches_any():
    facts = [
        make_location_fact("key 2", "room 1"),
        make_location_fact("key 1", "room 2"),
        make_location_fact("hat 2", "room 3"),
    ]
    assert rank_facts(*store_facts(facts, cue="find Key 2")) == [
        ("key 2 lies in room 1", True),
        ("key 1 lies in room 2", False),
    ]
    assert [leads for _, leads in rank_facts(*store_facts(facts))] == [True, True]


@pytest.mark.parametrize("budget", [16, 24, 200])
def test_matching_list_item_has_priority_over_summary_names(budget):
    listing = make_swept_fact("room 7", ", ".join(f"coin {number}" for number in range(1, 21)))
    driver = Driver(make_policy("ctwm"), budget=budget)
    driver.start(Percept("hall", "find coin 12", ACTIONS, (listing, *map(make_swept_fact, ROOMS[::4]))))
    line = parse(driver.step("wait", Percept("hall", "find coin 12", ACTIONS)).text).lines[0]
    assert line.startswith("room 7 holds")
    assert "coin 12" in line
    assert (line == listing.text) == (budget == 200)


def test_a_fact_that_no_action_names_does_not_outrank_transitions():
    retriever, store, percept = store_facts(
        [make_location_fact("key", "room 2"), make_swept_fact("room 2")], actions=("enter room 21",)
    )
    assert rank_facts(retriever, store, percept) == [("key lies in room 2", False)]
    assert retriever.summary_room(store, percept, BUDGET) == 0
    assert retriever.summarise(store, percept, (), ()) == [Group("facts", 2)]


def test_rare_term_outranks_recent_facts_with_a_common_term():
    first, *others = rank_facts(
        *store_facts([make_location_fact("key", "room 1"), *map(make_swept_fact, ROOMS)], cue="take the key to a room")
    )
    assert first == ("key lies in room 1", True)
    assert len(others) == 7


def test_superseded_and_evicted_facts_are_not_candidates():
    assert rank_facts(*store_facts([make_location_fact("key", "room 1"), make_location_fact("key", "room 2")])) == [
        ("key lies in room 2", True)
    ]
    assert (
        rank_facts(
            *store_facts(
                [make_location_fact("key", "room 1"), make_swept_fact("room 2"), make_swept_fact("room 3")], capacity=2
            )
        )
        == []
    )


def test_facts_of_the_current_step_are_not_candidates():
    retriever, store, _ = store_facts([])
    percept = Percept("hall", "key", ACTIONS, (make_location_fact("key", "room 1"),))
    store.observe(None, percept)
    assert rank_facts(retriever, store, percept) == []


def test_the_summary_counts_every_fact_once():
    retriever, store, percept = store_facts(
        [make_location_fact("key", "room 1"), make_location_fact("hat", "room 1"), *map(make_swept_fact, ROOMS[:3])]
    )
    core = [retriever.rank(store, percept, BUDGET)[0].record]
    assert retriever.summarise(store, percept, core, ()) == [
        Group("swept", 3, ("room 3", "room 2", "room 1")),
        Group("facts", 1),
    ]


def test_incremental_index_matches_a_rebuilt_index():
    rng = random.Random(0)
    facts = [
        make_location_fact(f"key {rng.randrange(12)}", rng.choice([*ROOMS, f"attic{step}"])) for step in range(1000)
    ]
    retriever, store, percept = store_facts(facts, cue="key 3 or room 4", capacity=10)
    restored = Store(capacity=10)
    restored.restore(store.dump())
    assert retriever.rank(store, percept, BUDGET) == FactRetriever().rank(restored, percept, BUDGET) != []


def test_transitions_do_not_displace_the_fact_or_the_summary():
    driver = Driver(make_policy("ctwm"), budget=40)
    driver.start(Percept("hall", "find the key", ACTIONS, (make_location_fact("key", "room 20"),)))
    for room in ROOMS[:12]:
        driver.step(f"enter {room}", Percept(room, "find the key", ("leave",), (make_swept_fact(room),)))
        recall = driver.step("leave", Percept("hall", "find the key", ACTIONS))
    prompt = parse(recall.text)
    assert prompt.lines == ("key lies in room 20",)
    assert prompt.groups[0] == Group("swept", 12, tuple(ROOMS[:12]))
