"""The definition of a shown need, and the suite that scores it."""

import gymnasium as gym
import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.make_sample_log import generate_sample_log
from ctwm_gym.agents import RandomAgent, iter_steps
from ctwm_gym.envs.logs import LogsEnv, needed_recall
from ctwm_gym.errors import InputError
from ctwm_gym.needs import NeedChecker, NeededRecallSuite
from ctwm_gym.spaces import AnyText
from ctwm_gym.suite import Evidence


class LastWordsMemory(gym.Wrapper):
    """A memory of the last words that were observed or typed."""

    def __init__(self, env, word_count):
        super().__init__(env)
        self.word_count = word_count

    def reset(self, **arguments):
        observation, info = self.env.reset(**arguments)
        self.history = observation.split()
        return observation, info

    def step(self, action):
        observation, *outcome, info = self.env.step(action)
        self.history += info.get("action_text", action).split()
        memory = "\n" + " ".join(self.history[-self.word_count :])
        self.history += observation.split()
        return observation + memory, *outcome, info | {"memory_context": memory}


class Safe(gym.Env):
    """Shows a code at the first step, and needs it at the first and the third."""

    observation_space = action_space = AnyText()
    suite = NeededRecallSuite()

    def reset(self, *, seed=None, options=None):
        self.turn = 0
        return "The code is 4471.", {}

    def step(self, action):
        self.turn += 1
        self.needed = ["4471"] if self.turn in (1, 3) else []
        return "You wait a while.", 0.0, self.turn == 3, False, {}


@pytest.mark.parametrize(("word_count", "shown"), [(3, False), (50, True)])
def test_any_env_can_name_its_needs(word_count, shown):
    env = LastWordsMemory(Safe(), word_count)
    for _ in range(2):
        results = [
            (Safe.suite.score_step(env.unwrapped, step), Safe.suite.verdict(env.unwrapped, step))
            for step in iter_steps(env, RandomAgent(), seed=0)
        ]
        assert [score for score, _ in results] == [{}, {}, {"needed_recall": float(shown)}]
        assert results[-1][1].evidence == (Evidence("4471", shown),)
        assert results[-1][1].label == f"needs shown at {int(shown)} of 1 steps"


def test_needs_that_are_not_a_list_are_rejected():
    env = Safe()
    step = next(iter_steps(env, RandomAgent(), seed=0))
    env.needed = "4471"
    with pytest.raises(InputError, match="list of strings"):
        env.suite.score_step(env, step)


def test_the_suite_and_the_function_agree():
    logs = LogsEnv()
    env = LastWordsMemory(logs, 100)
    steps = (step for each in logs.suite.episodes(logs) for step in iter_steps(env, RandomAgent(), options=each))
    scores = [score for step in steps for score in logs.suite.score_step(logs, step).values()]
    assert sum(scores) / len(scores) == pytest.approx(needed_recall(env))


def test_sample_log_needs_memory_and_matches_its_generator():
    env = gym.make("CTWM-Logs-v0")
    assert env.unwrapped.log.path.read_text(encoding="utf-8") == generate_sample_log()
    assert needed_recall(env) == 0
    assert 0 < needed_recall(LastWordsMemory(env, 100)) < 0.7
    assert needed_recall(LastWordsMemory(env, 10_000)) == 1


@pytest.mark.parametrize(
    ("needed", "memory", "shown"),
    [
        ("knife", "a sharp KNIFE lies on the", True),
        ("knife", "> knife, lies on the red table", True),
        ("knife", "sharp knife lies on the", False),
        ("knife", "knife lies on the table red", False),
        ("table", "red table. A table stands by", True),
        ("red table", "the red table. A table stands", False),
        ("x99", "result: X99", True),
        ("zoë", r'{"to": "Dear\nZo\u00eb Roth"}', True),
        ("zoë", "Zoë", False),
        ("absent", "absent", False),
    ],
)
def test_a_span_is_shown_inside_a_verbatim_run_or_a_whole_unit(needed, memory, shown):
    checker = NeedChecker()
    checker.check("A sharp knife lies on the red table. A table stands by.", "", "look", [])
    checker.check("X99\nZoë Roth", "", "look", [])
    assert checker.check(f"Dark.\n{memory}", f"\n{memory}", "go", [needed]) == (Evidence(needed, shown),)


def test_the_memory_is_not_indexed_as_history():
    checker = NeedChecker()
    checker.check("A sharp knife.", "", "look", [])
    for _ in range(2):
        assert not checker.check("Dark.\nbag knife", "\nbag knife", "go", ["knife"])[0].shown


TERMS = st.lists(st.sampled_from("abc"), min_size=1, max_size=9).map(" ".join)


@given(st.lists(TERMS, min_size=1, max_size=4), st.lists(TERMS, max_size=2), st.data())
def test_the_checker_agrees_with_the_definition(units, noise, data):
    def draw_span():
        terms = data.draw(st.sampled_from(units)).split()
        start = data.draw(st.integers(0, len(terms) - 1))
        return " ".join(terms[start : start + data.draw(st.integers(1, 9))])

    span, memory = draw_span(), " ".join([draw_span(), *noise])
    runs = [
        " ".join(terms[start:end])
        for terms in map(str.split, units)
        for start in range(len(terms))
        for end in range(start + min(6, len(terms)), len(terms) + 1)
    ]
    expected = any(f" {span} " in f" {run} " and f" {run} " in f" {memory} " for run in runs)
    checker = NeedChecker()
    checker.check("\n".join(units), "", "", [])
    assert checker.check("", memory, "", [span]) == (Evidence(span, expected),)
