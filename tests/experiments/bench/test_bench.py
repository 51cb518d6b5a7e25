import json
import re
import shutil
from importlib.resources import files

import numpy as np
import pytest
from msgspec.structs import replace

from benchmarks.make_sample_log import SAMPLE_PATH
from ctwm_gym import ENVIRONMENTS
from ctwm_gym.errors import InputError
from ctwm_gym.experiments import (
    Difference,
    Episode,
    Execution,
    Spec,
    by_unit,
    load_run,
    paired_difference,
    run_experiment,
)
from ctwm_gym.experiments.bench import run_bench, runner, to_markdown
from ctwm_gym.experiments.bench.markdown import classify_difference
from ctwm_gym.experiments.bench.scoring import (
    estimate_tokens_interval,
    exceeds_control_limit,
    interpolate_tokens,
    orient_score,
)
from ctwm_gym.experiments.bench.settings import SETTINGS, UNSCORED_ENVIRONMENTS, make_log_setting
from ctwm_gym.experiments.components import parse_components
from ctwm_gym.memory.baselines.controls import CONTROLS
from ctwm_gym.suite import Metric, Suite
from tests.envs.alfworld.games import make_chores, tiny_games  # noqa: F401
from tests.envs.conversation.samples import write_locomo
from tests.envs.longmemeval.sample import write_questions
from tests.experiments.bench.memories import CurrentStateMemory
from tests.experiments.helpers import invoke_cli

MEMORIES_MODULE = "tests.experiments.bench.memories"
SERIAL = Execution(workers=1)


@pytest.fixture
def small_settings(monkeypatch, tmp_path):
    """The real settings at a reduced size, with no downloaded data."""
    reduced = [
        replace(
            setting,
            env=setting.env.removesuffix(",split=test"),
            units=2,
            steps=setting.steps and 40,
            budgets=setting.budgets[-2:],
            capacity=setting.capacity and 20,
        )
        for setting in SETTINGS
    ]
    monkeypatch.setattr(runner, "SETTINGS", reduced)
    for name in ("ALFWORLD_DATA", "LONGMEMEVAL_DATA", "LOCOMO_DATA", "CTWM_GYM_LOGS_DATA"):
        monkeypatch.setenv(name, str(tmp_path / "missing"))


def test_every_environment_has_a_setting_or_a_reason():
    assert {setting.env.partition(",")[0] for setting in SETTINGS} | set(UNSCORED_ENVIRONMENTS) == set(ENVIRONMENTS)


@pytest.mark.parametrize(
    ("curve", "tokens"),
    [
        ([(10, 0.5), (20, 1.0)], 18),
        ([(10, 0.95), (20, 1.0)], 10),
        ([(10, 0.5), (20, 0.8)], None),
        ([(30, 0.2), (10, 0.5), (20, 0.9)], 20),
        ([(10, 0.5), (10, 1.0)], 10),
    ],
)
def test_interpolate_tokens(curve, tokens):
    assert interpolate_tokens(0.9, curve) == (tokens and pytest.approx(tokens))


@pytest.mark.parametrize(
    ("control", "no_memory", "expected"), [(0.6, 0.6, True), (0.3, 0.0, True), (0.3, 0.3, False), (0.1, 0.0, False)]
)
def test_control_limit_applies_to_score_and_to_gain(control, no_memory, expected):
    assert exceeds_control_limit(control, no_memory, unbounded=1.0) is expected


@pytest.mark.parametrize(
    ("mean", "half_width", "higher_is_better", "expected"),
    [
        (-0.2, 0.1, False, "win"),
        (-0.2, 0.1, True, "loss"),
        (0.2, 0.3, True, "tie"),
        (-0.001, 0.0005, True, "tie"),
        (0.57 - 0.56, 0.005, True, "win"),
    ],
)
def test_win_requires_significance_and_the_minimum_difference(mean, half_width, higher_is_better, expected):
    difference = Difference(mean, mean - half_width, mean + half_width, 5, None, None)
    assert classify_difference(difference, higher_is_better, min_difference=0.01) == expected


def make_episodes(scores, tokens):
    return [
        Episode(0, "e", "m", "a", str(unit), 0, None, "terminated", metrics={"x": score, "memory_tokens": tokens})
        for unit, score in enumerate(map(float, scores))
    ]


@pytest.mark.parametrize("higher_is_better", [True, False])
def test_tokens_interval_covers_the_true_token_count(higher_is_better):
    """The true curve reaches 0.9 * 0.8 at 180 tokens."""
    random, metric = np.random.default_rng(0), Metric("x", "x", higher_is_better=higher_is_better)
    covered = []
    for _ in range(100):
        difficulty = random.normal(0, 0.1, 20)
        *samples, unbounded = (
            make_episodes(orient_score(metric, mean + difficulty + random.normal(0, 0.05, 20)), tokens)
            for tokens, mean in ((100, 0.6), (200, 0.75), (400, 0.8), (999, 0.8))
        )
        low, high = estimate_tokens_interval(samples, unbounded, metric)
        assert 100 < low < 250
        covered.append(low <= 180 <= (high or np.inf))
    assert np.mean(covered) > 0.9


def test_tokens_interval_is_unbounded_for_few_successes_and_absent_for_one_unit():
    metric, successes = Metric("x", "x", binary=True), make_episodes([1] * 6, 100)
    assert estimate_tokens_interval([successes], successes, metric) == (0, None)
    assert estimate_tokens_interval([successes[:1]], successes[:1], metric) is None


def write_public_logs(directory):
    for name in ("airline", "retail"):
        shutil.copy(files("ctwm_gym.envs.logs") / "sample.jsonl", directory / f"{name}.jsonl")
    return directory


@pytest.mark.parametrize("setting", SETTINGS, ids=lambda setting: setting.name)
def test_controls_exceed_their_limit_only_in_single_games(setting, monkeypatch, request, tmp_path):
    data_writers = {"alfworld": lambda _: request.getfixturevalue("tiny_games")}
    data_writers |= {"longmemeval": write_questions, "locomo": write_locomo}
    data_writers["logs"] = write_public_logs
    data = {setting.download: data_writers[setting.download](tmp_path)} if setting.download else {}
    rivals, env = ",".join(setting.rivals.split(",")[:2]), setting.env.replace("valid_seen", "valid_unseen,chores=30")
    reduced = replace(
        setting, env=env.removesuffix(",split=test"), rivals=rivals, budgets=setting.budgets[-2:], quick_units=2
    )
    monkeypatch.setattr(runner, "SETTINGS", [reduced])
    (suite,) = run_bench(quick=True, data=data, execution=SERIAL).suites.values()
    sign = 1 if suite.metric.higher_is_better else -1
    floor = suite.reference_points["none"].score.mean
    best_gain = sign * (suite.unbounded.score.mean - floor)
    assert suite.reference_points["control-claims"].score.mean == floor
    assert suite.reference_points["control-lies"].tokens > suite.reference_points["none"].tokens
    assert suite.reference_points["control-words"].tokens > suite.reference_points["none"].tokens
    if setting.name == "alfworld":  # A single game leaves time to search the room, so it is won with no memory.
        assert "control-claims" in suite.faults
    else:
        assert suite.faults == ()
        for name in CONTROLS.keys() - {"control-windows"}:
            assert sign * (suite.reference_points[name].score.mean - floor) < best_gain / 4
    assert sign * (suite.oracle.mean - suite.curves["ctwm"].mean.mean) > -0.05


class AnyTextSuite(Suite):
    metrics = (Metric("wrote", "wrote"),)

    def score_step(self, env, step):
        return {"wrote": float(bool(step.info["memory_context"]))}


def test_suite_that_rewards_any_text_is_at_fault(small_settings, monkeypatch):
    monkeypatch.setattr("ctwm_gym.envs.graph_world.GraphWorldEnv.suite", AnyTextSuite())
    result = run_bench(suites="graph-world", execution=SERIAL)
    assert result.suites["graph-world"].faults == ("control-lies", "control-words", "control-pairs")
    assert "**graph-world is at fault**" in to_markdown(result)


@pytest.mark.parametrize(("budgets", "faults"), [((48, 64), ("control-windows",)), ((300, 512), ())])
def test_suite_that_a_control_wins_leaves_the_headline(budgets, faults, monkeypatch):
    monkeypatch.setattr(runner, "SETTINGS", [replace(SETTINGS[0], budgets=budgets, units=3)])
    result = run_bench(suites="logs", execution=SERIAL)
    assert result.suites["logs"].faults == faults
    assert ("**Headline: raw observations**" in to_markdown(result)) == (not faults)


def test_suite_that_a_simple_rival_solves_leaves_the_headline(monkeypatch):
    monkeypatch.setattr(runner, "SETTINGS", [replace(SETTINGS[0], budgets=(2000, 4000), units=2)])
    result = run_bench(suites="logs", execution=SERIAL)
    suite = result.suites["logs"]
    assert (suite.oracle.mean, suite.has_gap, suite.is_headline) == (1, False, False)
    assert "**logs has no gap left**" in to_markdown(result)
    assert all(point.input_cost > 0 for point in suite.curves["ctwm"].points)


def test_rival_is_never_a_variant_of_the_memory_under_test(small_settings):
    memories = ["ctwm", "topk", "ctwm,tau=2", "planner", CurrentStateMemory]
    suite = run_bench(memories, suites="graph-world", execution=SERIAL).suites["graph-world"]
    assert {suite.rivals[name] for name in ("ctwm", "topk", "ctwm,tau=2")} == {suite.simple_rival} == {"last-seen"}
    assert suite.rivals["planner"] == "ctwm"
    assert suite.rivals["CurrentStateMemory"] in ("ctwm", "last-seen")


def test_headline_settings_have_no_parser_and_no_fitted_data(tiny_games):  # noqa: F811
    for setting in (*SETTINGS, make_log_setting("swe-long", "swe-long")):
        if setting.name.startswith(("logs-", "longmemeval", "locomo")):
            assert setting.env.endswith(",split=test")
        else:
            assert setting.has_parsed_facts == (setting.name not in ("logs", "alfworld-chores"))
    (chores,) = (setting for setting in SETTINGS if setting.name == "alfworld-chores")
    (env,) = parse_components("environment", chores.env)
    _, info = make_chores(tiny_games, facts=env.options["facts"]).reset(seed=0)
    assert "percept" not in info


def test_goal_oracle_outperforms_every_memory(small_settings, tmp_path):
    for _ in range(2):  # The second call resumes both runs.
        result = run_bench(suites="graph-world-goal", out=tmp_path / "out", execution=SERIAL)
        suite = result.suites["graph-world-goal"]
        assert suite.oracle.mean > 2 * suite.unbounded.score.mean > 0
    assert "Headline" not in to_markdown(result)


def test_results_equal_run_experiment_results(small_settings):
    suite = run_bench(CurrentStateMemory, suites="graph-world", execution=SERIAL).suites["graph-world"]
    run = run_experiment(
        Spec(memories=[CurrentStateMemory, "ctwm"], seeds=[3000, 3001], steps=40, budget=64), execution=SERIAL
    )
    scores, rival_scores = (by_unit(run.select(memory=name), "tail_error") for name in ("CurrentStateMemory", "ctwm"))
    assert suite.curves["CurrentStateMemory"].differences["ctwm"][-1] == paired_difference(scores, rival_scores)
    best = min(point.score.mean for curve in suite.curves.values() for point in curve.points)
    assert suite.unbounded.score.mean == best < suite.reference_points["full-history"].score.mean
    assert 1 - suite.target == pytest.approx(0.9 * (1 - best))
    assert suite.curves["CurrentStateMemory"].tokens_needed is None


def test_command_lists_skipped_suites_and_writes_run_directories(small_settings, tmp_path, capsys):
    output_directory = tmp_path / "out"
    arguments = [
        "bench",
        "--memory",
        f"{MEMORIES_MODULE}:CurrentStateMemory,label=a|b",
        "--data",
        f"locomo={write_locomo(tmp_path)}",
    ]
    assert invoke_cli(*arguments, "--out", output_directory, "--workers", 1) is None
    document = capsys.readouterr().out
    assert document == (output_directory / "results.md").read_text(encoding="utf-8")
    assert re.findall(r"- (\S+) was skipped", document) == [
        "logs-airline",
        "logs-retail",
        "alfworld-chores",
        "longmemeval",
        "alfworld-chores-parsed",
        "alfworld",
        "textworld",
    ]
    assert "`ctwm-gym data longmemeval`" in document
    assert r"| a\|b " in document
    assert "| loss " in document
    bounded = [cell for cell in load_run(output_directory / "graph-world-large").plan.cells if cell.swept]
    assert {cell.memory.options["capacity"] for cell in bounded} == {20}
    assert invoke_cli("report", output_directory / "locomo") is None
    capsys.readouterr()
    assert invoke_cli(*arguments, "--out", output_directory, "--workers", 1, "--json") is None
    assert list(json.loads(capsys.readouterr().out)["suites"]) == re.findall(r"### (\S+)", document)


def test_memory_that_exceeds_capacity_is_not_scored(small_settings):
    result = run_bench(f"{MEMORIES_MODULE}:NoCapacityOptionMemory", suites="graph-world-large", execution=SERIAL)
    assert "capacity" in result.skipped["graph-world-large"]
    result = run_bench(
        f"{MEMORIES_MODULE}:UnboundedMemory,label=unbounded", suites="graph-world-large", execution=SERIAL
    )
    assert "exceeds capacity=20" in result.suites["graph-world-large"].unscored["unbounded"]
    assert "not scored" in to_markdown(result)


def test_memory_that_raises_is_not_scored_and_command_fails(small_settings, capsys):
    assert "Episodes failed in logs" in invoke_cli(
        "bench", "--memory", f"{MEMORIES_MODULE}:RaisingMemory", "--suite", "logs", "--workers", 1
    )
    assert r"4 of its 4 episodes failed: KeyError: 'a\|b'" in capsys.readouterr().out


def test_user_logs_are_additional_suites(small_settings, tmp_path):
    def write_log(name, last_action):
        turns = ["The key is in vault 7431.", "look", "A hall.", "look", "A door.", last_action]
        messages = [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(turns)]
        (tmp_path / name).write_text(json.dumps({"messages": messages}))
        return tmp_path / name

    result = run_bench(
        logs=[write_log("a.jsonl", "type 7431"), write_log("b.jsonl", "wait")], suites="logs", execution=SERIAL
    )
    assert result.suites["logs-a"].unbounded.score.mean == 1
    assert result.suites["logs-a"].setting.budgets == (64, 128, 256)
    assert "needed a memory" in result.skipped["logs-b"]
    assert "no interval" in to_markdown(result)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"memories": "ctwm,budget=9"}, "sets the budgets"),
        ({"memories": f"{MEMORIES_MODULE}:CurrentStateMemory,label=bm25"}, "another label"),
        ({"memories": "no_such_module:Mine"}, "no_such_module"),
        ({"suites": "chess"}, "Unknown suite"),
        ({"data": {"chess": "x"}}, "Unknown data set"),
        ({"data": {"locomo": "absent.json"}}, "absent.json"),
        ({"logs": "absent.jsonl"}, "absent.jsonl"),
        ({"logs": [SAMPLE_PATH, SAMPLE_PATH]}, "unique file stems"),
    ],
)
def test_invalid_input_raises_before_any_suite_runs(arguments, message, small_settings, tmp_path):
    with pytest.raises(InputError, match=message):
        run_bench(**arguments, out=tmp_path / "out", execution=SERIAL)
    assert not (tmp_path / "out").exists()
