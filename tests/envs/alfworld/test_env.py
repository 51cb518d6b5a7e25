import copy
import json
import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor

import gymnasium as gym
import pytest
from gymnasium.envs.registration import EnvSpec
from gymnasium.utils.env_checker import check_env

from ctwm_gym.envs.alfworld import TASK_TYPES
from ctwm_gym.errors import InputError
from tests.envs.alfworld.games import get_game_path, make_alfworld, make_vector_env, start_game

SIMPLE, LIGHT, CLEAN, HEAT, COOL, TWO = TASK_TYPES


def list_played_games(env, resets, seed=None):
    groups = []
    for index in range(resets):
        env.reset(seed=None if index else seed)
        groups.append(env.unwrapped.episode_group())
    return groups


def test_check_env(tiny_games):
    check_env(make_alfworld(tiny_games, render_mode="ansi").unwrapped)


@pytest.mark.parametrize("mode", ["sync", "async"])
def test_vector_env_preserves_text(tiny_games, mode):
    singles = [make_alfworld(tiny_games) for _ in range(2)]
    envs = make_vector_env("CTWM-ALFWorld-v0", mode, data_dir=tiny_games)
    try:
        assert envs.reset(seed=3)[0] == tuple(env.reset(seed=3 + i)[0] for i, env in enumerate(singles))
        texts, _, _, _, info = envs.step(("go to fridge 1", "fly"))
    finally:
        envs.close()
    assert texts == ("You arrive at fridge 1. The fridge 1 is closed.", "Nothing happens.")
    assert list(info["state"]) == ["fridge 1", "start"]


def test_spec_round_trip_and_render(tiny_games):
    spec = make_alfworld(str(tiny_games), task_types=[HEAT], render_mode="ansi").spec
    env = gym.make(EnvSpec.from_json(spec.to_json()))
    assert env.reset()[0].endswith("heat some egg and put it in cabinet.")
    assert env.step("inventory")[0] == env.render() == "You are not carrying anything."


def test_win_terminates_and_step_limit_truncates(tiny_games):
    env = start_game(tiny_games, SIMPLE)
    steps = [env.step(command) for command in env.unwrapped.plan()]
    assert [(r, done, info["won"]) for _, r, done, _, info in steps] == [(0, False, False)] * 4 + [(1, True, True)]
    env.reset()
    assert [env.step("look")[3] for _ in range(50)] == [False] * 49 + [True]


def test_unseeded_order_is_sorted(tiny_games):
    assert list_played_games(make_alfworld(tiny_games), 12) == sorted(TASK_TYPES) * 2


def test_seeded_order_has_no_repeats(tiny_games):
    env = make_alfworld(tiny_games)
    groups = list_played_games(env, 12, seed=1)
    assert sorted(groups[:6]) == sorted(groups[6:]) == sorted(TASK_TYPES)
    assert groups == list_played_games(env, 12, seed=1) != list_played_games(env, 12, seed=7)


def test_consecutive_seeds_select_consecutive_episodes(tiny_games):
    env = make_alfworld(tiny_games)
    by_options = [env.reset(options=options)[0] for options in env.unwrapped.episodes()]
    assert by_options == [env.reset(seed=seed)[0] for seed in range(6)]
    assert len(set(by_options)) == 6


def test_episodes_are_independent_of_data_dir(tiny_games, tmp_path):
    moved = shutil.copytree(tiny_games, tmp_path / "removable")
    assert make_alfworld(moved).unwrapped.episodes() == make_alfworld(tiny_games).unwrapped.episodes()


def test_task_types_and_games_options(tiny_games):
    assert list_played_games(make_alfworld(tiny_games, task_types=TWO), 2) == [TWO, TWO]
    heat, cool = get_game_path(tiny_games, HEAT, "valid_seen"), get_game_path(tiny_games, COOL)
    games = [heat.parent, cool.relative_to(tiny_games)]
    assert make_alfworld(tiny_games, games=games).unwrapped.data_files() == (heat, cool)
    assert make_alfworld(tiny_games, games=games, task_types=[COOL]).unwrapped.data_files() == (cool,)


def test_data_dir_from_environment_variable(tiny_games, monkeypatch):
    monkeypatch.setenv("ALFWORLD_DATA", str(tiny_games))
    assert len(make_alfworld(None).unwrapped.episodes()) == 6


def test_skipped_directories_are_reported(tiny_games):
    unsolvable = get_game_path(tiny_games, HEAT)
    unsolvable.write_text(json.dumps(json.loads(unsolvable.read_text()) | {"solvable": False}))
    get_game_path(tiny_games, COOL).unlink()
    get_game_path(tiny_games, TWO).with_name("traj_data.json").unlink()
    sliced = get_game_path(tiny_games, "AppleSliced").parent
    shutil.copytree(get_game_path(tiny_games, SIMPLE).parent, sliced)
    env = make_alfworld(tiny_games).unwrapped
    with pytest.warns(UserWarning, match="has 3 games.*1 not marked solvable"):
        assert list_played_games(env, 3) == [LIGHT, SIMPLE, CLEAN]
    assert env.skipped() == {
        unsolvable.parent: "not marked solvable",
        get_game_path(tiny_games, COOL).parent: "without game.tw-pddl",
        get_game_path(tiny_games, TWO).parent: "without traj_data.json",
        sliced: "of a task that ALFWorld does not support",
    }
    with pytest.raises(InputError, match="unsolvable"):
        env.reset(options={"game": unsolvable})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"split": "train"}, "Unknown split 'train' in .*json_2.1.1. Choose from valid_seen, valid_unseen"),
        ({"engine": "fast"}, "Unknown engine 'fast'.*textworld"),
        ({"task_types": ["heat"]}, "Unknown task type 'heat'.*pick_heat"),
        ({"task_types": []}, "No game in .* matches task_types"),
        ({"games": ["nowhere"]}, "Game nowhere not found"),
    ],
)
def test_invalid_options(tiny_games, options, message):
    with pytest.raises(InputError, match=message):
        make_alfworld(tiny_games, **options).reset()


def test_invalid_calls(tiny_games, tmp_path):
    with pytest.raises(InputError, match=r"absent.*ctwm-gym data alfworld"):
        make_alfworld(tmp_path / "absent")
    env = start_game(tiny_games, SIMPLE)
    with pytest.raises(InputError, match="Unknown reset option 'games'"):
        env.reset(options={"games": "x"})
    with pytest.raises(InputError, match="action must be a str"):
        env.step(3)


@pytest.mark.parametrize(
    "content",
    [b"", b'{"grammar": "', b"[]", b'{"grammar": ""}', b"\xff\xfe", b'{"a":' + b"[" * 10**5],
    ids=len,
)
def test_corrupt_game_raises_with_its_path(tiny_games, content):
    path = get_game_path(tiny_games, TWO)
    path.write_bytes(content)
    for options in (None, {"game": path}):
        with pytest.raises(InputError, match=r"is corrupt.*ctwm-gym data alfworld") as error:
            make_alfworld(tiny_games).reset(options=options)
        assert str(path) in str(error.value)


def test_game_file_encoding_does_not_matter(tiny_games):
    path = get_game_path(tiny_games, TWO)
    before = make_alfworld(tiny_games).reset(options={"game": path})
    path.write_text(json.dumps(json.loads(path.read_text()), indent=2), encoding="utf-8-sig", newline="\r\n")
    assert make_alfworld(tiny_games).reset(options={"game": path}) == before


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda env: pickle.loads(pickle.dumps(env))])
def test_mid_episode_copy_is_independent(tiny_games, clone):
    env = start_game(tiny_games, HEAT)
    commands = env.unwrapped.plan()
    for command in commands[:2]:
        env.step(command)
    duplicate = clone(env)
    ahead = [duplicate.step(command) for command in commands[2:]]
    assert ahead == [env.step(command) for command in commands[2:]]
    assert ahead[-1][2]


def test_threads_match_serial_execution(tiny_games):
    def run_commands(seed):
        env = make_alfworld(tiny_games)
        return [env.reset(seed=seed), *map(env.step, env.unwrapped.plan())]

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(run_commands, range(24))) == list(map(run_commands, range(24)))


def test_examples_use_the_game_grammar(real_games):
    for grammar, command in (("put", "put ladle 1 in/on shelf 3"), ("move", "move ladle 1 to shelf 3")):
        env = make_alfworld(real_games / grammar)
        env.reset()
        assert command in [action for _, _, action in env.unwrapped.examples()]
