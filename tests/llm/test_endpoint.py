import copy
import logging
import pickle
import traceback
from base64 import b64encode

import pytest

from ctwm_gym.agents import ModelClient, ModelError, ModelKeyError, ReActAgent, server_address
from ctwm_gym.errors import InputError
from tests.model_server import Response, get_refusing_url, make_error

KEY = "made-up-key-4711"


def add_login(url):
    return url.replace("//", f"//ann:{KEY}@")


def test_no_key_for_openai_stops_before_any_request(monkeypatch):
    monkeypatch.setattr("ctwm_gym.llm.endpoint._OPENAI_URL", get_refusing_url())
    with pytest.raises(ModelKeyError, match="Set OPENAI_API_KEY"):
        ReActAgent("gpt-4o-mini")


def test_a_local_server_needs_no_key(server, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "")
    server.reply = "ok"
    assert ModelClient("m", base_url=server.base_url).complete([]).text == "ok"


@pytest.mark.parametrize("variable", ["OPENAI_BASE_URL", "OPENAI_API_BASE"])
def test_either_variable_names_the_server(monkeypatch, variable):
    monkeypatch.setenv(variable, add_login(get_refusing_url()) + "/")
    assert server_address() == get_refusing_url()


@pytest.mark.parametrize("source", ["argument", "environment", "url"])
def test_a_key_reaches_the_server_and_nothing_else(server, source, monkeypatch, caplog, tmp_path):
    caplog.set_level(logging.DEBUG)
    if source == "environment":
        monkeypatch.setenv("OPENAI_API_KEY", f"{KEY}\n")
        monkeypatch.setenv("OPENAI_BASE_URL", server.base_url)
    url = add_login(server.base_url) if source == "url" else server.base_url
    client = ModelClient("m", base_url=url, api_key=KEY if source == "argument" else None, cache=tmp_path)
    login = b64encode(f"ann:{KEY}".encode()).decode()
    header = f"Basic {login}" if source == "url" else f"Bearer {KEY}"
    server.script(
        Response(f"<p>{'x ' * 135}{KEY}</p>", 500),
        f"You sent {header}",
        make_error(401, f"Wrong key {KEY} in {header}, or sk-proj-****4711."),
    )
    reply = client.complete([])
    with pytest.raises(ModelKeyError, match="Wrong key") as raised:
        client.complete([], key=None)
    assert server.headers[0].get_all("Authorization") == [header]
    assert raised.value.__context__ is None
    stored = [path.read_text() for path in tmp_path.rglob("*.json")]
    assert stored
    outputs = [reply, raised.value.calls, traceback.format_exception(raised.value), client, vars(client), stored]
    all_output = repr([outputs, caplog.text, pickle.dumps(ReActAgent(client)), pickle.dumps(raised.value)])
    for secret in ("made-up", "****4711", login):
        assert secret not in all_output


def test_placeholder_key_does_not_change_replies(server):
    server.reply = "The box is EMPTY"
    assert ModelClient("m", base_url=server.base_url, api_key="EMPTY").complete([]).text == server.reply


@pytest.mark.parametrize(
    "url",
    [
        f"127.0.0.1:1/{KEY}",
        f"http://ann:{KEY}/x@127.0.0.1/v1",
        f"http://ann:12/{KEY}@127.0.0.1/v1",
        f"http://127.0.0.1/v1?api_key={KEY}",
        f"http://[{KEY}/v1",
        f"http://127.0.0.1/v 1/{KEY}",
    ],
)
def test_invalid_url_is_rejected_and_not_echoed(url):
    with pytest.raises(InputError, match="base_url") as raised:
        server_address(url)
    assert KEY not in "".join(traceback.format_exception(raised.value))


@pytest.mark.parametrize("key", [f"{KEY}\nmore", f"“{KEY}”"])
def test_malformed_key_is_rejected_and_not_echoed(key):
    with pytest.raises(ModelKeyError, match="Copy it again") as raised:
        ModelClient("m", base_url=get_refusing_url(), api_key=key)
    assert KEY not in str(raised.value)


def test_an_api_version_is_sent_after_the_path(server):
    server.reply = "ok"
    ModelClient("m", base_url=f"{server.base_url}?api-version=2024-10-21").complete([])
    assert server.paths == ["/v1/chat/completions?api-version=2024-10-21"]


def test_a_pickled_client_takes_its_key_from_the_environment_and_a_copy_keeps_its_own(server, monkeypatch):
    server.reply = "ok"
    client = ModelClient("m", base_url=server.base_url, api_key=KEY, temperature=0.5)
    client.complete([])
    monkeypatch.setenv("OPENAI_API_KEY", "the-workers-key")
    monkeypatch.setenv("OPENAI_BASE_URL", server.base_url)
    pickle.loads(pickle.dumps(client)).complete([])
    copy.deepcopy(client).complete([])
    sent = [headers["Authorization"] for headers in server.headers]
    assert sent == [f"Bearer {key}" for key in (KEY, "the-workers-key", KEY)]
    assert server.requests[1] == server.requests[0]


def test_a_stored_address_gets_its_login_back_from_the_environment(server, monkeypatch):
    server.reply = "ok"
    for url in (server.base_url, get_refusing_url()):
        monkeypatch.setenv("OPENAI_BASE_URL", add_login(url))
        ModelClient("m", base_url=server.base_url).complete([])
    assert [headers.get("Authorization", "")[:5] for headers in server.headers] == ["Basic", ""]


def test_an_error_keeps_its_calls_across_processes():
    with pytest.raises(ModelError) as raised:
        ModelClient("m", base_url=get_refusing_url()).complete([])
    assert pickle.loads(pickle.dumps(raised.value)).calls == raised.value.calls != ()


def test_key_in_extra_body_is_sent_and_never_stored(server):
    server.reply = f"You sent {KEY}"
    extra = {"provider": {"api_key": KEY}, "eos_token": "<end of it>"}
    client = ModelClient("m", base_url=server.base_url, extra_body=extra)
    assert client.ask("Hello.") == "You sent [hidden]"
    assert server.requests[0]["provider"] == {"api_key": KEY}
    assert pickle.loads(pickle.dumps(client)).extra_body == {"provider": {}, "eos_token": "<end of it>"}


def test_key_in_a_list_of_extra_body_is_never_stored(server):
    server.reply = f"You sent {KEY}"
    client = ModelClient("m", base_url=server.base_url, extra_body={"fallbacks": [{"model": "n", "api_key": KEY}]})
    assert client.ask("Hello.") == "You sent [hidden]"
    assert pickle.loads(pickle.dumps(client)).extra_body == {"fallbacks": [{"model": "n"}]}


@pytest.mark.parametrize("is_configured", [True, False])
def test_environment_credentials_go_only_to_the_configured_server(server, monkeypatch, is_configured):
    server.reply = "ok"
    monkeypatch.setenv("OPENAI_BASE_URL", server.base_url if is_configured else get_refusing_url())
    for name in ("API_KEY", "ORG_ID", "PROJECT_ID"):
        monkeypatch.setenv(f"OPENAI_{name}", "ambient")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "X-One: ambient\nX-Two: ambient")
    ModelClient("m", base_url=server.base_url).complete([])
    received = {name.lower() for name, value in server.headers[0].items() if "ambient" in value}
    expected = {"authorization", "openai-organization", "openai-project", "x-one", "x-two"}
    assert received == (expected if is_configured else set())


def test_the_key_for_openai_goes_to_no_other_server(server, monkeypatch):
    server.reply = "ok"
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    ModelClient("m", base_url=server.base_url).complete([])
    assert "Authorization" not in server.headers[0]
