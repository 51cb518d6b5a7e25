"""`ctwm-gym compare` with a real model. Opt in by setting CTWM_GYM_TEST_TRANSFORMERS to a `transformers` program."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import pytest

from ctwm_gym.agents import ContextOverflowError, ModelClient
from tests.envs.alfworld.games import write_games
from tests.envs.longmemeval.sample import write_questions

TRANSFORMERS = os.environ.get("CTWM_GYM_TEST_TRANSFORMERS")
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
START_SECONDS = 600

pytestmark = pytest.mark.skipif(not TRANSFORMERS, reason="set CTWM_GYM_TEST_TRANSFORMERS to a transformers executable")


@pytest.fixture(scope="module")
def base_url(tmp_path_factory):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    log = tmp_path_factory.mktemp("server") / "log"
    command = [TRANSFORMERS, "serve", MODEL, "--host", "127.0.0.1", "--port", str(port)]
    with log.open("w") as output:
        # A process group of its own, since the server runs the model in a child process.
        server = subprocess.Popen(command, stdout=output, stderr=output, start_new_session=True)
    try:
        deadline = time.monotonic() + START_SECONDS
        # Wait for the server's own log line, since another program may have bound the port in the meantime.
        while f"running on http://127.0.0.1:{port}" not in log.read_text(errors="replace"):
            assert server.poll() is None and time.monotonic() < deadline, log.read_text(errors="replace")
            time.sleep(0.5)
        yield f"http://127.0.0.1:{port}/v1"
    finally:
        with suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)
        server.wait()


def test_the_servers_overflow_is_recognised(base_url):
    with pytest.raises(ContextOverflowError):
        ModelClient(MODEL, base_url=base_url).complete([{"role": "user", "content": "cat " * 9000}])


@pytest.mark.parametrize("env", ["graph-world", "alfworld", "longmemeval"])
def test_compare_reports_the_servers_token_counts(base_url, env, tmp_path):
    write_data = {"alfworld": write_games, "longmemeval": write_questions}.get(env)
    command = [Path(sys.executable).with_name("ctwm-gym"), "compare", "--env", env, "--json"]
    command += ["--memory", "ctwm", "--memory", "graph", "--seeds", "1", "--concurrency", "1"]
    command += ["--agent", "react,shots=3,max_tokens=64", "--model", MODEL, "--base-url", base_url]
    command += ["--data", write_data(tmp_path), "--episodes", "1"] if write_data else []
    command += ["--steps", "3"] if env != "longmemeval" else []
    process = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert process.returncode == 0, process.stderr
    comparison = json.loads(process.stdout)
    (block,) = comparison["blocks"]
    assert (block["model"], block["scripted"]) == (MODEL, False)
    assert [row["memory"] for row in block["rows"]] == ["ctwm", "graph"]
    for row in block["rows"]:
        mean = {name: estimate["mean"] for name, estimate in row["metrics"].items()}
        assert (row["episodes"], row["failed"], row["unmeasured_calls"]) == (1, {}, 0)
        assert mean["prompt_tokens_api"] > 300
        assert 0 < mean["completion_tokens_api"] <= 9 * 64  # A cut-off reply may get eight times the token limit.
    assert comparison["spent"]["prompt_tokens"] > 300
