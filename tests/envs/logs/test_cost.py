"""Input cost on logs, the default sweep, and the conclusion that a comparison draws."""

import html
import json
import re

import pytest
from typer.testing import CliRunner

from ctwm_gym.cli import app
from ctwm_gym.envs.logs import LogsEnv
from ctwm_gym.errors import InputError
from ctwm_gym.experiments import Execution, Spec, compare, run_experiment
from ctwm_gym.experiments.conclusions import iter_conclusions
from ctwm_gym.experiments.planner import make_plan
from ctwm_gym.experiments.statistics import Estimate
from ctwm_gym.io.progress import READ_PROGRESS
from tests.envs.logs.helpers import encode_lines, make_calls, make_reply, make_result, make_user, write_log
from tests.model_server import ModelServer, make_completion

IN_PROCESS = Execution(workers=1)
NO_NEEDS = [make_user("one two"), make_reply("go"), make_user("three"), make_reply("stop")]


def make_episode(step_count, number=0):
    """Every call needs the id from the step before the previous one."""
    messages = [make_user(f"Begin job {number}.")]
    for step in range(step_count):
        filler = "\n".join(f"row {step} {line} holds nothing of use" for line in range(8))
        messages += [make_calls({"id": f"key-{step - 2}"}), make_result(f"{filler}\nSave key-{step}.", "c0")]
    return {"id": f"job{number}", "messages": messages}


def invoke_cli(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    return " ".join(result.stdout.split())


def test_input_cost_counts_the_system_prompt_and_the_tools(tmp_path):
    path = write_log(tmp_path, {"system": "word " * 95, "tools": "a b c", "messages": NO_NEEDS})
    (episode,) = run_experiment(
        Spec(envs="logs", data=path, memories="none", cached_price=0.5), None, IN_PROCESS
    ).episodes
    # The first request has 102 tokens, of which 100 precede the observation. The history adds 4 to the second.
    assert episode.metrics["input_cost_tokens"] == 102 + 100 * 0.5 + 1
    assert episode.metrics["input_cost"] == pytest.approx(153 / (102 + 102 * 0.5 + 4))


def test_input_cost_uses_the_tokenizer_of_the_run(tmp_path, monkeypatch):
    monkeypatch.setattr("ctwm_gym.tokens._load_counter", lambda name: len)
    spec = Spec(
        envs="logs", data=write_log(tmp_path, NO_NEEDS), memories="none", tokenizer="characters", cached_price=1
    )
    (episode,) = run_experiment(spec, None, IN_PROCESS).episodes
    assert episode.metrics["full_history_cost_tokens"] == len("\none two") + len("\none two\ngo\nthree")


def test_input_cost_is_the_ratio_of_the_totals(tmp_path):
    path = write_log(tmp_path, [make_episode(3), make_episode(30, 1)])
    run = run_experiment(Spec(envs="logs", data=path, memories="none"), None, IN_PROCESS)
    totals = run.to_pandas()[["input_cost_tokens", "full_history_cost_tokens"]].sum()
    mean = compare(run).blocks[0].rows[0].metrics["input_cost"].mean
    assert mean == pytest.approx(totals.iloc[0] / totals.iloc[1], rel=1e-3)
    assert mean < run.to_pandas().input_cost.mean() - 0.1


def test_input_cost_includes_the_calls_of_the_memory(tmp_path):
    path = write_log(tmp_path, make_episode(12))
    with ModelServer(make_completion("A summary.", {"prompt_tokens": 10**5, "completion_tokens": 3})) as server:
        spec = Spec(envs="logs", data=path, memories="summary", budget=128, model="m", base_url=server.base_url)
        (episode,) = run_experiment(spec, None, IN_PROCESS).episodes
    assert episode.metrics["input_cost_tokens"] // 10**5 == episode.metrics["memory_calls"] > 0


def test_the_full_history_costs_about_one():
    run = run_experiment(Spec(envs="logs", memories="none,full-history", episodes=3), None, IN_PROCESS)
    without_memory, full_history = (row.metrics["input_cost"].mean for row in compare(run).blocks[0].rows)
    assert without_memory < 1 <= full_history < 1.3


def test_a_resume_rejects_another_cached_price(tmp_path):
    run_experiment(Spec(envs="logs", memories="none", episodes=1), tmp_path, IN_PROCESS)
    with pytest.raises(InputError, match=r"cached_price .* was 0\.1, and is now 0\.5"):
        run_experiment(Spec(envs="logs", memories="none", episodes=1, cached_price=0.5), tmp_path, IN_PROCESS)


def test_default_budgets_follow_the_length_of_the_log(tmp_path):
    def get_budgets(**settings):
        return {cell.budget for cell in make_plan(Spec(envs="logs", **settings)).cells}

    assert get_budgets() == {128, 256, 512, None}
    assert get_budgets(data=write_log(tmp_path, make_episode(150))) == {1024, 2048, 4096, None}
    assert any(cell.memory.options.get("stable_prefix") for cell in make_plan(Spec(envs="logs")).cells)
    assert get_budgets(budget=64) == {64}
    assert get_budgets(memories="ctwm") == {128}


@pytest.mark.parametrize(
    ("results", "expected"),
    [
        ({"a": (0.95, 0.6), "b": (0.9, 0.5), "c": (0.89, 0.1)}, "or more is that of b, with 90% at 0.50 times"),
        ({"a": (0.95, 1.2), "b": (0.7, 0.5), "c": (0.2, 0.1)}, "Keep the full history: .* closest is b, with 70%"),
        ({"a": (0.85, 0.86), "b": (0.83, 0.3)}, "Keep the full history: .* closest is b, with 83%"),
        ({"a": (0.95, 1.2), "b": (0.0, 0.8)}, r"Keep the full history: .* and has 90% needed recall\.$"),
        ({"a": (1.0, 0.99), "floor": (0.0, 0.1)}, r"Keep the full history: .* by 5% or more\.$"),
    ],
)
def test_the_conclusion_names_the_cheapest_sufficient_memory(results, expected):
    means = {
        memory: {"needed_recall": Estimate(recall, None, None, 1), "input_cost": Estimate(cost, None, None, 1)}
        for memory, (recall, cost) in results.items()
    }
    (conclusion,) = iter_conclusions(means)
    assert re.search(expected, conclusion)


def test_the_conclusion_is_in_the_terminal_the_json_and_the_report(tmp_path):
    arguments = ["compare", "--env", "logs", "--data", write_log(tmp_path, make_episode(120)), "--workers", 1]
    arguments += ["--memory", "sliding-window", "--budget", "16,256,1024", "--out", tmp_path / "run"]
    (conclusion,) = json.loads(invoke_cli(*arguments, "--json"))["blocks"][0]["conclusions"]
    assert "is that of sliding-window@256, with 100%" in conclusion
    assert conclusion in invoke_cli(*arguments)
    invoke_cli("report", tmp_path / "run")
    assert conclusion in html.unescape((tmp_path / "run" / "report.html").read_text())


def test_log_without_needs_prints_a_message_instead_of_a_table(tmp_path):
    arguments = ["compare", "--env", "logs", "--data", write_log(tmp_path, NO_NEEDS), "--workers", 1]
    output = invoke_cli(*arguments, "--memory", "ctwm,none", "--out", tmp_path / "run")
    assert "there is no needed recall to compare" in output
    assert "budget" not in output
    invoke_cli("report", tmp_path / "run")
    assert "there is no needed recall to compare" in (tmp_path / "run" / "report.html").read_text()


def test_parsing_reports_its_progress(tmp_path):
    path = write_log(tmp_path, encode_lines(make_episode(2, number) for number in range(3)))
    updates = []
    with READ_PROGRESS.set(lambda *update: updates.append(update)):
        LogsEnv(path)
    size = path.stat().st_size
    assert updates == [(size * count // 3 - 1, size) for count in (1, 2, 3)]
