"""Invalid input to any command gives one message, with its cause and remedy, before any work is done."""

import errno
import io
import json
import os
import sys
from pathlib import Path

import pytest

from ctwm_gym.io.files import describe_os_error
from tests.envs.longmemeval.sample import make_questions, write_questions
from tests.experiments.helpers import invoke_cli
from tests.model_server import ModelServer

COMPARE = "compare --env graph-world,n_states=20 --seeds 2 --steps 3 --workers 1"
REACT = f"{COMPARE} --model m --agent react"
NOT_A_DIRECTORY = "file is a file, expected a directory. Choose another path."
NOT_A_MIRROR = "mirror must be an http:// or https:// URL, such as http://127.0.0.1:8000."


@pytest.fixture(autouse=True)
def _write_input_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("file").write_text("3\n1\n")
    Path("directory").mkdir()
    Path("answers.jsonl").write_text('{"question_id": "ferret", "hypothesis": "Juniper"}')
    write_questions(tmp_path)
    Path("cut.json").write_text('[{"question_id": "fer')
    Path("blank.json").write_text(json.dumps([make_questions()[0] | {"question": " "}]))


@pytest.mark.parametrize(
    ("line", "expected_message"),
    [
        ("compare absent.toml", "absent.toml: No such file or directory. Check the path."),
        ("compare directory", "directory: Is a directory. Name a file."),
        (f"{COMPARE} --out file/run", NOT_A_DIRECTORY),
        (f"{COMPARE} --csv file/rows.csv", NOT_A_DIRECTORY),
        (f"{COMPARE} --csv directory", "directory: Is a directory. Name a file."),
        (f"{REACT},timeout=soon", "timeout must be a positive number of seconds, got 'soon'."),
        (f"{REACT},temperature=low", "temperature must be >= 0 or None, got 'low'."),
        (f"{REACT},extra_body=low", "extra_body must be a mapping"),
        (f"{REACT},base_url=8000", "base_url must be an HTTP address"),
        ("study ablation --quick --out file", NOT_A_DIRECTORY),
        ("audit absent.csv", "absent.csv: No such file or directory. Check the path."),
        ("audit file --plot file/audit.png", NOT_A_DIRECTORY),
        ("data alfworld --mirror http://[", NOT_A_MIRROR),
        ("data longmemeval --mirror ftp:// --folder directory", f"error: {NOT_A_MIRROR}"),
        ("longmemeval recall --path cut.json", "line 1: the JSON is truncated or malformed"),
        ("longmemeval recall --path blank.json", "Expected text that is not blank - at `$.question`"),
    ],
)
def test_invalid_input_prints_one_message_and_no_output(line, expected_message, capsys):
    message = invoke_cli(*line.split())
    assert expected_message in message
    assert "\n" not in message
    assert capsys.readouterr().out == ""


@pytest.mark.parametrize(
    "line",
    [f"{COMPARE} --csv directory/rows", "longmemeval judge answers.jsonl --path questions.json --out directory/rows"],
)
def test_no_call_is_sent_if_its_result_cannot_be_written(line, monkeypatch, tmp_path):
    access = os.access  # Permissions do not apply to root, which CI often runs as.
    monkeypatch.setattr(os, "access", lambda path, mode: path != tmp_path / "directory" and access(path, mode))
    with ModelServer() as server:
        message = invoke_cli(*line.split(), "--model", "m", "--base-url", server.base_url)
    assert message.endswith("directory: Permission denied. Change its permissions, or choose another path.")
    assert not server.requests


def test_os_error_with_no_path_or_no_known_remedy():
    assert describe_os_error(OSError(errno.ENOSPC, "Disk full")) == "Disk full. Free some space, then run this again."
    assert describe_os_error(OSError("Odd")) == "Odd"


def test_name_that_stdout_cannot_encode_is_escaped(monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "ascii", write_through=True))
    assert invoke_cli("audit", "file", "--unit", "cafés") is None
    assert rb"caf\xe9s" in sys.stdout.buffer.getvalue()
