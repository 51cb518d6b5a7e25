"""The chat examples run against a server that rejects invalid sequences."""

import os
import subprocess
import sys
from importlib.metadata import distributions
from pathlib import Path

import httpx2
import pytest

from ctwm_gym.tokens import estimate_tokens
from tests.chat.strict_server import make_completion, make_handler
from tests.loopback import serve_handler

EXAMPLE_DIRECTORY = Path(__file__).parents[2] / "examples"
USER = {"role": "user", "content": "Start."}
CALL = make_completion(1)["choices"][0]["message"]
RESULT = {"role": "tool", "tool_call_id": "call00001", "content": "ok"}


@pytest.mark.parametrize(
    ("example", "package"), [("openai", "openai"), ("langchain", "langchain-openai"), ("agents_sdk", "openai-agents")]
)
def test_example_sends_valid_compacted_requests(example, package, tmp_path):
    if not any(distributions(name=package)):
        pytest.skip(f"{package} is not installed")
    requests = []
    with serve_handler(make_handler(requests)) as address:
        # The repository's own `agents` directory must not shadow the SDK, so the example finds only `ctwm_gym`.
        (tmp_path / "ctwm_gym").symlink_to(EXAMPLE_DIRECTORY.parent / "ctwm_gym")
        environment = {key: value for key, value in os.environ.items() if not key.startswith(("OPENAI_", "LANG"))}
        environment |= {
            "PYTHONPATH": str(tmp_path),
            "OPENAI_BASE_URL": address,
            "OPENAI_API_BASE": address,
            "OPENAI_API_KEY": "unused",
            "OPENAI_AGENTS_DISABLE_TRACING": "1",
            "LANGSMITH_TRACING": "false",
        }
        command = [sys.executable, EXAMPLE_DIRECTORY / f"chat_{example}.py"]
        process = subprocess.run(command, env=environment, capture_output=True, text=True, check=False, timeout=300)
    assert process.stdout == "Finished.\n", process.stderr
    assert len(requests) == 13
    assert any("recall_history" in str(messages) for messages in requests)
    for messages in requests:
        assert "Read pages 1 to 12" in str(messages[0]["content"])
        assert sum(estimate_tokens(message.get("content") or "") for message in messages[:-2]) <= 4096


@pytest.mark.parametrize("messages", [[USER, RESULT], [USER, CALL], [CALL, RESULT], [USER, CALL, RESULT, USER]])
def test_server_rejects_invalid_sequences(messages):
    with serve_handler(make_handler([])) as address:
        assert httpx2.post(address, json={"model": "test", "messages": messages}).status_code == 400
