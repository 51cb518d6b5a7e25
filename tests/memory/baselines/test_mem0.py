"""The real mem0, with a toy embedder and a scripted server."""

import json
import os
import subprocess
import sys
import zlib
from importlib.util import find_spec
from pathlib import Path

import pytest

from ctwm_gym.agents import ModelClient
from ctwm_gym.errors import InputError
from ctwm_gym.llm.errors import ContextOverflowError
from ctwm_gym.memory import make_policy
from ctwm_gym.memory.baselines import mem0
from ctwm_gym.meter import use_model
from ctwm_gym.wrappers import check_memory
from tests.memory.baselines.test_model_backed import recall_conversation
from tests.model_server import OVERFLOW, ModelServer, get_prompt

pytestmark = pytest.mark.skipif(find_spec("mem0") is None, reason="install the mem0 extra")
SESSIONS = [["My parrot is green", "The train was late"], ["I cook on Sundays"]]
EXTRACTED = json.dumps({"memory": [{"text": "Has a green parrot"}]})

AUDITED_SCRIPT = """
import json, os, sys, types
from ctwm_gym.agents import ModelClient
from ctwm_gym.memory import make_policy
from ctwm_gym.meter import use_model
from tests.memory.baselines.test_mem0 import SESSIONS, embed_bag_of_words, recall_conversation
from tests.model_server import get_refusing_url

url, port = sys.argv[1], int(sys.argv[2])
blocked, written = [], []

def watch(event, arguments):
    if event in ("socket.connect", "socket.sendto", "socket.getaddrinfo", "socket.gethostbyname"):
        address = arguments[:2] if event.startswith("socket.get") else arguments[1]
        if tuple(address[:2]) != ("127.0.0.1", port):
            blocked.append(str(address))
            raise OSError("blocked")
    elif event in ("os.mkdir", "sqlite3.connect") or (event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)):
        written.append(str(arguments[0]))

# Stand-ins for two libraries with which mem0 would download a model.
def download(*_, **__):
    blocked.append("download")
    raise OSError("blocked")

sys.modules["fastembed"] = types.SimpleNamespace(SparseTextEmbedding=download)
sys.modules["spacy"] = types.SimpleNamespace(util=types.SimpleNamespace(is_package=download))
sys.addaudithook(watch)
with use_model(ModelClient("m", base_url=url)):
    policy = make_policy("mem0", embedder=embed_bag_of_words)
    text = recall_conversation(policy, SESSIONS, "green parrot", 100).text
    policy.close()
import mem0.memory.telemetry as telemetry
report = {"text": text, "blocked": list(blocked), "written": written, "telemetry": telemetry.MEM0_TELEMETRY}
try:  # The watch itself must work.
    import socket
    socket.create_connection(("127.0.0.1", int(get_refusing_url().split(":")[2][:-3])))
except OSError:
    print(json.dumps(report | {"watches": len(blocked) > len(report["blocked"])}))
"""


def embed_bag_of_words(texts):
    vectors = [[0.01] * 64 for _ in texts]
    for vector, text in zip(vectors, texts, strict=True):
        for word in text.lower().split():
            vector[zlib.crc32(word.encode()) % 64] += 1
    return vectors


def test_without_inference_it_needs_no_model_and_shows_the_turns_themselves():
    policy = make_policy("mem0", embedder=embed_bag_of_words, infer=False)
    (record,) = recall_conversation(policy, SESSIONS, "which parrot is green", 17).shown
    assert (record.fact.text, record.inferred) == ("My parrot is green", False)
    assert "parrot" not in recall_conversation(policy, [["Nothing of birds"]], "which parrot is green", 100).text
    check_memory("mem0", embedder=embed_bag_of_words, infer=False, steps=15)


def test_extracted_facts_are_dated_and_inferred_and_errors_keep_their_type():
    with ModelServer(EXTRACTED) as server, use_model(ModelClient("m", base_url=server.base_url)):
        policy = make_policy("mem0", embedder=embed_bag_of_words)
        assert (
            recall_conversation(policy, SESSIONS, "green parrot", 100).text
            == "\n#memory\n(2024-01-01) Has a green parrot?"
        )
        assert "(2024-01-02) user: I cook" in get_prompt(server.requests[-1])
        server.reply = OVERFLOW
        with pytest.raises(ContextOverflowError):
            recall_conversation(policy, SESSIONS, "green parrot", 100)


def test_keyword_search_finds_what_the_embedder_cannot(tmp_path):
    with pytest.raises(InputError, match="must be a directory"):
        make_policy("mem0", embedder=embed_bag_of_words, infer=False, keywords=tmp_path)
    (tmp_path / "english.txt").write_text("the\nwas\n")
    policy = make_policy("mem0", embedder=lambda texts: [[1, 1]] * len(texts), infer=False, keywords=tmp_path)
    for word in ("parrot", "train", "cook"):
        assert word in recall_conversation(policy, SESSIONS, word, 20).text


def test_embedder_is_required():
    with pytest.raises(InputError, match="needs an embedder"):
        make_policy("mem0", infer=False)


def test_a_mem0_whose_telemetry_is_already_on_is_rejected(monkeypatch):
    make_policy("mem0", embedder=embed_bag_of_words, infer=False)
    monkeypatch.setattr("mem0.memory.telemetry.MEM0_TELEMETRY", True)
    with pytest.raises(InputError, match="telemetry on"):
        mem0._import_mem0.__wrapped__()


def test_mem0_connects_only_to_the_given_server_and_leaves_no_file(tmp_path):
    home, temporary = tmp_path / "home", tmp_path / "tmp"
    home.mkdir()
    temporary.mkdir()
    settings = {"HOME": home, "TMPDIR": temporary, "CTWM_GYM_CACHE": home, "PYTHONPATH": Path(__file__).parents[3]}
    settings |= {"MEM0_TELEMETRY": True, "OPENROUTER_API_KEY": "unused", "PYTHONDONTWRITEBYTECODE": 1}
    settings["NUMBA_DISABLE_JIT"] = 1  # Otherwise a first run writes compiled code next to the package.
    with ModelServer(EXTRACTED) as server:
        process = subprocess.run(
            [sys.executable, "-c", AUDITED_SCRIPT, server.base_url, str(server.port)],
            env=os.environ | {name: str(value) for name, value in settings.items()},
            cwd=home,
            capture_output=True,
            text=True,
        )
    assert process.returncode == 0, process.stderr
    report = json.loads(process.stdout)
    assert report["watches"] and "green parrot" in report["text"]
    assert report["blocked"] == [] and report["telemetry"] is False
    files = [path for path in report["written"] if path not in (":memory:", os.devnull) and not path.isdigit()]
    assert files and all(path.startswith(str(temporary)) for path in files)
    assert not [*home.iterdir(), *temporary.iterdir()]


def test_extraction_requests_json_and_has_the_date_of_the_step():
    with ModelServer(EXTRACTED) as server, use_model(ModelClient("m", base_url=server.base_url)):
        recall_conversation(make_policy("mem0", embedder=embed_bag_of_words), SESSIONS, "green parrot", 100)
    # The client may repeat a long request, padded, to check for truncation.
    for request, day in [(server.requests[0], "2024-01-01"), (server.requests[-1], "2024-01-02")]:
        assert request["response_format"] == {"type": "json_object"}
        assert f"## Observation Date\n{day}\n\n## Current Date\n{day}" in request["messages"][-1]["content"]
