import pytest

from ctwm_gym.agents import Searcher, iter_steps, run_episode
from ctwm_gym.envs.alfworld import TASK_TYPES
from ctwm_gym.errors import InputError
from ctwm_gym.wrappers import CTWMMemory, FullHistoryMemory, MemoryWrapper
from tests.envs.alfworld.games import make_alfworld

WALKS = ("go to cabinet 1", "go to cabinet 2", "go to shelf 1", "go to sinkbasin 1", "look")
HOLDING = ("examine mug 1", *WALKS)


def sample_commands(task, memory, actions=WALKS, text="Nothing happens."):
    """Return the set of commands that `Searcher` samples for `prompt`."""
    searcher = Searcher()
    searcher.reset(None, 0)
    prompt = f"{text}\nYour task is to: {task}.\n#memory\n{memory}"
    return {searcher.act(prompt, {"admissible_actions": actions}).action for _ in range(40)}


@pytest.mark.parametrize(
    "memory",
    [
        "+3 searched: cabinet 1-2, shelf 1",
        "+3 any_label: cabinet 1-2, shelf 1",
        "I looked in Cabinet 1 and cabinet 2. Shelf 1 was bare.",
        "cabinet 1 has nothing\ncabinet 2 has vase 1\nshelf 1 has nothing",
        '"cabinet 1" "go to cabinet 2">"cabinet 2"\n"shelf 1" --"look"--> "shelf 1"',
    ],
)
def test_parses_summaries_facts_and_transitions(memory):
    assert sample_commands("put a mug in shelf", memory) == {"go to sinkbasin 1"}


def test_empty_memory_and_guesses_do_not_constrain_search():
    assert sample_commands("put a mug in shelf", '"shelf 1" look>"cabinet 1"?') == set(WALKS[:4])


@pytest.mark.parametrize("memory", ["mug 1 is at cabinet 2", "cabinet 2 has vase 1, mug 1"])
def test_returns_to_the_latest_object_location(memory):
    assert sample_commands("put some mug on shelf", memory) == {"go to cabinet 2"}
    assert sample_commands("put some mug on shelf", f"{memory}\ncabinet 1 has mug 1") == {"go to cabinet 1"}


def test_delivered_object_is_not_taken():
    actions = ("examine shelf 1", "go to cabinet 1", "go to shelf 2", "look", "take mug 1 from shelf 1")
    assert sample_commands("put two mug in shelf", "mug 2 is at cabinet 1", actions) == {"go to cabinet 1"}


def test_treats_an_object_despite_a_stale_clean_fact():
    task, text = "clean some mug and put it in shelf", "You pick up the mug 1 from the shelf 2."
    assert sample_commands(task, "mug 1 is clean", HOLDING, text) == {"go to sinkbasin 1"}


def test_false_location_is_visited_once():
    searcher = Searcher()
    searcher.reset(None, 0)
    prompt = "Your task is to: put a mug in shelf.\nmug 1 was found at cabinet 2\nmug 1 is at cabinet 1"
    actions_at_cabinet = ("examine cabinet 1", *WALKS[1:])
    commands = [
        searcher.act(prompt, {"admissible_actions": actions}).action for actions in (WALKS, actions_at_cabinet, WALKS)
    ]
    assert commands == ["go to cabinet 1", "go to cabinet 2", "go to cabinet 2"]


def test_rejects_unsupported_environments_and_tasks():
    with pytest.raises(InputError, match="templated tasks"):
        sample_commands("Chill the red fruit", "")
    with pytest.raises(InputError, match="only CTWM-ALFWorld-v0"):
        sample_commands("put a mug in shelf", "", ("a0",))


@pytest.mark.parametrize("memory", [CTWMMemory, FullHistoryMemory])
@pytest.mark.parametrize("task_type", TASK_TYPES)
def test_wins_every_task_type_with_a_pinned_task(tiny_games, task_type, memory):
    env = memory(make_alfworld(tiny_games, task_types=task_type))
    for seed in range(3):
        steps = list(iter_steps(env, Searcher(), seed=seed))
        assert steps[-1].reward == 1
        assert all(step.observation.count("Your task is to: ") == 1 for step in steps)


def test_ctwm_matches_full_history_success_with_a_quarter_of_the_tokens(real_games):
    env = make_alfworld(real_games / "put", split="valid_seen")
    wins, tokens = {}, {}
    for memory in ("full-history", "ctwm", "graph", "sliding-window"):
        wrapped = MemoryWrapper(env, memory)
        steps = [step for seed in range(140) for step in iter_steps(wrapped, Searcher(), seed=seed)]
        wins[memory] = sum(step.reward for step in steps)
        tokens[memory] = sum(step.info["memory_tokens"] for step in steps)
    assert wins["ctwm"] >= 0.95 * wins["full-history"] >= 120
    assert wins["ctwm"] > max(wins["graph"], wins["sliding-window"])
    assert tokens["ctwm"] <= tokens["full-history"] / 4


def test_same_seed_gives_the_same_episode(tiny_games):
    env = CTWMMemory(make_alfworld(tiny_games))
    assert run_episode(env, Searcher(), seed=4) == run_episode(env, Searcher(), seed=4)
