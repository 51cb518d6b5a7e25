import json
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec

import pytest

from ctwm_gym.envs.alfworld import TASK_TYPES
from ctwm_gym.errors import InputError, MissingExtraError
from tests.envs.alfworld.differential import compare_game, make_pair
from tests.envs.alfworld.games import get_game_path, make_alfworld, start_game
from tests.envs.alfworld.test_native import DIALOGUE

SIMPLE = TASK_TYPES[0]
official = pytest.mark.skipif(not find_spec("alfworld"), reason='needs the "alfworld" extra')


@pytest.fixture(autouse=True)
def _isolate_data_directory(_isolate_environment, monkeypatch, tmp_path):
    """Importing alfworld makes its data directory."""
    monkeypatch.setenv("ALFWORLD_DATA", str(tmp_path))


@official
def test_both_engines_agree_on_every_task_type(tiny_games):
    pair = make_pair(tiny_games)
    argv = sys.argv
    assert all(compare_game(pair, get_game_path(tiny_games, task), task, 10) > 10 for task in TASK_TYPES)
    assert sys.argv is argv
    pair[1].close()


@official
def test_both_engines_agree_on_a_real_game_in_the_first_grammar(real_games):
    pair = make_pair(real_games / "put")
    assert compare_game(pair, pair[0].unwrapped.data_files()[0], 0, 20) > 20
    pair[1].close()


@official
def test_dialogue_in_two_threads(tiny_games):
    def run_dialogue(_):
        with start_game(tiny_games, SIMPLE, engine="textworld") as env:
            return [(command, env.step(command)[0]) for command, _ in DIALOGUE]

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(run_dialogue, range(2))) == [DIALOGUE] * 2


@official
def test_edited_grammar_runs_and_corrupt_game_raises(tiny_games):
    path = get_game_path(tiny_games, SIMPLE)
    game = json.loads(path.read_text())
    with make_alfworld(tiny_games, engine="textworld").unwrapped as env:
        path.write_text(json.dumps(game | {"pddl_problem": game["pddl_problem"][:-9]}))
        with pytest.raises(InputError, match="is corrupt: the official engine failed"):
            env.reset(options={"game": path})
        path.write_text(json.dumps(game | {"grammar": game["grammar"].replace("You arrive at", "You reach")}))
        env.reset(options={"game": path})
        text, *_, info = env.step("go to fridge 1")
    assert (text, info["state"]) == ("You reach fridge 1. The fridge 1 is closed.", "fridge 1")


def test_missing_extra_raises(tiny_games, monkeypatch):
    monkeypatch.setitem(sys.modules, "fast_downward", None)
    with pytest.raises(MissingExtraError, match=r"\[alfworld\]"):
        make_alfworld(tiny_games, engine="textworld")


@official
def test_both_engines_agree_on_rare_facts(tiny_games):
    path = get_game_path(tiny_games, SIMPLE)
    game = json.loads(path.read_text())
    declared = "Shelf_bar_nowhere - receptacle Key_bar_a - object Key_bar_b - object"
    facts = (
        "(opened Fridge_bar_a) (receptacleType Shelf_bar_nowhere ShelfType) (inReceptacleObject Key_bar_a Bowl_bar_a) "
        "(inReceptacleObject Key_bar_b Bowl_bar_a) (isHot Apple_bar_a) (isCool Apple_bar_a) (toggleable Egg_bar_a)"
    )
    problem = game["pddl_problem"].replace("(:objects", f"(:objects {declared}").replace("(:init", f"(:init {facts}")
    path.write_text(json.dumps(game | {"pddl_problem": problem}))
    script = ["go to fridge 1", "go to shelf 3", "go to countertop 1"]
    for item in ("bowl 1", "apple 2", "egg 1"):
        examine = f"examine {item}"
        script += [f"take {item} from countertop 1", examine, "use egg 1", examine, f"move {item} to countertop 1"]
    actual, expected = ([env.reset(options={"game": path}), *map(env.step, script)] for env in make_pair(tiny_games))
    assert actual == expected
    assert "This is a normal bowl 1. In it, you see a key 2, and a key 1." in [step[0] for step in actual]
