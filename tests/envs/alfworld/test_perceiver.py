import random
import re

from ctwm_gym.envs.alfworld import TASK_TYPES
from tests.envs.alfworld.games import get_game_path, make_alfworld, start_game

SIMPLE, LIGHT, CLEAN, HEAT, COOL, TWO = TASK_TYPES


def test_states_and_facts(tiny_games):
    env = start_game(tiny_games, COOL)
    script = [
        ("go to fridge 1", "fridge 1", []),
        ("open fridge 1", "fridge 1", ["fridge 1 has apple 1", "apple 1 is at fridge 1"]),
        ("take apple 2 from fridge 1", "fridge 1", []),
        (
            "take apple 1 from fridge 1",
            "fridge 1 holding apple 1",
            ["fridge 1 has nothing", "apple 1 is held", "apple 1 was found at fridge 1"],
        ),
        ("cool apple 1 with fridge 1", "fridge 1 holding apple 1", ["apple 1 is cool"]),
        ("examine apple 1", "fridge 1 holding apple 1", []),
        ("go to shelf 1", "shelf 1 holding apple 1", ["shelf 1 has egg 1"]),
        ("go to countertop 1", "shelf 1 holding apple 1", []),
        ("move apple 1 to shelf 1", "shelf 1", ["shelf 1 has egg 1, apple 1", "apple 1 is at shelf 1"]),
        ("look", "shelf 1", []),
    ]
    for command, state, facts in script:
        percept = env.step(command)[-1]["percept"]
        assert (percept.state, [fact.text for fact in percept.facts]) == (state, facts), command
        assert percept.pinned == "Your task is to: put a cool apple in cabinet."


def test_heating_supersedes_cooling_and_cleaning_does_not(tiny_games):
    env = start_game(tiny_games, HEAT)
    env.step("go to shelf 1"), env.step("take egg 1 from shelf 1")
    topics = []
    for verb, appliance in (("cool", "fridge 1"), ("heat", "microwave 1"), ("clean", "sinkbasin 1")):
        env.step(f"go to {appliance}")
        (fact,) = env.step(f"{verb} egg 1 with {appliance}")[-1]["percept"].facts
        topics.append((fact.subject, fact.relation))
    assert topics[0] == topics[1] != topics[2]


def test_percept_contains_only_observed_names(tiny_games):
    env, rng = make_alfworld(tiny_games), random.Random(0)
    named = 0
    for _ in range(30):
        shown, info = env.reset()
        for _ in range(30):
            text, *_, info = env.step(rng.choice(info["admissible_actions"]))
            shown += text
            percept = info["percept"]
            names = re.findall(r"\w+ \d+", repr((percept.state, percept.facts, percept.entities, percept.cue)))
            assert all(name in shown for name in names)
            named += len(names)
        assert env.unwrapped.episode_group() not in repr(info)
    assert named > 900


def test_restarted_game_has_a_new_world_id(tiny_games):
    env, options = make_alfworld(tiny_games), {"game": get_game_path(tiny_games, TWO)}
    worlds = [env.reset(seed=seed, options=options)[1]["percept"].world for seed in (0, None, 0)]
    assert worlds[0] == worlds[2] != worlds[1]
