"""Logs through the runner: comparisons, and the model-traces study."""

import json
import shutil
from pathlib import Path
from unittest.mock import create_autospec

import gymnasium as gym
import pytest

from ctwm_gym.envs.logs import LogsEnv, needed_recall
from ctwm_gym.errors import CTWMError
from ctwm_gym.experiments import Execution, Spec, compare, load_run, replay, run_experiment
from ctwm_gym.experiments.studies import Ruling, Settings, run_study
from ctwm_gym.wrappers import CTWMMemory, FullHistoryMemory
from tests.envs.alfworld.games import TASKS, get_game_path, start_game, tiny_games  # noqa: F401
from tests.envs.logs.helpers import make_calls, make_reply, make_result, make_user, write_log
from tests.model_server import ModelServer

IN_PROCESS = Execution(workers=1)


def test_a_comparison_pools_steps_and_never_calls_the_model(tmp_path):
    with ModelServer() as server:
        spec = Spec(envs="logs", memories="ctwm", budget=128, model="m", base_url=server.base_url)
        run = run_experiment(spec, tmp_path, IN_PROCESS)
    assert not server.requests
    recall = compare(run).blocks[0].rows[0].metrics["needed_recall"].mean
    assert recall == pytest.approx(needed_recall(CTWMMemory(gym.make("CTWM-Logs-v0"), budget=128)))


def test_the_logged_action_reaches_the_memory():
    env = FullHistoryMemory(gym.make("CTWM-Logs-v0"))
    env.reset(seed=0)
    context = env.step("ignored")[4]["memory_context"]
    assert "What is your account id?" in context
    assert "ignored" not in context


@pytest.fixture
def pacing_log(tiny_games, monkeypatch):  # noqa: F811
    """In each game, an agent that alternates between two receptacles, after one visit to each of the others."""
    monkeypatch.setenv("ALFWORLD_DATA", str(tiny_games))
    episodes = []
    for task_type in TASKS:
        env = start_game(tiny_games, task_type)
        observation, info = env.reset(options={"game": get_game_path(tiny_games, task_type)})
        walks = [action for action in info["admissible_actions"] if action.startswith("go to")]
        messages = [make_user(observation)]
        for action in walks + walks[:2] * 12:
            messages += [make_reply(action), make_user(env.step(action)[0])]
        episodes.append({"game": get_game_path("", task_type).as_posix(), "messages": messages})
    return episodes


def test_the_study_finds_a_pacing_path_more_concentrated_than_its_random_control(pacing_log, tmp_path):
    findings = run_study("model-traces", Settings(data=write_log(tmp_path, pacing_log)), execution=IN_PROCESS)
    gini = {(row[0], row[1]): row[2].mean for row in findings.tables[0].rows}
    assert gini["reservoir", "logged path"] > gini["reservoir", "random path"] > 0
    assert findings.claims[0].verdict is Ruling.HELD


def test_the_study_rejects_a_log_that_does_not_replay(pacing_log, tmp_path):
    pacing_log[0]["messages"][2] = make_user("A dragon appears.")
    with pytest.raises(CTWMError, match="does not replay"):
        run_study("model-traces", Settings(data=write_log(tmp_path, pacing_log[:1])), execution=IN_PROCESS)


def test_the_study_counts_the_steps_that_needed_each_span_and_observation(tmp_path):
    messages = [make_user("Orders A1001 and B2002."), make_reply("Which one?"), make_user("Both.")]
    for order_ids in (["A1001", "B2002"], ["A1001"], ["A1001"]):
        messages += [make_calls({"ids": order_ids}), make_result("Pending.", "c0")]
    log = write_log(tmp_path, [{"messages": messages}])
    findings = run_study("model-traces", Settings(data=log), execution=IN_PROCESS)
    assert [[*row[:3], row[5]] for row in findings.tables[1].rows] == [
        ["spans", 2, 4, 3],
        ["source observations", 1, 3, 3],
    ]
    assert findings.claims[-1].verdict is Ruling.TOO_LITTLE_DATA


def test_the_study_claims_nothing_of_the_scripted_sample():
    findings = run_study("model-traces", Settings(quick=True), execution=IN_PROCESS)
    assert {claim.verdict for claim in findings.claims} == {Ruling.NEEDS_A_MODEL}
    assert [row[1] for row in findings.tables[0].rows] == ["logged path"] * 2


@pytest.mark.parametrize("settings", [Settings(seeds=2), Settings(model="m")])
def test_the_study_rejects_seeds_and_a_model(settings):
    with pytest.raises(CTWMError, match="The model-traces study"):
        run_study("model-traces", settings, execution=IN_PROCESS)


def test_a_version_1_run_is_marked_and_never_mixed_with_version_2(tmp_path):
    directory = shutil.copytree(Path(__file__).parents[2] / "experiments" / "format_2" / "logs", tmp_path / "run")
    manifest = directory / "run.json"
    manifest.write_text(manifest.read_text().replace("/data/sample.jsonl", LogsEnv().log.path.as_posix()))
    run = load_run(directory)
    assert [metric.header for metric in compare(run).blocks[0].scores] == ["needed recall (version 1)"]

    replayed = replay(run, baseline="sliding-window", execution=IN_PROCESS)
    assert compare(replayed.run).blocks[0].scores[0].version == 2
    assert not replayed.gaps

    with pytest.raises(CTWMError, match="version"):
        run_experiment(Spec(envs="logs", memories="ctwm,sliding-window", budget=64, episodes=3), directory, IN_PROCESS)


def test_a_journal_stores_each_source_text_once_for_all_its_excerpts(tmp_path):
    rows = "\n".join(f"order W{number}471 shipped from depot {number}" for number in range(60))
    calls = [message for number in range(20) for message in (make_calls({"id": f"W{number}471"}), make_result("Ok"))]
    path = write_log(tmp_path, [make_user("Go."), make_calls({}), make_result(rows), *calls])
    spec = Spec(envs="logs", data=path, memories="ctwm", budget=128)
    run = run_experiment(spec, tmp_path / "run", IN_PROCESS)
    env = CTWMMemory(LogsEnv(path), budget=128)
    expected = [env.reset(seed=0)[1]["memory_shown"], *(env.step("")[4]["memory_shown"] for _ in range(21))]
    assert [step.shown for step in run.steps(run.episodes[0])] == expected
    assert len({record.excerpt for shown in expected for record in shown if "depot" in (record.excerpt or "")}) > 2
    # The observation, its percept and the record that was written.
    assert (tmp_path / "run" / "steps" / "000000.jsonl").read_text().count(json.dumps(rows)) == 3


def test_a_run_lists_a_directory_independently_of_its_episode_count(tmp_path, monkeypatch):
    rglob = create_autospec(Path.rglob, side_effect=Path.rglob)
    monkeypatch.setattr(Path, "rglob", rglob)
    directory, call_counts = tmp_path / "log", []
    directory.mkdir()
    for episode_count in (2, 6):
        for index in range(episode_count):
            messages = [make_user(f"Order W{index}471."), make_reply("Ok."), make_calls({"id": f"W{index}471"})]
            (directory / f"{index}.json").write_text(json.dumps(messages))
        run = run_experiment(
            Spec(envs="logs", data=directory, memories="none"), tmp_path / str(episode_count), IN_PROCESS
        )
        assert [episode.finished for episode in run.episodes] == [True] * episode_count
        call_counts.append(rglob.call_count)
        rglob.reset_mock()
    assert call_counts[0] == call_counts[1]
