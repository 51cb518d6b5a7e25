import json

import pytest

from ctwm_gym.experiments import compare
from tests.envs.alfworld.games import tiny_games  # noqa: F401
from tests.envs.longmemeval.sample import write_questions
from tests.experiments.helpers import invoke_cli, make_small_spec, run_grid
from tests.model_server import ModelServer, get_refusing_url

SMALL_COMPARE = ["compare", "--env", "graph-world,n_states=20", "--seeds", 2, "--steps", 30, "--workers", 1]


def test_table_fits_the_terminal_and_describes_its_metrics(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    assert invoke_cli(*SMALL_COMPARE, "--memory", "ctwm,label=[red]x,graph", "--memory", "full-history") is None
    printed = capsys.readouterr()
    assert printed.err == ""
    assert max(map(len, printed.out.splitlines())) <= 80
    budgets = {line.split()[0]: line.split()[1] for line in reversed(printed.out.splitlines()) if "±" in line}
    assert budgets == {"[red]x": "32", "graph": "64", "full-history": "none", "true": "dynamics"}
    for expected in ("scripted", "are estimates", "(estim.)", "Holm"):
        assert expected in printed.out
    assert "API" not in printed.out


def test_stdout_has_only_json_and_flags_override_the_file(tmp_path, capsys):
    (tmp_path / "grid.toml").write_text('memories = ["ctwm", "graph"]\nseeds = 9')
    assert invoke_cli(*SMALL_COMPARE, tmp_path / "grid.toml", "--json", "--csv", tmp_path / "rows.csv") is None
    (block,) = json.loads(capsys.readouterr().out)["blocks"]
    expected = compare(run_grid(make_small_spec())).blocks[0]
    assert block["rows"][0]["differences"]["tail_error"]["p"] == expected.rows[0].differences["tail_error"].p
    assert block["truth"]["tail_error"]["mean"] == expected.rows[1].metrics["tail_error_truth"].mean
    assert len((tmp_path / "rows.csv").read_text().splitlines()) == 5


def test_games_and_questions_are_reported_by_type(tmp_path, capsys, request):
    for env, data in {
        "alfworld": request.getfixturevalue("tiny_games"),
        "longmemeval": write_questions(tmp_path),
    }.items():
        assert invoke_cli("compare", "--env", env, "--data", data, "--memory", "ctwm,graph", "--workers", 1) is None
    games, questions = capsys.readouterr().out.split("longmemeval, agent")
    assert "agent searcher (scripted" in games
    assert "success by type" in games
    assert "tail" not in games.lower()
    assert "correction for 3 tests" in games  # prompt tokens, steps and success
    assert "7 questions" in questions
    assert "evidence recall by type" in questions
    assert "error" not in questions
    assert "match" not in questions


def test_a_model_run_shows_api_tokens_spending_and_pending_episodes(tmp_path, capsys):
    with ModelServer() as server:
        arguments = [
            *SMALL_COMPARE,
            "--steps",
            3,
            "--memory",
            "ctwm,graph",
            "--model",
            "m",
            "--base-url",
            server.base_url,
        ]
        arguments += ["--out", tmp_path, "--concurrency", 1, "--no-cache", "--price", "1,2"]
        assert invoke_cli(*arguments, "--dry-run", "--json") is None
        assert json.loads(capsys.readouterr().out)["total"]["calls"] == 12
        assert invoke_cli(*arguments, "--dry-run") is None
        assert "No model was called" in capsys.readouterr().out
        assert "Raise the cap" in invoke_cli(*arguments, "--cap-tokens", 1500)
        assert "UNFINISHED" in capsys.readouterr().out
        server.script("Nonsense.", "Nonsense.")
        assert invoke_cli(*arguments) is None
    printed = capsys.readouterr().out
    for expected in ("model m", "(API)", "Paid for 13 requests", "1 decisions had no action: unparsable reply"):
        assert expected in printed
    assert invoke_cli(*arguments, "--json") is None
    metrics = json.loads(capsys.readouterr().out)["blocks"][0]["rows"][0]["metrics"]
    assert "prompt_tokens_api" in metrics and "prompt_tokens_estimated" not in metrics


def test_replay_reads_a_run(tmp_path, capsys):
    run_grid(make_small_spec(), tmp_path)
    assert invoke_cli("replay", tmp_path, "--workers", 1) is None
    printed = capsys.readouterr().out
    assert "= retrieval" in printed
    assert "equals its live run" in printed
    assert invoke_cli("replay", tmp_path, "--memory", "flat", "--workers", 1, "--json") is None
    assert [row["memory"] for row in json.loads(capsys.readouterr().out)["replayed"]["blocks"][0]["rows"]] == [
        "graph",
        "flat",
    ]


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["--budget", -1], "budget must be"),
        (["--baseline", "nobody"], "Unknown baseline"),
        (["--model", "m", "--base-url", get_refusing_url(), "--agent", "react,shots=9"], "shots must be"),
        (["--model", "m", "--base-url", get_refusing_url()], "http://127.0.0.1:"),
        (["--cap-cost", 1], "--price"),
        (["--price", "cheap"], "two to four numbers"),
        (["--workers", 0], "workers must be"),
        (["no-such-file.toml"], "no-such-file.toml"),
    ],
)
def test_invalid_input_prints_one_error(capsys, arguments, expected):
    message = invoke_cli(*SMALL_COMPARE, *arguments)
    assert message.startswith("error: ")
    assert expected in message
    assert capsys.readouterr().out == ""
