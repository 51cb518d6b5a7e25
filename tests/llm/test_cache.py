import errno
import hashlib
import itertools
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from msgspec.structs import replace

from ctwm_gym.agents import ModelClient, ModelError
from ctwm_gym.errors import InputError
from ctwm_gym.experiments import load_run
from ctwm_gym.meter import EpisodeMeter
from tests.model_server import QUOTA, RATE_LIMIT, ModelServer, make_completion

FORMAT_1 = Path(__file__).parents[1] / "experiments" / "replies_v1"
FORMAT_2 = FORMAT_1.with_name("format_2")


@pytest.fixture
def send_prompt(server, tmp_path):
    def send_prompt(text="hello", key=(0,), max_tokens=9, **settings):
        client = ModelClient(**{"model": "m", "base_url": server.base_url, "cache": tmp_path} | settings)
        return client.complete([{"role": "user", "content": text}], max_tokens=max_tokens, key=key)

    return send_prompt


@pytest.fixture
def no_transport(monkeypatch):
    """The address in a stored cache is only a part of its keys. Nothing may be sent to it."""
    monkeypatch.setattr("ctwm_gym.llm.transport.Transport.send", lambda *_: pytest.fail("A request was sent."))


def test_a_cached_call_keeps_its_usage_and_needs_no_server(server, send_prompt):
    server.script(make_completion("so far", {"prompt_tokens": 7, "completion_tokens": 9}, "length"))
    billed = send_prompt()
    server.stop()
    assert send_prompt() == ("so far", (replace(billed.calls[0], from_cache=True),), True)


@pytest.mark.parametrize(
    "change",
    [
        {"text": "bye"},
        {"key": (1,)},
        {"key": None},
        {"max_tokens": 10},
        {"model": "n"},
        {"temperature": 1},
        {"extra_body": {"top_p": 0.5}},
    ],
)
def test_another_request_is_not_answered_from_the_cache(send_prompt, change):
    send_prompt()
    assert not send_prompt(**change).calls[0].from_cache


def test_another_server_is_not_answered_from_the_cache(send_prompt):
    send_prompt()
    with ModelServer("other") as other:
        assert send_prompt(base_url=other.base_url).text == "other"


def test_a_failure_is_not_cached(server, send_prompt):
    server.script(QUOTA, "now")
    with pytest.raises(ModelError):
        send_prompt()
    assert send_prompt().text == "now"


@pytest.mark.parametrize("corrupt_content", [b"", b'{"version": 1, "call": {"rep', b"\xff\x00", b"[]"])
def test_corrupt_entry_is_requested_again(send_prompt, tmp_path, corrupt_content):
    send_prompt()
    next(tmp_path.rglob("*.json")).write_bytes(corrupt_content)
    assert [send_prompt().calls[0].from_cache for _ in range(2)] == [False, True]


def test_newer_format_is_rejected_and_unchanged(send_prompt, tmp_path):
    send_prompt()
    path = next(tmp_path.rglob("*.json"))
    path.write_text('{"version": 2}')
    with pytest.raises(InputError, match=r"format 2.*Upgrade"):
        send_prompt()
    assert json.loads(path.read_text()) == {"version": 2}


def test_a_full_disk_stops_the_run_and_still_reports_the_billed_call(send_prompt, monkeypatch):
    def raise_disk_full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", raise_disk_full)
    with pytest.raises(ModelError, match="No space left") as raised:
        send_prompt()
    assert raised.value.calls[0].prompt_tokens == 1


CLIENT_SCRIPT = """
import sys
from ctwm_gym.agents import ModelClient
client = ModelClient("m", base_url=sys.argv[1], cache=sys.argv[2])
print(flush=True)
input()
print(client.ask("hello", max_tokens=9))
"""


def test_one_request_is_made_for_a_key_across_threads_and_processes(server, send_prompt, tmp_path):
    numbers = itertools.count()
    server.reply, server.delay = (lambda request: f"reply {next(numbers)}"), 1.0
    command = [sys.executable, "-c", CLIENT_SCRIPT, server.base_url, tmp_path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as other:
        other.stdout.readline()
        with ThreadPoolExecutor(8) as pool:
            texts = pool.map(lambda _: send_prompt(key=()).text, range(8))
            assert {other.communicate("\n")[0].strip(), *texts} == {"reply 0"}
    assert len(server.requests) == 1
    assert not list(tmp_path.rglob("*.lock"))


@pytest.mark.parametrize("empty", [make_completion(None), " \n", "<think>Hm.</think>"])
def test_an_empty_reply_is_not_cached(server, send_prompt, empty):
    server.script(empty, "now")
    send_prompt()
    assert send_prompt().text == "now"


@pytest.mark.usefixtures("no_transport")
def test_a_cache_that_release_0_1_wrote_answers_the_request_that_filled_it():
    with EpisodeMeter(mode="replay"):
        client = ModelClient("m", base_url="http://127.0.0.1:8000/v1", cache=FORMAT_1)
        reply = client.complete([{"role": "user", "content": "hello"}], max_tokens=9, key=(0, 1))
    (call,) = reply.calls
    assert (reply.text, reply.cut_off, call.from_cache) == ("Action: a0 é", True, True)
    assert (call.prompt_tokens, call.completion_tokens, call.cached_tokens, call.reasoning_tokens) == (7, 9, 2, 3)


def test_a_cached_reply_counts_every_request_that_was_billed_for_it(server, send_prompt):
    server.script(
        RATE_LIMIT, make_completion(None, {"prompt_tokens": 1, "completion_tokens": 9}, "length"), "two words"
    )
    assert [[call.completion_tokens for call in send_prompt().calls] for _ in range(2)] == [[None, 9, 2], [9, 2]]


@pytest.mark.parametrize("suffix", [[], ["described"], ["run-id"], ["described", "run-id"]])
def test_each_kind_of_key_of_release_0_2_is_found(server, tmp_path, suffix):
    def write_entry(key, entry):
        digest = hashlib.sha256(json.dumps(key).encode()).hexdigest()
        (tmp_path / digest[:2]).mkdir(exist_ok=True)
        (tmp_path / digest[:2] / f"{digest[2:]}.json").write_text(json.dumps({"version": 1} | entry))

    write_entry([server.base_url, "m", [], 512, 0.0, {}, [0], *suffix], {"call": {"reply": "old"}, "cut_off": False})
    if "described" in suffix:
        write_entry(["identity", server.base_url, "m"], {"identity": ["described", False]})
    with EpisodeMeter(cache=tmp_path, cache_scope="run-id"):
        assert ModelClient("m", base_url=server.base_url).complete([], key=(0,)).text == "old"


@pytest.mark.usefixtures("no_transport")
def test_a_cache_that_release_0_2_wrote_answers_the_requests_of_its_run():
    run = load_run(FORMAT_2 / "model")
    (episode,) = run.select(memory="ctwm")
    step = next(run.steps(episode))
    with EpisodeMeter(mode="replay"):
        client = ModelClient("mock", base_url=run.plan.model.options["base_url"], cache=FORMAT_2 / "replies")
        reply = client.complete(step.decision.calls[0].messages, max_tokens=256, key=(0, step.percept.world, 0, 0))
    assert reply.text == step.decision.calls[0].reply
