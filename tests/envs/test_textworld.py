"""The TextWorld adapter, on a two-room game that the test compiles."""

import shutil

import pytest
from gymnasium.utils.env_checker import check_env
from gymnasium.wrappers import TimeLimit

from ctwm_gym.agents import RandomAgent, run_episode
from ctwm_gym.envs.textworld import TextWorldEnv
from ctwm_gym.errors import InputError
from ctwm_gym.wrappers import CTWMMemory

textworld = pytest.importorskip("textworld")
pytestmark = pytest.mark.filterwarnings("ignore:Game .* is not fully supported")  # TextWorld itself hides it.
WALKTHROUGH = ["go east", "take coin"]


@pytest.fixture(scope="module")
def game(tmp_path_factory):
    maker = textworld.GameMaker()
    hall, pantry = maker.new_room("Great Hall"), maker.new_room("Back Room")
    maker.connect(hall.east, pantry.west)
    maker.set_player(hall)
    pantry.add(maker.new(type="o", name="coin"))
    maker.set_quest_from_commands(WALKTHROUGH)
    path = tmp_path_factory.mktemp("games") / "coin.z8"
    maker.compile(str(path))
    return path


@pytest.fixture
def env(game):
    with TextWorldEnv(game) as env:
        yield env


def test_check_env(env):
    check_env(env, skip_render_check=True)


def test_walkthrough_wins_and_the_score_is_the_reward(env):
    observation, info = env.reset(seed=0)
    assert "$$" not in observation
    assert "coin" in observation
    assert (info["state"], info["won"]) == ("Great-Hall", False)
    assert "go east" in info["admissible_actions"]
    steps = [env.step(command) for command in WALKTHROUGH]
    assert [step[1:4] for step in steps] == [(0.0, False, False), (1.0, True, False)]
    assert (steps[-1][4]["state"], steps[-1][4]["won"]) == ("Back-Room", True)


def test_move_count_is_stripped_from_observations(env):
    env.reset(seed=0)
    first, _, again = (env.step(command) for command in ("go east", "go west", "go east"))
    assert first == again


@pytest.mark.parametrize("command", ["look\ngo east", "\\help", "", "é" * 300, "quit", "look. Save", "restart", "\0"])
def test_unusual_command_has_no_side_effects(env, command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    env.reset(seed=0)
    assert env.step(command)[4]["state"] == "Great-Hall"
    assert [env.step(command)[2] for command in WALKTHROUGH] == [False, True]
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "verb", ["transcripts", "Transcrip", "script on", "save", "restore", "recording", "replay", "verify", "q", "oops"]
)
def test_meta_command_is_rejected(env, verb, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    env.reset(seed=0)
    for prefix in ("", " ", "look. ", "me,", "look THEN "):
        assert env.step(prefix + verb)[0] == "That command is not part of the game."
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("verb", ["oops", "o"])
def test_editing_the_previous_command_writes_no_file(env, verb, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    env.reset(seed=0)
    env.step("look xyzzy save")
    env.step(f"{verb} then")
    assert not list(tmp_path.iterdir())


def test_no_dictionary_word_writes_a_file(env, game, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    words = [entry.word for entry in pytest.importorskip("jericho").FrotzEnv(str(game)).get_dictionary()]
    assert "transcrip" in words
    for word in words:
        env.reset(seed=0)
        env.step(word)
    assert not list(tmp_path.iterdir())


def test_runs_with_a_memory_wrapper(env):
    result = run_episode(CTWMMemory(TimeLimit(env, 200)), RandomAgent(), seed=0)
    assert result.info["won"]
    assert "coin" in result.info["memory_context"]


def test_directory_gives_one_episode_per_game(game, tmp_path):
    for name in ("a", "b"):
        for suffix in (".z8", ".json"):
            shutil.copy(game.with_suffix(suffix), tmp_path / f"{name}{suffix}")
    with TextWorldEnv(tmp_path) as env:
        episodes = env.suite.episodes(env)
        assert episodes == [{"game": "a.z8"}, {"game": "b.z8"}]
        assert [file.name for file in env.suite.data_files(env)] == ["a.z8", "a.json", "b.z8", "b.json"]
        assert [env.reset(options=options)[1]["state"] for options in episodes] == ["Great-Hall"] * 2


def test_missing_file_raises(game, tmp_path):
    with pytest.raises(InputError, match="no TextWorld game"):
        TextWorldEnv(tmp_path)
    with pytest.raises(InputError, match=r"requires coin\.json"):
        TextWorldEnv(shutil.copy(game, tmp_path))
