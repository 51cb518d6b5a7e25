"""The contents of a run directory, and resuming from it."""

import csv
import json
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path
from statistics import fmean

import gymnasium as gym
import pytest

import ctwm_gym
from ctwm_gym.agents import RandomAgent, ReActPrompt, iter_steps
from ctwm_gym.errors import CTWMError, InputError
from ctwm_gym.experiments import load_run
from ctwm_gym.experiments.storage import RunDirectory
from ctwm_gym.spaces import AnyText
from ctwm_gym.wrappers import MemoryWrapper, TailErrorMonitor, VisitCountMonitor
from tests.envs.longmemeval.sample import write_questions
from tests.experiments.helpers import make_small_spec, run_grid
from tests.model_server import ModelServer

GRAPH_WORLD, UNIQUE_TEXT_ENV = "CTWM-GraphWorld-v0", "benchmarks.growth:Diary-v0"
UNUSUAL_TEXT = '=cmd|"calc" \ud800 \u2028 [red]é'


class UnusualTextEnv(gym.Env):
    observation_space = action_space = AnyText()

    def reset(self, *, seed=None, options=None):
        return UNUSUAL_TEXT, {"admissible_actions": ("-go",)}

    def step(self, action):
        return UNUSUAL_TEXT, 0.0, False, False, {"admissible_actions": ("-go",)}


gym.register("OddText-v0", UnusualTextEnv)


def measure_size(directory):
    return sum(file.stat().st_size for file in directory.rglob("*.json*"))


@pytest.mark.parametrize("memory", ["ctwm", "full-history", "sliding-window"])
@pytest.mark.parametrize("env", ["graph-world,task=goal", "longmemeval"])
def test_stored_steps_equal_those_of_a_manual_loop(tmp_path, env, memory):
    data = {"data": write_questions(tmp_path), "episodes": 1} if env == "longmemeval" else {}
    run_grid(make_small_spec(envs=env, memories=memory, agents="random", seeds=[3], steps=80, **data), tmp_path / "run")
    saved = load_run(tmp_path / "run")
    (episode,), (job,) = saved.episodes, saved.jobs
    errors = TailErrorMonitor(MemoryWrapper(gym.make(job.cell.env.name, **job.cell.env.options), memory))
    visits = VisitCountMonitor(errors)
    live = list(iter_steps(visits, RandomAgent(), seed=job.case.reset_seed, options=episode.options))

    *steps, last = saved.steps(episode)
    assert [
        (step.observation + step.memory, step.percept, step.shown, step.written, step.decision, step.reward)
        for step in steps
    ] == [
        (
            step.observation,
            step.info["percept"],
            step.info["memory_shown"],
            step.info["memory_written"],
            step.decision,
            step.reward,
        )
        for step in live
    ]
    assert (last.decision, last.memory) == (None, live[-1].next_info["memory_context"])
    assert episode.final_action == live[-1].decision.action
    assert episode.metrics.get("tail_error") == errors.tail_error
    prompts = filter(None, (ReActPrompt(visits).count_tokens(step.observation, step.info) for step in live))
    assert episode.metrics["prompt_tokens_estimated"] == pytest.approx(fmean(prompts), abs=1)
    assert "prompt_tokens_api" not in episode.metrics
    for unit in ("states", "transitions", "reads", "writes"):
        assert Counter(saved.trace(episode, unit)) == visits.counts(unit)
        assert episode.counts[unit] == sorted(visits.counts(unit).values(), reverse=True)


def test_full_history_prompts_are_complete_and_take_linear_space(tmp_path):
    with ModelServer() as server:
        for steps in (40, 160):
            server.requests.clear()
            spec = make_small_spec(envs="graph-world,task=goal", memories="full-history", seeds=1, steps=steps)
            saved = run_grid(
                make_small_spec(**vars(spec) | {"model": "m", "base_url": server.base_url}),
                tmp_path / str(steps),
                cache=False,
            )
    calls = [call for step in saved.steps(saved.episodes[0]) if step.decision for call in step.decision.calls]
    assert [list(call.messages) for call in calls] == [request["messages"] for request in server.requests]
    assert measure_size(tmp_path / "160") < 4.1 * measure_size(tmp_path / "40")


def test_sessions_stay_in_the_data_file(tmp_path):
    data = write_questions(tmp_path)
    saved = run_grid(
        make_small_spec(envs="longmemeval", memories="none", data=data, seeds=1, episodes=1), tmp_path / "run"
    )
    turn = next(saved.steps(saved.episodes[0])).percept.facts[0].text
    assert turn not in saved.get_journal_path(saved.episodes[0]).read_text()
    data.write_text(data.read_text() + " ")
    saved = load_run(tmp_path / "run")
    assert len(saved.to_pandas("steps")) == saved.episodes[0].metrics["steps"]
    with pytest.raises(InputError, match="missing or has changed"):
        list(saved.steps(saved.episodes[0]))
    with pytest.raises(InputError, match=r"json has changed"):
        run_grid(make_small_spec(envs="longmemeval", memories="none", data=data, seeds=1, episodes=1), tmp_path / "run")


def test_unusual_text_round_trips(tmp_path):
    saved = run_grid(make_small_spec(envs="OddText-v0", memories="ctwm", seeds=1, steps=2), tmp_path / "run")
    assert next(saved.steps(saved.episodes[0])).observation == UNUSUAL_TEXT
    assert saved.to_pandas("observations").observation[0] == UNUSUAL_TEXT.replace("\ud800", "\\ud800")
    for table, column, start in [("observations", "observation", "'=cmd"), ("steps", "action", "'-go")]:
        saved.to_csv(tmp_path / "out.csv", table)
        with (tmp_path / "out.csv").open(encoding="utf-8-sig", newline="") as file:
            assert next(csv.DictReader(file))[column].startswith(start)


def test_tables_agree(tmp_path):
    saved = run_grid(make_small_spec(), tmp_path)
    episodes, steps = saved.to_pandas(), saved.to_pandas("steps")
    assert list(episodes.budget) == [32, 64, 32, 64]
    by_episode = steps.groupby("episode")
    assert list(by_episode.reward.sum()) == list(episodes.reward)
    assert list(by_episode.memory_tokens.mean()) == pytest.approx(list(episodes.memory_tokens))
    assert list(steps.next_state[:29]) == list(steps.state[1:30])


def test_a_run_with_no_journal_has_the_same_results(tmp_path):
    lightweight = run_grid(make_small_spec(journal=False), tmp_path)
    assert load_run(tmp_path).episodes == lightweight.episodes == run_grid(make_small_spec()).episodes
    with pytest.raises(InputError, match="has no journal"):
        lightweight.to_pandas("steps")


@pytest.mark.parametrize(
    ("changes", "expected_message"),
    [
        ({"budget": 20}, "budget of ctwm on .* was not set, and is now 20"),
        ({"seeds": [0, 2]}, "seeds"),
        ({"steps": 31}, "31"),
        ({"memories": "ctwm"}, "graph on .*, which is now omitted"),
    ],
)
def test_a_changed_spec_is_rejected(tmp_path, changes, expected_message):
    before = run_grid(make_small_spec(), tmp_path).episodes
    with pytest.raises(InputError, match=expected_message):
        run_grid(make_small_spec(**changes), tmp_path)
    assert load_run(tmp_path).episodes == before


def test_finished_directory_accepts_more_seeds_and_memories_and_runs_only_those(tmp_path):
    run_grid(make_small_spec(), tmp_path)
    before = {file: file.stat().st_mtime_ns for file in tmp_path.glob("*s/0*")}
    for spec in (make_small_spec(seeds=3), make_small_spec(seeds=3, memories="flat,ctwm,graph")):
        extended = run_grid(spec, tmp_path)
        assert extended.episodes == load_run(tmp_path).episodes == run_grid(spec).episodes
    assert {file: file.stat().st_mtime_ns for file in before} == before
    assert list(extended.to_pandas("steps").groupby("episode").reward.sum()) == list(extended.to_pandas().reward)


@pytest.mark.parametrize(
    ("name", "encoding"), [(GRAPH_WORLD, "compact"), (GRAPH_WORLD, "plain"), (UNIQUE_TEXT_ENV, "compact")]
)
def test_sliding_memory_is_stored_as_deltas(tmp_path, name, encoding):
    memory = f"full-history,encoding={encoding}"
    for directory, budget in {"whole": None, "cut": 1000}.items():
        saved = run_grid(
            make_small_spec(envs=name, memories=memory, seeds=1, steps=600, budget=budget), tmp_path / directory
        )
    assert measure_size(tmp_path / "cut") < 1.5 * measure_size(tmp_path / "whole")
    env = MemoryWrapper(gym.make(name), "full-history", encoding=encoding, budget=1000)
    for step, live in zip(saved.steps(saved.episodes[0]), iter_steps(env, RandomAgent(), seed=0), strict=False):
        assert (step.memory, step.shown) == (live.info["memory_context"], live.info["memory_shown"])


def test_directory_without_progress_accepts_a_corrected_spec(tmp_path):
    with pytest.raises(InputError, match="searcher plays only"):
        run_grid(make_small_spec(agents="searcher"), tmp_path)
    assert run_grid(make_small_spec(), tmp_path).episodes == run_grid(make_small_spec()).episodes


@pytest.mark.parametrize(
    ("name", "content", "expected_message"),
    [("notes.txt", {}, "is not empty"), ("run.json", {"format": 99}, "Upgrade"), ("run.json", {}, "corrupt")],
)
def test_a_directory_of_another_program_is_unchanged(tmp_path, name, content, expected_message):
    (tmp_path / name).write_text(json.dumps(content))
    with pytest.raises(InputError, match=expected_message):
        run_grid(make_small_spec(), tmp_path)
    assert json.loads((tmp_path / name).read_text()) == content


def test_two_commands_do_not_share_a_directory(tmp_path):
    with (
        RunDirectory(tmp_path).lock_run(run_grid(make_small_spec(), tmp_path).manifest),
        pytest.raises(InputError, match="Another command"),
    ):
        run_grid(make_small_spec(), tmp_path)


@pytest.mark.parametrize("env", ["graph-world", "Pendulum-v1", "Blackjack-v1"])
def test_a_journal_truncated_anywhere_is_completed(tmp_path, env):
    spec = make_small_spec(envs=env, memories="full-history", seeds=1, steps=8)
    uninterrupted = run_grid(spec, tmp_path)
    journal = uninterrupted.get_journal_path(uninterrupted.episodes[0])
    complete = journal.read_bytes()
    for end in (0, 1, len(complete) // 2, complete.index(b"\n") + 1, len(complete) - 1, len(complete)):
        journal.write_bytes(complete[:end])
        next(tmp_path.glob("episodes/*.json")).unlink()
        assert run_grid(spec, tmp_path).episodes == uninterrupted.episodes
        assert journal.read_bytes() == complete


def test_steps_that_are_not_reproduced_are_rejected(tmp_path):
    saved = run_grid(make_small_spec(), tmp_path)
    journal = saved.get_journal_path(saved.episodes[0])
    journal.write_bytes(journal.read_bytes().replace(b"State:", b"Place:"))
    min(tmp_path.glob("episodes/*.json")).unlink()
    with pytest.raises(CTWMError, match="were not reproduced"):
        run_grid(make_small_spec(), tmp_path)


def test_world_scope_is_rejected_in_a_grid():
    with pytest.raises(InputError, match="scope must be 'episode'"):
        run_grid(make_small_spec(memories="ctwm,scope=world"))


def test_a_journal_writes_each_observation_and_record_once(tmp_path):
    saved = run_grid(make_small_spec(memories="graph", seeds=1, steps=600), tmp_path)
    (episode,) = saved.episodes
    text = saved.get_journal_path(episode).read_text()
    assert text.count('"observation"') == len(episode.counts["states"])
    assert text.count('"next_state"') == len(episode.counts["transitions"])


@pytest.mark.parametrize("fraction", [0, 0.5])
def test_a_finished_episode_whose_journal_is_truncated_is_rejected_by_name(tmp_path, fraction):
    run = run_grid(make_small_spec(), tmp_path)
    journal = run.get_journal_path(run.episodes[0])
    journal.write_bytes(journal.read_bytes()[: int(fraction * journal.stat().st_size)])
    with pytest.raises(InputError, match=f"{journal.name} is corrupt"):
        run.trace(run.episodes[0], "reads")


@pytest.mark.parametrize("option", ["checkpoint", "checkpoint/weights.json"])
def test_a_changed_file_that_an_option_names_is_rejected(tmp_path, option):
    weights = tmp_path / "checkpoint" / "weights.json"
    weights.parent.mkdir()
    weights.write_text("1")
    memory = {
        "name": "tests.experiments.custom_components:CheckpointMemory",
        "weights": tmp_path / option,
        "log": tmp_path / "log",
    }
    for seed_count in (1, 2, 3):  # The policy's own log changes with each run.
        run_grid(make_small_spec(memories=memory, seeds=seed_count), tmp_path / "run")
    weights.write_text("2")
    with pytest.raises(InputError, match=f"{option} has changed"):
        run_grid(make_small_spec(memories=memory, seeds=3), tmp_path / "run")


@pytest.mark.parametrize("budget", [None, 32])
def test_run_at_one_budget_extends_to_a_sweep(tmp_path, budget):
    run_grid(make_small_spec(memories="ctwm", budget=budget), tmp_path)
    modified = {file: file.stat().st_mtime_ns for file in tmp_path.glob("episodes/*")}
    sweep = make_small_spec(memories="ctwm", budget=[16, 32])
    assert run_grid(sweep, tmp_path).episodes == load_run(tmp_path).episodes == run_grid(sweep).episodes
    assert {file: file.stat().st_mtime_ns for file in modified} == modified


def test_source_hash_covers_weights_and_code_but_no_comment_or_docstring(tmp_path):
    package = shutil.copytree(Path(ctwm_gym.__file__).parent, tmp_path / "ctwm_gym", ignore=lambda *_: ["__pycache__"])
    code = "from ctwm_gym.experiments import *; print(run_experiment(Spec(memories='none', seeds=1, steps=1))"
    code += ".manifest.versions)"

    def get_versions_after(path, text):
        with path.open("a") as file:
            file.write(text)
        return subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True).strip()

    original = str(run_grid(make_small_spec()).manifest.versions)
    assert get_versions_after(package / "agents/judge.py", '# A comment.\n"""Text."""\n') == original
    after_weights = get_versions_after(next(package.rglob("weights.json")), " ")
    after_retriever = get_versions_after(package / "experiments/studies/_rungs.py", "x = 1\n")
    assert original != after_weights != after_retriever
