import pytest

from ctwm_gym.agents import Housekeeper, iter_steps, run_episode
from ctwm_gym.errors import InputError
from ctwm_gym.wrappers import FullHistoryMemory, MemoryWrapper
from tests.envs.alfworld.games import make_chores

WALKS = ("go to cabinet 1", "go to cabinet 2", "go to countertop 1", "go to shelf 1", "go to towelholder 1")


def build_prompt(memory="", reply="", chore=1):
    return f"{reply}\nChore {chore} of 9, steps left: 5. Your task is to: put mug 1 in shelf 1.\n{memory}"


def sample_first_commands(memory, actions=WALKS):
    """Return the set of first commands that `Housekeeper` samples for this chore."""
    agent = Housekeeper()
    agent.reset(None, 0)
    return {agent.act(build_prompt(memory, chore=n), {"admissible_actions": actions}).action for n in range(600)}


@pytest.mark.parametrize(
    "memory",
    [
        "#memory\nmug 1 is at cabinet 2",
        "#memory\ncabinet 2 has vase 1, mug 1\ncabinet 1 has mug 12, mug 2",
        "The cabinet 2 is open. In it, you see a mug 1.",
        "Mug 1 is in Cabinet 2; vase 1 is on shelf 1. Mug 1 is not in cabinet 1.",
        "mug 1 is at cabinet 1\nmug 1 is at cabinet 2\nYour task is to: put mug 1 in shelf 1.",
        'mug 1 is at cabinet 2\n"cabinet 1" "take mug 1 from cabinet 1">"cabinet 1 holding mug 1"',
        '"cabinet 2 holding mug 1" --"move mug 1 to cabinet 2"--> "cabinet 2"',
    ],
)
def test_parses_locations_in_any_phrasing(memory):
    assert sample_first_commands(memory) == {"go to cabinet 2"}


@pytest.mark.parametrize("memory", ["+3 anything: cabinet 1-2, shelf 1", "cabinet 1 has nothing\ncabinet 2, shelf 1"])
def test_searches_unmentioned_receptacles(memory):
    assert sample_first_commands(memory) == {"go to countertop 1"}


@pytest.mark.parametrize("memory", ["", "mug 1 is at cabinet 2?", "1 cabinet mug shelf"])
def test_empty_memory_searches_all_compatible_receptacles(memory):
    assert sample_first_commands(memory) == set(WALKS[:4])


@pytest.mark.parametrize(
    "template",
    [
        *("{} is never at {}", "{} isn't in {}", "{} cannot be at {}", "neither {} nor vase 1 is at {}", "{} != {}"),
        *("{} is absent from {}", "{} was removed from {}", "it is false that {} is at {}", "{1} lacks {0}"),
        *("{} might be at {}", "if {} is at {}, take it", "suppose {} is in {}", "{} is probably at {}"),
        *("is {} at {}? yes or no", "look for {} at {}", "put {} in {}", "I doubt that {} is at {}"),
    ],
)
def test_negated_or_hypothetical_mention_is_no_sighting(template):
    assert sample_first_commands(template.format("mug 1", "cabinet 2")) == sample_first_commands("cabinet 2")
    assert "go to cabinet 2" not in sample_first_commands("cabinet 2")


def test_state_is_cleared_between_chores():
    def run_second_chore(reply):
        agent = Housekeeper()
        agent.reset(None, 0)
        agent.act(build_prompt(reply=reply), {"admissible_actions": WALKS})
        agent._rng.seed(0)
        return [agent.act(build_prompt(chore=n), {"admissible_actions": WALKS}).action for n in range(2, 30)]

    assert run_second_chore("On the countertop 1, you see a mug 1.") == run_second_chore("")


def test_memory_lines_are_retained_within_a_chore():
    agent = Housekeeper()
    agent.reset(None, 0)
    memory = "mug 1 is at cabinet 1\nmug 1 is at cabinet 2"
    assert agent.act(build_prompt(memory), {"admissible_actions": WALKS}).action == "go to cabinet 2"
    actions = ("examine cabinet 2", *(walk for walk in WALKS if walk != "go to cabinet 2"))
    assert agent.act(build_prompt(), {"admissible_actions": actions}).action == "go to cabinet 1"


def test_rejects_other_environments():
    with pytest.raises(InputError, match="only CTWM-ALFWorldChores-v0"):
        Housekeeper().act("Your task is to: put a mug in shelf.", {"admissible_actions": WALKS})


def test_full_history_wins_after_exploration(tiny_games):
    env = FullHistoryMemory(make_chores(tiny_games))
    results = []
    for step in iter_steps(env, Housekeeper(), seed=0):
        assert step.decision.action in step.info["admissible_actions"]
        if env.unwrapped.ended_chore:
            results.append(step.reward)
    assert results[20:] == [1] * 40


def test_ctwm_outperforms_controls_in_real_games(real_games):
    env = make_chores(real_games / "put", split="valid_seen")

    def get_reward(memory):
        return sum(run_episode(MemoryWrapper(env, memory), Housekeeper(), seed).episode_return for seed in range(4))

    best = get_reward("full-history")
    assert get_reward("ctwm") >= 0.95 * best
    for memory in ("none", "control-lies", "control-claims", "control-words"):
        assert get_reward(memory) <= best / 2
