import pytest

from ctwm_gym.errors import InputError
from ctwm_gym.memory import POLICIES, RETRIEVERS, Budget, make_policy
from ctwm_gym.memory.pipeline import MAX_AUTO_TAU, TauController
from ctwm_gym.memory.records import Candidate, Record
from ctwm_gym.percept import Fact
from ctwm_gym.tokens import estimate_tokens
from ctwm_gym.wrappers import CTWMMemory, FullHistoryMemory, check_memory
from tests.policy_helpers import (
    format_transitions,
    make_graph_world,
    make_percept,
    observe_path,
    recall_current_state,
    run_walk,
)

PATH = "x a y a x a y b x a z a w b x"


@pytest.mark.parametrize(
    ("name", "options"),
    [(name, {}) for name in POLICIES]
    + [("ctwm", {"retriever": name}) for name in RETRIEVERS]
    + [(name, {"capacity": 12}) for name in ("ctwm", "graph", "flat", "frequency-cache", "ctwm-published")]
    + [("ctwm", {"tau": "auto", "encoding": "verbose"}), ("hierarchical-summary", {"block": 20})]
    + [("reservoir", {"draw_tau": 1.0}), ("sliding-window", {"window": 5})],
)
def test_every_policy_passes_check_memory(name, options):
    check_memory(name, steps=70, **options)


@pytest.mark.parametrize(
    ("name", "options", "expected"),
    [
        ("graph", {}, ["x a z", "x a y"]),
        ("recency-cache", {}, ["w b x", "z a w", "x a z"]),
        ("frequency-cache", {}, ["x a y", "w b x", "z a w"]),
        ("frequency-cache", {"capacity": 2}, ["x a y", "w b x"]),
        ("reservoir", {}, ["x a y", "w b x", "x a z"]),
        ("sliding-window", {"window": 2}, ["z a w", "w b x"]),
        ("full-history", {}, ["x a y", "y a x", "x a y", "y b x", "x a z", "z a w", "w b x"]),
        ("ctwm", {}, ["x a y", "x b w", "x a z"]),
        ("last-outcome", {}, ["x a z"]),
        ("bm25", {}, ["x a z", "x a y"]),
        ("masking", {}, ["x a y", "y a x", "x a y", "y b x", "x a z", "z a w", "w b x"]),
        ("none", {}, []),
    ],
)
def test_shown_transitions_of_each_policy(name, options, expected):
    assert format_transitions(recall_current_state(observe_path(PATH, name, **options)).shown) == expected


def test_graph_memory_adds_transitions_of_states_with_shared_entities():
    policy = make_policy("graph")
    policy.reset(0)
    policy.observe(None, make_percept("p", entities=("cat", "dog")))
    policy.observe("a", make_percept("q", entities=("eel",)))
    policy.observe("b", make_percept("r", entities=("ant", "bee", "cat", "fox")))
    assert recall_current_state(policy).text == "\n#memory\np --a--> q\nr has ant, bee, cat"


def test_flat_retrieval_samples_all_records():
    policy = observe_path(PATH, "flat")
    assert {record for _ in range(30) for record in recall_current_state(policy).shown} == set(policy.held())


@pytest.mark.parametrize("texts", ["b b", "b c b"])
def test_flat_retrieval_never_samples_an_evicted_record(texts):
    policy = observe_path("x", "flat", capacity=1)
    for step in ("a", texts):
        policy.observe(None, make_percept("x", facts=tuple(map(Fact, step.split()))))
    assert recall_current_state(policy).text == "\n#memory\nb"


def test_hierarchical_summary_keeps_the_most_frequent_records_of_a_block():
    policy = observe_path("x a y a x a y a b1 a b2 a b3 a b4 a b5 a b6 a end", "hierarchical-summary", block=10, k=1)
    recalled = recall_current_state(policy)
    assert format_transitions(recalled.shown)[:2] == ["b6 a end", "x a y"]
    assert len(policy.held()) == 6
    assert "most visited: x y" in recalled.text


def test_published_ctwm_respects_capacity_and_only_counts_the_tail():
    policy = observe_path(PATH + " a y a x b q a r a x", "ctwm-published", capacity=7)
    assert len(policy.held()) == 7
    assert recall_current_state(policy).text.endswith(" +2 more")


def test_history_under_a_budget_keeps_the_latest():
    assert format_transitions(recall_current_state(observe_path(PATH, "full-history"), budget=10).shown) == [
        "z a w",
        "w b x",
    ]


def test_full_history_is_unbounded_and_counted_as_a_whole():
    info = run_walk(FullHistoryMemory(make_graph_world(task="goal")))[-1].next_info
    assert len(format_transitions(info["memory_shown"])) == 200
    assert info["memory_tokens"] == estimate_tokens(info["memory_context"])


def recall_after_correct_leads(lead_count, **options):
    """Follow `lead_count` correct leads to the start state, then recall in a new state with the same lead."""
    policy = make_policy("ctwm", **options)
    policy.reset(0)
    start = make_percept("start", entities=("cat", "dog"))
    policy.observe(None, start)
    for number in range(lead_count + 1):
        policy.observe("a", make_percept(f"p{number}", ("a",), leads=(("a", ("cat", "dog")),)))
        if number < lead_count:
            policy.observe("a", start)
    return recall_current_state(policy).shown


def test_inferred_transition_requires_a_validated_rule():
    assert recall_after_correct_leads(0) == ()
    assert recall_after_correct_leads(1) == (Record("p1", "a", "start", inferred=True),)
    assert recall_after_correct_leads(5, guess=False) == ()


def test_rule_with_a_low_hit_rate_is_disabled():
    assert recall_current_state(observe_path("s0 a s1")).shown == ()
    round_trips = "hub a s0 a hub a s1 a hub a s2 a hub a s3"
    assert format_transitions(recall_current_state(observe_path(round_trips)).shown) == ["s3 a hub", "s3 b hub"]
    assert recall_current_state(observe_path(round_trips + "".join(f" a t{n}" for n in range(80)))).shown == ()


def test_latest_outcome_overrides_an_inaccurate_most_frequent_outcome():
    policy = observe_path("x a old b " * 10 + "x a new b " * 5 + "x")
    assert format_transitions(recall_current_state(policy).shown)[0] == "x a new"


def test_a_newer_fact_supersedes_an_older_one():
    policy = observe_path("x", "recency-cache")
    for location in ("hall", "shed"):
        policy.observe(None, make_percept(location, facts=(Fact(f"key in {location}", "key", "in", location),)))
    assert policy.recall(make_percept("x"), Budget(50)).text == "\n#memory\nkey in shed"


def test_an_action_that_was_not_admissible_is_not_remembered():
    assert format_transitions(observe_path("x fly x a y").held()) == ["x a y"]


def test_controller_lowers_tau_for_a_tail_outcome_and_raises_it_for_a_wrong_core():
    def get_converged_tau(outcome):
        controller = TauController()
        for _ in range(30):
            controller.record_recall([Record("x", "a", "core")], [Candidate(Record("x", "a", "tail"))])
            controller.observe([Record("x", "a", outcome)])
        return controller.tau

    assert get_converged_tau("tail") < 0.3
    assert get_converged_tau("core") == 1
    assert get_converged_tau("elsewhere") == MAX_AUTO_TAU


def test_controller_halves_tau_if_the_core_omits_the_action():
    controller = TauController()
    controller.record_recall([Record("x", "b", "y")], [Candidate(Record("x", "a", "y"))])
    controller.observe([Record("x", "a", "z")])
    assert controller.tau == 0.5


def test_controller_lowers_tau_for_uniform_accesses():
    controller = TauController()
    for step in range(300):
        controller.record_recall([Record(str(step % 50), "a", "y")], [])
        controller.observe([])
    assert controller.tau < 0.3


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("ctwn", {}, "Choose from ctwm"),
        ("no_such_module:Policy", {}, "Cannot import"),
        ("builtins:dict", {}, "subclass"),
        ("ctwm", {"tau": -1}, "tau must be"),
        ("ctwm", {"tau": float("nan")}, "tau must be"),
        ("ctwm", {"capacity": 0}, "capacity must be"),
        ("ctwm", {"colour": 1}, "colour"),
        ("ctwm", {"retriever": 3}, "retriever must be"),
        ("graph", {"encoding": "tiny"}, "compact, plain, verbose"),
        ("graph", {"tau": 2}, "allocation"),
    ],
)
def test_invalid_options_are_rejected(name, options, message):
    with pytest.raises(InputError, match=message):
        make_policy(name, **options)


def test_the_route_tries_a_new_action_when_the_known_one_leads_away_from_the_goal():
    policy = make_policy("ctwm", guess=False)
    policy.reset(0)
    policy.observe(None, make_percept("far", ("a",)))
    policy.observe("a", make_percept("home", ("a",), entities=("gold",)))
    policy.observe("a", make_percept("fork", ("new", "old"), entities=("mud",)))
    policy.observe("old", make_percept("pit", ("a",), entities=("mud",)))
    policy.observe("a", make_percept("fork", ("new", "old"), entities=("mud",), goal=("gold",)))
    assert "gold via new?" in recall_current_state(policy).text


def test_plan_option_toggles_the_route():
    texts = [
        "".join(
            step.info["memory_context"]
            for step in run_walk(CTWMMemory(make_graph_world(task="goal", n_states=20), plan=plan))
        )
        for plan in (True, False)
    ]
    assert [" via " in text for text in texts] == [True, False]


def test_most_frequent_outcome_is_evicted_after_a_newer_rare_one():
    policy = observe_path("x a y b x a y b x a z b w", capacity=3)
    assert "x a y" in format_transitions(policy.held())
    assert "x a z" not in format_transitions(policy.held())


def test_eviction_is_reproducible():
    contexts = {
        tuple(
            step.info["memory_context"] for step in run_walk(CTWMMemory(make_graph_world(800), budget=32, capacity=20))
        )
        for _ in range(3)
    }
    assert len(contexts) == 1
