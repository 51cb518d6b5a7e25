import json
import sys

import pytest
from typer.testing import CliRunner

from ctwm_gym.agents import Judge, ModelClient, QuotaError
from ctwm_gym.cli import app
from ctwm_gym.errors import InputError
from ctwm_gym.experiments import Execution, Spec, run_experiment
from ctwm_gym.experiments import longmemeval as measures
from tests.envs.longmemeval.sample import make_questions, write_questions
from tests.experiments.helpers import CUSTOM_POLICY_SOURCE, invoke_cli
from tests.model_server import OVERFLOW, QUOTA, ModelServer, get_prompt


@pytest.fixture
def path(tmp_path):
    return write_questions(tmp_path)


def get_stdout(*arguments):
    return CliRunner().invoke(app, ["longmemeval", *map(str, arguments)], catch_exceptions=False).stdout


def test_recall_command(path):
    arguments = ["recall", "--path", path, "--memory", "ctwm", "--memory", "none", "--budget", 200, "--workers", 1]
    rows = [row for row in json.loads(get_stdout(*arguments, "--json"))["rows"] if row["type"] == "all"]
    assert [(row["recall"]["mean"], row["recall"]["n"], row["n_official"]) for row in rows] == [(1, 6, 5), (0, 6, 5)]
    assert rows[0]["recall"]["low"] == pytest.approx(6 / (6 + 1.96**2), abs=1e-4)
    assert "estimated tokens" in get_stdout(*arguments)


def test_recall_on_real_questions(real_questions):
    """A lower bound on the results in the docs, in estimated tokens so that nothing is downloaded."""
    rows = json.loads(get_stdout("recall", "--path", real_questions, "--memory", "ctwm", "--budget", 500, "--json"))[
        "rows"
    ]
    assert rows[0]["key_sentence_recall"]["n"] == 187
    assert rows[0]["key_sentence_recall"]["mean"] >= 0.75


@pytest.mark.parametrize(
    ("replies", "verdict"),
    [
        (["Yes."], True),
        (["**no**, although it says yes"], False),
        (["<think>no?</think>yes"], True),
        (["Nothing is wrong.", "yes"], True),
        (["yes or no", "eyes"], None),
    ],
)
def test_judge_parses_only_explicit_verdicts(replies, verdict):
    with ModelServer() as server:
        server.script(*replies)
        judge = Judge(ModelClient("judge", base_url=server.base_url))
        assert judge.grade("Q?", "A", "B", question_type="multi-session") is verdict
        assert [request["temperature"] for request in server.requests] == [0] * len(replies)


def grade_by_text(request):
    case = json.loads(request["messages"][1]["content"])
    return "yes" if case["attempt"] == case["reference"] else "Hmm." if case["attempt"] == "?" else "no"


@pytest.fixture
def hypotheses(tmp_path):
    answers = {record["question_id"]: str(record["answer"]) for record in make_questions()}
    measures.write_hypotheses((answers | {"ferret": 'é"\n\u2028', "novel": "?"}).items(), tmp_path / "h.jsonl")
    return tmp_path / "h.jsonl"


def test_hypothesis_file_is_official(hypotheses):
    lines = hypotheses.read_text("ascii").splitlines()
    assert json.loads(lines[0]) == {"question_id": "ferret", "hypothesis": 'é"\n\u2028'}
    assert len(lines) == len(measures.read_hypotheses(hypotheses)) == 7


def test_judging_gives_the_official_summary_and_survives_a_failure(hypotheses, path):
    with ModelServer(grade_by_text) as server:
        arguments = ["judge", hypotheses, "--path", path, "--model", "a/b", "--base-url", server.base_url]
        server.script(grade_by_text, grade_by_text, QUOTA)
        with pytest.raises(QuotaError):
            get_stdout(*arguments, "--workers", 1)
        summary = json.loads(get_stdout(*arguments, "--json"))
    assert len(server.requests) == 7 + 1 + 1  # One is requested twice, and one call failed.
    assert summary["overall"]["mean"] == pytest.approx(5 / 7)
    assert summary["type_average"] == pytest.approx(4.5 / 6)
    assert (summary["abstention"]["n"], summary["no_verdict"]) == (1, 1)
    rules = {json.loads(r["messages"][1]["content"])["question"]: r["messages"][0]["content"] for r in server.requests}
    assert "off by one" in rules["What did I repair two weeks ago?"]
    assert "cannot be answered" in rules["What is the name of my goldfish?"]
    assert len(set(rules.values())) == 5

    verdicts = hypotheses.with_name("h.jsonl.eval-results-a%2Fb")
    assert json.loads(verdicts.read_text().splitlines()[1])["autoeval_label"] == {"model": "a/b", "label": True}
    assert json.loads(get_stdout("summary", verdicts, "--path", path, "--json")) == summary
    assert "as judged by a/b" in get_stdout("summary", verdicts, "--path", path)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ({"question_id": "nope", "hypothesis": "x"}, "no question 'nope'"),
        ({"question_id": "kites", "hypothesis": "x"}, "kites is answered twice"),
        ({"question_id": "late"}, "question late: .*`hypothesis`"),
    ],
)
def test_invalid_hypothesis_is_reported_before_any_call(hypotheses, path, line, message):
    hypotheses.write_text(hypotheses.read_text() + json.dumps(line))
    with ModelServer("yes") as server, pytest.raises(InputError, match=message):
        get_stdout("judge", hypotheses, "--path", path, "--base-url", server.base_url)
    assert server.requests == []


def test_answers_alone_give_no_accuracy(hypotheses, path):
    with pytest.raises(InputError, match="autoeval_label"):
        get_stdout("summary", hypotheses, "--path", path)


def test_run_gives_a_hypothesis_file_for_each_memory(tmp_path, path):
    def reply(request):
        return "Answer: " + ("Juniper" if "Juniper" in get_prompt(request) else "I do not know")

    with ModelServer(reply) as server:
        spec = Spec(
            envs="longmemeval",
            data=str(path),
            memories=["ctwm", "none"],
            agents="react",
            model="m",
            base_url=server.base_url,
        )
        run_experiment(spec, tmp_path / "run", Execution(workers=1))
    assert get_stdout("hypotheses", tmp_path / "run").count(": 7 answers") == 2
    files = sorted((tmp_path / "run" / "hypotheses").iterdir())
    assert [measures.read_hypotheses(file)["ferret"] for file in files] == ["Juniper", "I do not know"]


def test_overflowed_question_is_in_the_hypothesis_file_and_wrong(tmp_path, path):
    def reply(request):
        if request["model"] == "judge":
            return "yes"
        return OVERFLOW if "goldfish?" in get_prompt(request) else "Answer: something"

    with ModelServer(reply) as server:
        spec = Spec(envs="longmemeval", data=path, memories="full-history", model="m", base_url=server.base_url)
        run = run_experiment(spec, tmp_path / "run", Execution(workers=1))
        ((file, answers),) = measures.export_hypotheses(run, tmp_path).items()
        judged = get_stdout("judge", file, "--path", path, "--model", "judge", "--base-url", server.base_url, "--json")
    assert (answers, measures.read_hypotheses(file)["ferret_abs"]) == (7, "")
    assert json.loads(judged)["overall"]["mean"] == pytest.approx(6 / 7)


def test_recall_sweeps_budgets(path):
    rows = json.loads(
        get_stdout("recall", "--path", path, "--memory", "topk", "--budget", 0, "--budget", 200, "--json")
    )["rows"]
    overall = [(row["memory"], row["budget"], row["recall"]["mean"]) for row in rows if row["type"] == "all"]
    assert overall == [("topk", 0, 0), ("topk", 200, 1)]


def test_recall_keeps_the_budget_option_of_a_memory(path):
    output = get_stdout("recall", "--path", path, "--memory", "topk,budget=0,topk", "--budget", 200, "--json")
    rows = [row for row in json.loads(output)["rows"] if row["type"] == "all"]
    assert {row["budget"]: row["recall"]["mean"] for row in rows} == {0: 0, 200: 1}


def test_recall_reads_memories_as_compare_does(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "recalled.py").write_text(CUSTOM_POLICY_SOURCE)
    arguments = [
        "--path",
        write_questions(tmp_path),
        "--memory",
        "CTWM,tau=2,none,recalled:Latest,label=mine",
        "--json",
    ]
    assert invoke_cli("longmemeval", "recall", *arguments) is None
    recall = {row["memory"]: row["recall"]["mean"] for row in json.loads(capsys.readouterr().out)["rows"]}
    assert list(recall) == ["CTWM,tau=2", "none", "mine"]
    assert (recall["CTWM,tau=2"], recall["none"]) == (1, 0)
