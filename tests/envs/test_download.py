import hashlib
import io
import json
from http.server import BaseHTTPRequestHandler
from types import SimpleNamespace
from zipfile import ZipFile

import pytest
from typer.testing import CliRunner

from ctwm_gym.cli import app
from ctwm_gym.envs import download
from ctwm_gym.envs.logs import LogsEnv
from ctwm_gym.envs.logs.fitted import identify_fitted_log
from ctwm_gym.errors import CTWMError
from tests.envs.logs.helpers import make_calls, make_reply, make_result, make_user
from tests.envs.longmemeval.sample import make_questions
from tests.loopback import serve_handler

S = "/datasets/xiaowu0162/longmemeval-cleaned/resolve/98d7416c24c778c2fee6e6f3006e7a073259d48f/longmemeval_s_cleaned.json"  # noqa: E501
LOCOMO = "/snap-research/locomo/3eb6f2c585f5e1699204e3c3bdf7adc5c28cb376/data/locomo10.json"
GAMES = "/0.4.0/json_2.1.2_tw-pddl.zip"
TRIAL = "json_2.1.1/valid_seen/task/trial"
AIRLINE = (
    "/sierra-research/tau-bench/59a200c6d575d595120f1cb70fea53cef0632f6b/historical_trajectories/gpt-4o-airline.json"
)
RETAIL = (
    "/sierra-research/tau2-bench/033bf082f48e4a3c6a1256208e93cf2ce9c3bb6f/data/tau2/results/final/"
    "gpt-4.1-2025-04-14_retail_default_gpt-4.1-2025-04-14_4trials.json"
)
OPENING = [make_user("My order is W4471."), make_reply("Cancel it?"), make_user("Yes.")]


def make_tau_bench_runs():
    messages = [
        {"role": "system", "content": "Policy."},
        *OPENING,
        make_calls({"id": "W4471"}),
        make_result("Ok", "c0"),
    ]
    return [{"task_id": 7, "trial": trial, "reward": 1.0, "info": {}, "traj": messages} for trial in range(2)]


def make_tau2_bench_results():
    call = {"id": "c0", "name": "get", "arguments": {"id": "W4471"}, "requestor": "assistant"}
    messages = [message | {"tool_calls": None, "turn_idx": 0} for message in OPENING]
    messages += [
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"id": "c0", "role": "tool", "content": "Ok"},
    ]
    runs = [{"id": "uuid", "task_id": "7", "trial": trial, "messages": messages} for trial in range(2)]
    return {"info": {"environment_info": {"policy": "Policy."}}, "tasks": [], "simulations": runs}


def make_zip(name):
    zip_file = io.BytesIO()
    with ZipFile(zip_file, "w") as archive:
        archive.writestr(f"{TRIAL}/{name}", name)
    return zip_file.getvalue()


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    """Serves `files` as the official ones. Each request takes the next of `faults`: a status, or "cut"."""
    files = {
        S: json.dumps(make_questions()).encode(),
        LOCOMO: bytes(range(200)),
        "/0.2.2/json_2.1.1_json.zip": make_zip("traj_data.json"),
        "/0.2.2/json_2.1.1_pddl.zip": make_zip("initial_state.pddl"),
        AIRLINE: json.dumps(make_tau_bench_runs()).encode(),
        RETAIL: json.dumps(make_tau2_bench_results()).encode(),
        GAMES: make_zip("game.tw-pddl"),
    }
    for path, body in files.items():
        official = len(body), hashlib.sha256(body).hexdigest()
        monkeypatch.setitem(download._SIZE_AND_SHA256, path.rpartition("/")[2], official)
    state = SimpleNamespace(files=files, faults=[], ranges=True, headers=[], directory=tmp_path / "data")

    class FileHandler(BaseHTTPRequestHandler):
        def do_GET(self):
            state.headers.append(self.headers)
            fault = state.faults.pop(0) if state.faults else None
            if isinstance(fault, int) or self.path not in files:
                return self.send_error(fault or 404)
            whole = files[self.path]
            start = int(self.headers.get("Range", "bytes=0-")[6:-1]) if state.ranges else 0
            self.send_response(206 if start else 200)
            self.send_header("Content-Length", len(whole) - start)
            if start:
                self.send_header("Content-Range", f"bytes {start}-{len(whole) - 1}/{len(whole)}")
            self.end_headers()
            return self.wfile.write(whole[start : start + 50] if fault == "cut" else whole[start:])

    for variable in ("LONGMEMEVAL_DATA", "LOCOMO_DATA", "ALFWORLD_DATA", "CTWM_GYM_LOGS_DATA"):
        monkeypatch.setenv(variable, str(state.directory))
    monkeypatch.setenv("CTWM_GYM_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("HF_TOKEN", "hf_a_test_token")
    monkeypatch.setattr("huggingface_hub.constants.DOWNLOAD_CHUNK_SIZE", 10)
    monkeypatch.setattr("time.sleep", lambda seconds: None)
    with serve_handler(FileHandler) as url:
        state.get = lambda *arguments: CliRunner().invoke(
            app, ["data", *arguments, "--mirror", url], catch_exceptions=False
        )
        yield state


def list_filenames(directory):
    return sorted(path.name for path in directory.rglob("*") if path.is_file())


@pytest.mark.parametrize(("name", "path"), [("longmemeval", S), ("locomo", LOCOMO)])
def test_file_is_downloaded_once_to_the_default_path(mirror, name, path):
    file = mirror.directory / path.rpartition("/")[2]
    assert mirror.get(name).stdout.strip() == str(file)
    assert download.get_locomo_directory() == download.get_longmemeval_directory() == mirror.directory
    assert (list_filenames(mirror.directory), file.read_bytes()) == ([file.name], mirror.files[path])
    mirror.get(name)
    assert [headers["Authorization"] for headers in mirror.headers] == [None]


@pytest.mark.parametrize("ranges", [True, False])
def test_download_resumes_after_disconnects_and_server_errors(mirror, ranges):
    mirror.faults, mirror.ranges = [503, "cut", 502, "cut"], ranges
    mirror.get("locomo")
    assert (mirror.directory / "locomo10.json").read_bytes() == mirror.files[LOCOMO]
    assert mirror.headers[-1]["Range"] == ("bytes=100-" if ranges else "bytes=50-")


def test_a_failed_download_keeps_the_old_file_and_the_next_command_resumes_it(mirror):
    mirror.directory.mkdir()
    (mirror.directory / "locomo10.json").write_text("old")
    mirror.faults = ["cut", 404]
    with pytest.raises(CTWMError, match=r"Cannot download locomo10\.json: .*404"):
        mirror.get("locomo", "--force")
    assert (mirror.directory / "locomo10.json").read_text() == "old"
    mirror.get("locomo", "--force")
    assert [headers["Range"] for headers in mirror.headers] == [None, "bytes=50-", "bytes=50-"]
    assert (mirror.directory / "locomo10.json").read_bytes() == mirror.files[LOCOMO]


def test_persistent_server_error_raises(mirror):
    mirror.faults = [503] * 20
    with pytest.raises(CTWMError, match="503"):
        mirror.get("locomo")
    assert len(mirror.headers) == 5


@pytest.mark.parametrize("body", [bytes(200), b"<html>", bytes(300)], ids=["damaged", "shorter", "longer"])
def test_checksum_mismatch_deletes_the_download(mirror, body):
    mirror.files[LOCOMO] = body
    with pytest.raises(CTWMError, match="not the official file"):
        mirror.get("locomo")
    assert list_filenames(mirror.directory) == []


def test_alfworld_restores_missing_files_and_replaces_only_when_forced(mirror):
    mirror.get("alfworld")
    trial = mirror.directory / TRIAL
    (trial / "traj_data.json").unlink()
    (trial / "game.tw-pddl").write_text("edited")
    mirror.get("alfworld")
    assert list_filenames(mirror.directory) == ["game.tw-pddl", "initial_state.pddl", "traj_data.json"]
    assert (trial / "game.tw-pddl").read_text() == "edited"
    mirror.get("alfworld", "--force")
    assert (trial / "game.tw-pddl").read_text() == "game.tw-pddl"


def test_alfworld_extracts_only_after_all_archives_are_downloaded(mirror):
    games = mirror.files.pop(GAMES)
    with pytest.raises(CTWMError, match="404"):
        mirror.get("alfworld")
    assert not (mirror.directory / "json_2.1.1").exists()
    mirror.files[GAMES] = games
    mirror.get("alfworld")
    assert len(mirror.headers) == 4
    assert [path.name for path in mirror.directory.iterdir()] == ["json_2.1.1"]


@pytest.mark.parametrize(("dataset", "task"), [("airline", "airline-7"), ("retail", "7")])
def test_logs_are_converted_with_their_tasks(mirror, dataset, task):
    with pytest.raises(CTWMError, match="ctwm-gym data logs"):
        LogsEnv(dataset=dataset)
    assert mirror.get("logs").stdout.strip() == str(mirror.directory)
    mirror.get("logs")
    assert (len(mirror.headers), list_filenames(mirror.directory)) == (2, ["airline.jsonl", "retail.jsonl"])
    env = LogsEnv(dataset=dataset)
    assert env.log.tasks == {f"{dataset}-7-0": task, f"{dataset}-7-1": task}
    assert identify_fitted_log(env.log.path.copy(mirror.directory / "renamed.jsonl")) == dataset
    episode = env.read_episode(f"{dataset}-7-0")
    assert (episode.system_prompt, episode.steps[1].needs[0].text) == ("Policy.", "w4471")
    assert episode.steps[1].next_observation_parts == (("tool", 'get({"id":"W4471"})', "Ok"),)


def test_a_changed_log_is_not_converted(mirror):
    mirror.files[RETAIL] = mirror.files[RETAIL].replace(b"Policy", b"Pelicy")
    with pytest.raises(CTWMError, match="not the official file"):
        mirror.get("logs")
    assert list_filenames(mirror.directory) == ["airline.jsonl"]
