"""A custom policy is scored on its rendered text, and need not use the built-in store."""

import gymnasium as gym
import pytest
from msgspec.structs import replace

from ctwm_gym.errors import CTWMError, InputError
from ctwm_gym.memory import Budget, Driver, Kind, Policy, Recall, Record, make_policy, pack
from ctwm_gym.memory.baselines.controls import CONTROLS
from ctwm_gym.percept import Fact, Percept
from ctwm_gym.wrappers import (
    CTWMMemory,
    DiscreteActions,
    MemoryWrapper,
    TailErrorMonitor,
    TokenMonitor,
    VisitCountMonitor,
    check_memory,
)
from ctwm_gym.wrappers.check import MemoryCheckError
from tests.policy_helpers import format_transitions, make_graph_world, make_percept, run_walk


def make_policy_class(recall):
    return type("Writer", (Policy,), {"recall": lambda self, percept, budget: recall(self, percept, budget)})


class CustomStorePolicy(Policy):
    closed = False

    def reset(self, seed):
        self.store = []

    def observe(self, action, percept):
        self.store.append((action, percept))

    def recall(self, percept, budget):
        text = f"\nYou came from {self.store[-2][1].state}." if len(self.store) > 1 else ""
        return Recall(text if budget.count(text) <= budget.tokens else "")

    def close(self):
        self.closed = True


def test_records_absent_from_text_are_not_scored():
    env = TailErrorMonitor(MemoryWrapper(make_graph_world(), "control-claims"))
    assert not any(step.info["memory_shown"] for step in run_walk(env))
    assert env.errors().overall == 1


def test_shown_records_follow_text_order():
    fact, hidden = (Record("x", fact=Fact(text)) for text in ("The key is red.", "The box is blue."))
    claimed = (Record("x", "b", "z"), hidden, fact, Record("x", "c", "w"))
    driver = Driver(make_policy_class(lambda *_: Recall("\n#memory x a>y b>z\nThe key  is red.", 0, claimed))())
    recall = driver.start(make_percept("x"))
    assert recall.shown == (Record("x", "a", "y"), Record("x", "b", "z"), fact)
    assert recall.tokens == Budget(0).count(recall.text) > 0


def test_driver_recounts_tokens():
    with pytest.raises(CTWMError, match="wrote 500 tokens into a budget of 32"):
        MemoryWrapper(make_graph_world(), make_policy_class(lambda *_: Recall("word " * 500, 0)), budget=32).reset(
            seed=0
        )


def test_driver_recounts_a_packed_block_that_is_modified_or_of_another_budget():
    records = [Record("x", fact=Fact(f"Key {index} is red.")) for index in range(9)]
    modified = make_policy_class(lambda _, percept, budget: replace(pack(records, budget), text="\nNone."))
    assert Driver(modified()).start(make_percept("x")) == Recall("\nNone.", 3)
    for other_budget in (lambda budget: Budget(999, budget.count), lambda budget: Budget(16, lambda text: 1)):
        oversized = make_policy_class(lambda _, percept, budget, make=other_budget: pack(records, make(budget)))
        with pytest.raises(CTWMError, match="into a budget of 16"):
            Driver(oversized(), budget=16).start(make_percept("x"))


def test_custom_store_has_no_coverage_and_policy_is_closed(tmp_path):
    env = VisitCountMonitor(memory := MemoryWrapper(make_graph_world(20), CustomStorePolicy))
    assert run_walk(env)[-1].info["memory_context"].startswith("\nYou came from s")
    assert env.state_coverage is env.transition_coverage is None
    check_memory(CustomStorePolicy, steps=20)
    with pytest.raises(CTWMError, match="dump and restore"):
        memory.save(tmp_path / "memory.json")
    env.close()
    assert memory.policy.closed


def test_policy_receives_reward_and_truncation():
    env = MemoryWrapper(make_graph_world(3), CustomStorePolicy)
    steps = run_walk(env)
    percepts = [percept for _, percept in env.policy.store[1:]]
    assert [percept.reward for percept in percepts] == [step.reward for step in steps] != [0, 0, 0]
    assert [percept.truncated for percept in percepts] == [False, False, True]


def test_keep_memory_applies_only_to_same_world():
    env = CTWMMemory(make_graph_world(20))
    run_walk(env, seed=1)
    env.reset(seed=1, options={"keep_memory": True})
    assert format_transitions(env.policy.held())
    env.reset(seed=2, options={"keep_memory": True})
    assert not env.policy.held()


@pytest.mark.parametrize(
    "recall",
    [
        lambda self, percept, budget: pack([Record(percept.state, "a0", "s999")], budget),
        lambda self, percept, budget: pack([Record(percept.state, fact=Fact("The key is in the drawer"))], budget),
        lambda self, percept, budget: pack(
            [Record(percept.state, fact=Fact("e1 at s999", "e1", "at", "s999"))], budget
        ),
        lambda self, percept, budget: Recall("\nGo to s999." * (budget.tokens > 9)),
    ],
)
def test_check_memory_rejects_unobserved_content(recall):
    with pytest.raises(MemoryCheckError, match="Observed"):
        check_memory(make_policy_class(recall), steps=10)


def test_check_memory_accepts_inferred_record():
    policy_class = make_policy_class(
        lambda self, percept, budget: pack([Record(percept.state, "a0", "s999", inferred=True)], budget)
    )
    check_memory(policy_class, steps=10)


@pytest.mark.parametrize("name", CONTROLS)
def test_check_memory_rejects_every_control(name):
    make_env = (lambda: gym.make("CTWM-Logs-v0")) if name == "control-windows" else None  # It needs identifiers.
    with pytest.raises(MemoryCheckError):
        check_memory(name, make_env, steps=20)


@pytest.mark.parametrize("outer", [TailErrorMonitor, VisitCountMonitor, TokenMonitor, DiscreteActions])
def test_outer_wrappers_forward_tau_and_budget(outer):
    memory = CTWMMemory(make_graph_world())
    env = outer(TailErrorMonitor(memory))
    env.tau, env.budget = 2, 9
    assert (memory.tau, memory.budget) == (env.tau, env.budget) == (2, 9)
    with pytest.raises(AttributeError, match="no memory wrapper"):
        outer(gym.make("CTWM-GraphWorld-v0")).budget = 9


class WarningKind(Kind):
    name = "test warning"

    def line(self, candidate, encoding):
        return f"\nWARNING: {self.text(candidate.record)}"


def test_each_kind_uses_its_retriever_and_custom_kind_renders():
    turns = tuple(Fact(text, speaker="user") for text in ("My ferret is called Biscuit.", "It rained all day."))
    driver = Driver(make_policy("ctwm"))
    driver.start(Percept("chat", None, facts=turns))
    driver.step(
        "next", Percept("notes", None, facts=(Fact("ferret food is low"), Fact("ferret bites", kind=WarningKind.name)))
    )
    lines = driver.step("next", Percept("question", "What is my ferret called?")).text.split("\n")
    assert {"user: My ferret is called Biscuit.", "ferret food is low", "WARNING: ferret bites"} <= set(lines)
    with pytest.raises(InputError, match="No kind of record is called 'nope'"):
        driver.step("next", Percept("x", "x", facts=(Fact("x", kind="nope"),)))
