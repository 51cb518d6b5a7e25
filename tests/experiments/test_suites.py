"""A user-defined benchmark, and the sweeps and trials of a grid."""

import json
import re
import subprocess
import sys

import pytest

from ctwm_gym.errors import InputError
from ctwm_gym.experiments import Execution, Spec, compare, load_run, replay, tables
from ctwm_gym.experiments.planner import make_plan
from tests.experiments import custom_components
from tests.experiments.helpers import invoke_cli, make_small_spec, run_grid
from tests.model_server import OVERFLOW, ModelServer, get_prompt, reply_with_first_action

CUSTOM_MODULE = "tests.experiments.custom_components"


@pytest.fixture
def quiz(tmp_path):
    data = tmp_path / "lists.txt"
    data.write_text("+apple\n+plum pear fig kiwi lime\n+date +lemon\n")
    return {"envs": f"{CUSTOM_MODULE}:Quiz-v0", "data": data, "memories": "full-history,none"}


def test_step_metrics_are_pooled_and_grouped(quiz):
    (block,) = compare(run_grid(Spec(**quiz)), "none").blocks
    full, none = block.rows
    assert (block.unit, block.units, block.max_steps) == ("list", 3, None)
    assert [metric.name for metric in block.scores] == ["recalled"]
    recalled = full.metrics["recalled"]
    assert (recalled.mean, recalled.n) == (pytest.approx(4 / 8), 3)  # The mean of the lists' means is 0.73.
    assert (recalled.low, recalled.high) == (0, 1)
    assert (none.metrics["recalled"].mean, full.differences["recalled"].mean) == (0, pytest.approx(4 / 8))
    assert {name: means["recalled"].mean for name, means in full.groups.items()} == pytest.approx(
        {"first": 1, "later": 1 / 5}
    )


def test_a_directory_is_resumed_replayed_and_reported_with_its_suite(quiz, tmp_path):
    run = run_grid(Spec(**quiz), tmp_path / "run")
    min(run.path.glob("episodes/*.json")).unlink()
    assert run_grid(Spec(**quiz), run.path).episodes == run.episodes
    repeated = replay(run, execution=Execution(workers=1))
    assert repeated.equals_live
    assert [(gap.metric, gap.retrieval.mean) for gap in repeated.gaps] == [("recalled", pytest.approx(-0.5))]
    assert run.episodes[0].verdict.evidence[0].text == "apple"

    quiz["data"].unlink()
    script = "import sys, ctwm_gym.experiments.report as r; r.write_report(sys.argv[1]); "
    script += f"assert '{CUSTOM_MODULE}' not in sys.modules"
    subprocess.run([sys.executable, "-c", script, run.path], check=True)
    page = (run.path / "report.html").read_text()
    assert "Recalled is the share of words shown." in page
    assert "as the quiz sees it" in page


def test_an_overflow_counts_as_failure_of_all_its_steps_and_a_resume_tries_it_again(quiz, tmp_path):
    def reply_with_small_context(request):
        return (
            OVERFLOW
            if "plum" in get_prompt(request) and "#memory\n" in get_prompt(request)
            else reply_with_first_action(request)
        )

    with ModelServer(reply_with_small_context) as server:
        spec = Spec(**quiz, model="m", base_url=server.base_url)
        (block,) = compare(run_grid(spec, tmp_path / "run", cache=False)).blocks
        full = block.rows[0]
        assert (full.failed, full.metrics["recalled"].mean) == ({"context overflow": 1}, pytest.approx(3 / 8))
        assert full.groups["later"]["recalled"].mean == pytest.approx(1 / 5)
        assert next(tables.build_block_tables(block)).rows[0][-1] == "1 of 3"
        server.reply = reply_with_first_action
        server.requests.clear()
        full = compare(run_grid(spec, tmp_path / "run", cache=False)).blocks[0].rows[0]
    assert (full.failed, full.metrics["recalled"].mean, len(server.requests)) == ({}, pytest.approx(4 / 8), 5)


def test_default_memories_share_one_budget_and_encoding(quiz):
    cells = make_plan(Spec()).cells
    assert {cell.budget for cell in cells} == {32, None}
    assert {cell.memory.options.get("encoding", "compact") for cell in cells} == {"compact"}
    assert next(cell.memory.options for cell in cells if cell.memory.label == "graph")["encoding"] == "compact"
    assert [cell.memory.label for cell in make_plan(Spec(**quiz | {"memories": None})).cells] == [
        "ctwm",
        "graph",
        "none",
    ]


@pytest.mark.parametrize(("env", "is_shown"), [("graph-world", False), ("graph-world,task=goal", True)])
def test_reward_is_shown_only_where_the_agent_reads_its_memory(env, is_shown):
    (block,) = compare(run_grid(make_small_spec(envs=env))).blocks
    assert ("reward" in [metric.name for metric in block.columns]) is is_shown
    assert "reward" in block.rows[0].metrics


def test_a_sweep_compares_at_equal_budget(capsys):
    (block,) = compare(
        run_grid(make_small_spec(budget="16,32", memories="ctwm,graph,flat,budget=32,label=flat,none,budget=5"))
    ).blocks
    assert [(row.memory, row.budget, row.baseline) for row in block.rows] == [
        ("ctwm@16", 16, "graph@16"),
        ("graph@16", 16, "graph@16"),
        ("ctwm@32", 32, "graph@32"),
        ("graph@32", 32, "graph@32"),
        ("flat", 32, "graph@32"),
        ("none,budget=5", 5, None),
    ]
    single = compare(run_grid(make_small_spec(budget=32))).blocks[0].rows[0]
    assert block.rows[2].differences["tail_error"].mean == single.differences["tail_error"].mean
    flags = ["--seeds", 2, "--steps", 9, "--workers", 1, "--memory", "ctwm,graph", "--baseline", "ctwm"]
    assert invoke_cli("compare", "--budget", "16, 32", *flags) is None
    assert "at equal budget" in capsys.readouterr().out


def test_trials_keep_the_memory_and_give_a_learning_curve(tmp_path, capsys):
    spec = make_small_spec(envs="graph-world,n_states=20,dynamics=deterministic", memories="graph,none", trials=3)
    run = run_grid(spec, tmp_path)
    graph, none = compare(run).blocks[0].rows
    first, _, last = (trial["tail_error"].mean for trial in graph.trials)
    single_trial = compare(run_grid(make_small_spec(**vars(spec) | {"trials": 1}))).blocks[0].rows[0]
    assert last < first == single_trial.metrics["tail_error"].mean
    assert [trial["tail_error"].mean for trial in none.trials] == [1, 1, 1]

    steps = list(run.steps(run.episodes[0]))
    assert steps[0].observation == steps[31].observation
    assert [any(record.action for record in steps[index].shown) for index in (0, 31)] == [False, True]
    assert [step.action for step in steps[:30]] != [step.action for step in steps[31:61]]
    journal = run.get_journal_path(run.episodes[0])
    journal.write_bytes(journal.read_bytes()[: journal.stat().st_size * 3 // 4])
    min(tmp_path.glob("episodes/*.json")).unlink()
    assert run_grid(spec, tmp_path).episodes == run.episodes
    assert replay(load_run(tmp_path), execution=Execution(workers=1)).equals_live

    flags = ["compare", "--trials", 2, "--seeds", 2, "--steps", 9, "--workers", 1, "--memory", "ctwm"]
    assert invoke_cli(*flags) is None
    assert re.search(r"tail error by trial +1 +2\n", capsys.readouterr().out)
    assert invoke_cli(*flags, "--json") is None
    assert len(json.loads(capsys.readouterr().out)["blocks"][0]["rows"][0]["trials"]) == 2


def test_view_options_of_the_environment_apply_to_all_memories(tmp_path):
    on_env = run_grid(make_small_spec(envs="FrozenLake-v1,text_fn=builtins:hex"), tmp_path)
    assert {next(on_env.steps(episode)).observation for episode in on_env.episodes} == {"0x0"}
    on_all = run_grid(
        make_small_spec(envs="FrozenLake-v1", memories="ctwm,text_fn=builtins:hex,graph,text_fn=builtins:hex")
    )
    assert [each.metrics for each in on_all.episodes] == [each.metrics for each in on_env.episodes]
    with pytest.raises(InputError, match="Move it to the environment"):
        run_grid(make_small_spec(envs="FrozenLake-v1", memories="ctwm,text_fn=builtins:hex,graph"))


def test_every_constructed_memory_is_closed():
    custom_components.CloseTrackingMemory.events.clear()
    run_grid(make_small_spec(memories=f"{CUSTOM_MODULE}:CloseTrackingMemory"))
    # One instance validates the options, and each episode has another.
    assert custom_components.CloseTrackingMemory.events == ["created", "closed"] * 3


def test_plan_stores_the_first_docstring_line_of_each_memory():
    notes = make_plan(
        make_small_spec(memories=f"{CUSTOM_MODULE}:ModelCallingMemory,{CUSTOM_MODULE}:TokenReportingMemory")
    ).memory_notes
    assert notes == {f"{CUSTOM_MODULE}:ModelCallingMemory": "Asks the run's model about each observation."}
