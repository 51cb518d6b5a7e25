import json
import random

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from ctwm_gym.envs.alfworld import TASK_TYPES
from ctwm_gym.envs.alfworld.games import Game
from ctwm_gym.envs.alfworld.native import NativeEngine
from ctwm_gym.envs.alfworld.rules import UnsupportedGameError, identify_rules
from ctwm_gym.envs.alfworld.scene import parse_scene
from ctwm_gym.errors import InputError
from tests.envs.alfworld.games import get_game_path, make_alfworld, start_game

SIMPLE, LIGHT, CLEAN, HEAT, COOL, TWO = TASK_TYPES

# The official engine's replies, which test_official.py verifies.
DIALOGUE = [
    ("look", "You are in the middle of a room. Looking quickly around you, you see nothing."),
    ("go to shelf 1", "You arrive at shelf 1. On the shelf 1, you see a egg 1."),
    ("go to countertop 1", "Nothing happens."),
    ("examine egg 1", "Nothing happens."),
    (" take egg 1 from shelf 1\n", "You pick up the egg 1 from the shelf 1."),
    ("examine countertop 1", "On the countertop 1, you see a apple 2, a bowl 1, and a egg 1."),
    ("move egg 1 to countertop 1", "You move the egg 1 to the countertop 1."),
    ("look", "You are facing the countertop 1, and shelf 1. Next to it, you see a egg 1."),
    ("go to cabinet 2", "You arrive at cabinet 2. The cabinet 2 is closed."),
    ("open cabinet 1", "You open the cabinet 1. The cabinet 1 is open. In it, you see a knife 1."),
    ("take knife 1 from cabinet 1", "You pick up the knife 1 from the cabinet 1."),
    ("examine knife 1", "There's nothing special about knife 1."),
    ("close cabinet 1", "You close the cabinet 1."),
    ("go to shelf 1", "You arrive at shelf 1. On the shelf 1, you see nothing."),
    ("slice apple 2 with knife 1", "You sliced the apple 2 with the knife 1."),
    ("move knife 1 to shelf 1", "You move the knife 1 to the shelf 1."),
    ("take apple 2 from countertop 1", "You pick up the apple 2 from the countertop 1."),
    ("examine apple 2", "This is a sliced apple 2."),
    ("go to microwave 1", "You arrive at microwave 1. The microwave 1 is closed."),
    ("heat apple 2 with microwave 1", "You heat the apple 2 using the microwave 1."),
    ("examine apple 2", "This is a hot sliced apple 2."),
    ("go to sinkbasin 1", "You arrive at sinkbasin 1. On the sinkbasin 1, you see nothing."),
    ("clean apple 2 with sinkbasin 1", "You clean the apple 2 using the sinkbasin 1."),
    ("examine apple 2", "This is a hot and clean sliced apple 2."),
    ("go to fridge 1", "You arrive at fridge 1. The fridge 1 is closed."),
    ("cool apple 2 with fridge 1", "You cool the apple 2 using the fridge 1."),
    ("examine apple 2", "This is a cool and clean sliced apple 2."),
    ("Inventory", "Nothing happens."),
    ("inventory", "You are carrying: a apple 2."),
]


def test_dialogue(tiny_games):
    env = start_game(tiny_games, SIMPLE)
    assert [(command, env.step(command)[0]) for command, _ in DIALOGUE] == DIALOGUE


def test_two_objects_must_share_a_receptacle_and_winning_is_not_latched(tiny_games):
    env = start_game(tiny_games, TWO)
    apart = (
        "go to shelf 1; take apple 2 from countertop 1; move apple 2 to shelf 1; go to fridge 1; "
        "open fridge 1; take apple 1 from fridge 1; go to shelf 2; move apple 1 to shelf 2; "
        "take apple 1 from shelf 2; go to shelf 1"
    )
    assert not any(env.step(command)[2] for command in apart.split("; "))
    assert env.step("move apple 1 to shelf 1")[2]
    assert not env.step("take apple 2 from shelf 1")[2]


def test_recorded_official_states(real_games):
    env = make_alfworld(real_games / "put", max_episode_steps=-1)
    states = 0
    for episode in map(json.loads, (real_games / "official_traces.jsonl").read_text().splitlines()):
        for step in episode["steps"]:
            action = step["action"]
            options = {"game": real_games / episode["game"]}
            text, *_, info = env.reset(options=options) if action is None else env.step(action)
            actual = {"observation": text, "admissible": list(info["admissible_actions"]), "won": info["won"]}
            assert {"action": action, **actual} == step, episode["game"]
            assert len(step["admissible"]) <= env.metadata["max_actions"]
            states += 1
    assert states == 6242


def does_plan_win(env):
    return [env.step(command)[2] for command in env.unwrapped.plan()][-1]


@pytest.mark.parametrize("grammar", ["put", "move"])
@pytest.mark.parametrize(("split", "count"), [("valid_seen", 140), ("valid_unseen", 134)])
def test_planner_wins_every_real_game(real_games, grammar, split, count):
    env = make_alfworld(real_games / grammar, split=split)
    assert sum(does_plan_win(env) for options in env.unwrapped.episodes() if env.reset(options=options)) == count


@pytest.mark.parametrize(("task_type", "steps"), list(zip(TASK_TYPES, [5, 4, 7, 7, 7, 7], strict=True)))
def test_planner_wins_from_any_state(tiny_games, task_type, steps):
    assert len(start_game(tiny_games, task_type).unwrapped.plan()) == steps
    for seed in range(10):
        env, rng = start_game(tiny_games, task_type), random.Random(seed)
        *_, info = env.step("look")
        for _ in range(60):
            *_, info = env.step(rng.choice(info["admissible_actions"]))
        assert env.unwrapped.plan() == () if info["won"] else does_plan_win(env)


@pytest.mark.parametrize(
    ("part", "old", "new", "cause"),
    [
        ("pddl_domain", "(domain alfred)", "(domain alfred) (:constants x)", "domain is not"),
        ("grammar", "Available commands", "Commands", "grammar is not"),
        ("grammar", "put a mug", "put #a# mug", "no task in plain text"),
        ("pddl_problem", "(:init", "(:init (holdsAny agent1)", "unsupported fact, .holdsany"),
        ("pddl_problem", "(:init", "(:init (openable)", "unsupported fact"),
        ("pddl_problem", "(:init", "(:init (openable Mug_bar_a)", "mug_bar_a with the type receptacle"),
        ("pddl_problem", "(:init", "(:init (atLocation agent1 loc_bar_a)", "two values of atlocation"),
        ("pddl_problem", "(atLocation agent1 loc_bar_start)", "", "exactly one agent"),
        ("pddl_problem", "agent1 - agent", "agent1 agent2 - agent", "each declared"),
        ("pddl_problem", "Mug_bar_a", "Mug", "id mug is not"),
        ("pddl_problem", "(inReceptacle ?o ?r)", "(not (inReceptacle ?o ?r))", "six official goal types"),
        ("pddl_problem", "?o MugType", "?o VaseType", "no instance in the scene"),
        ("pddl_problem", "(:goal", "(:aim", "and a goal"),
    ],
)
def test_unsupported_game_is_rejected(tiny_games, part, old, new, cause):
    path = get_game_path(tiny_games, SIMPLE)
    game = json.loads(path.read_text())
    path.write_text(json.dumps(game | {part: game[part].replace(old, new)}))
    with pytest.raises(InputError, match=f'{cause}.*engine="textworld"') as error:
        start_game(tiny_games, SIMPLE)
    assert str(path) in str(error.value)


def test_pddl_comments_case_and_line_endings_are_ignored(tiny_games):
    game = json.loads(get_game_path(tiny_games, TWO).read_text())
    edited = {k: f"; a note\n{game[k]}".upper().replace("\n", "\r\n") for k in ("pddl_domain", "pddl_problem")}
    assert identify_rules(Game(**game | edited)) == identify_rules(Game(**game))
    assert parse_scene(edited["pddl_problem"]) == parse_scene(game["pddl_problem"])


@settings(max_examples=300, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.floats(0, 1), st.integers(0, 40), st.text("()-; \n?aé", max_size=4))
def test_mutated_problem_is_rejected_or_playable(tiny_games, position, removed_length, inserted):
    game = json.loads(get_game_path(tiny_games, HEAT).read_text())
    problem = game["pddl_problem"]
    at = int(position * len(problem))
    problem = problem[:at] + inserted + problem[at + removed_length :]
    try:
        engine = NativeEngine(identify_rules(Game(**game)), parse_scene(problem))
    except UnsupportedGameError:
        return
    rng = random.Random(at)
    assert all(engine.step(rng.choice(engine.commands)) != "Nothing happens." for _ in range(20))
