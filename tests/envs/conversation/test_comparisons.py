import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

from ctwm_gym.agents import Judge, ModelClient, SpendingCapError
from ctwm_gym.cli import app
from ctwm_gym.errors import InputError
from ctwm_gym.experiments import Execution, Spec, by_unit, load_run, run_experiment
from ctwm_gym.experiments.judging import judge_run
from tests.envs.conversation.samples import write_beam, write_locomo
from tests.model_server import OVERFLOW, ModelServer, get_prompt

ROOT = Path(__file__).parents[3]
HERE = Execution(workers=1)


def make_reply(request):
    """An agent that knows only about the canoe and overflows on the first question, and an exact judge."""
    if request["model"] == "judge":
        case = json.loads(request["messages"][1]["content"])
        return "yes" if case["attempt"][:13] == case["reference"][:13] else "no"
    question = get_prompt(request).partition("Question: ")[2].partition("\n")[0]
    if "banjo" in question:
        return OVERFLOW
    return "Answer: 2022" if question == "When did Ines sell her canoe?" else "Answer: Not mentioned"


@pytest.fixture
def server():
    with ModelServer(make_reply) as server:
        yield server


@pytest.fixture
def run_directory(server, tmp_path):
    spec = Spec(envs="locomo", data=write_locomo(tmp_path), memories="topk,none", model="m", base_url=server.base_url)
    return run_experiment(spec, tmp_path / "run", HERE)


def run_judge_command(server, run, *words):
    words = ["judge", run.path, "--model", "judge", "--base-url", server.base_url, *words]
    return CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False).stdout


def count_judge_requests(server):
    return sum(request["model"] == "judge" for request in server.requests)


def test_context_overflow_fails_only_one_question(run_directory):
    episode = run_directory.select(memory="topk")[0]
    assert episode.metrics["f1"] == pytest.approx(2 / 5)
    assert episode.metrics["f1_answerable"] == pytest.approx(1 / 4)
    assert episode.metrics["evidence_recall"] == pytest.approx(2 / 3)
    assert episode.in_group("temporal").metrics["f1"] == 1


def test_the_judge_grades_every_question_by_category(server, run_directory):
    judged = judge_run(run_directory, Judge(ModelClient("judge", base_url=server.base_url)))
    episodes = judged.select(memory="topk")
    assert by_unit(episodes, "judged_accuracy") == {"conv-1": 2 / 5, "conv-2": 2 / 5}
    by_category = {kind: episodes[0].in_group(kind).metrics["judged_accuracy"] for kind in episodes[0].step_groups}
    assert by_category == {"multi-hop": 0, "temporal": 1, "open-domain": 0, "single-hop": 0, "adversarial": 1}
    assert count_judge_requests(server) == 4  # Equal answers share a verdict, and an overflow needs none.


def test_judge_command_is_capped_and_cached(server, run_directory):
    with pytest.raises(SpendingCapError):
        run_judge_command(server, run_directory, "--cap-tokens", 10)
    assert count_judge_requests(server) == 0
    table = run_judge_command(server, run_directory)
    assert "model-labelled, by judge" in " ".join(table.split())
    assert "judged_accuracy" in run_judge_command(server, run_directory, "--json")
    assert count_judge_requests(server) == 4


def test_a_run_with_no_answers_is_not_judged(server, tmp_path):
    run = run_experiment(Spec(envs="locomo", data=write_locomo(tmp_path), memories="topk"), tmp_path / "run", HERE)
    assert "f1" not in run.episodes[0].metrics
    with pytest.raises(InputError, match="no answer to judge"):
        run_judge_command(server, run)


def test_the_beam_example_runs_from_the_command_line(tmp_path):
    words = ["compare", "--env", "beam:BEAM-v0", "--data", write_beam(tmp_path / "chats"), "--memory", "topk,none"]
    words += ["--budget", "100", "--out", tmp_path / "run"]
    program = [sys.executable, "-c", "from ctwm_gym.cli import main; main()", *words]
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    process = subprocess.run(
        program, cwd=ROOT / "examples", env=environment, capture_output=True, text=True, check=True
    )
    assert "broad" in process.stdout
    run = load_run(tmp_path / "run")
    for memory, recall, broad_share in (("topk", 1, 0.5), ("none", 0, 0)):
        assert by_unit(run.select(memory=memory), "evidence_recall") == {"1": recall, "2": recall}
        assert by_unit(run.select(memory=memory), "broad_share") == {"1": broad_share, "2": broad_share}
    shown = "".join(step.memory for step in run.steps(run.episodes[0], sessions=False))
    assert "ends on Friday." in shown
    assert "->->" not in shown
