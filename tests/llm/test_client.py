import threading
import time
from concurrent.futures import ThreadPoolExecutor
from email.utils import formatdate

import pytest

from ctwm_gym.agents import (
    ContentFilterError,
    ContextOverflowError,
    ModelClient,
    ModelError,
    ModelKeyError,
    QuotaError,
    RequestError,
    ServerError,
    SpendingCapError,
)
from ctwm_gym.errors import InputError
from ctwm_gym.experiments import Spent
from ctwm_gym.tokens import estimate_tokens
from tests.model_server import (
    CONTENT_FILTER,
    DROP,
    HANG,
    KEEP_ALIVE,
    OVERFLOW,
    QUOTA,
    RATE_LIMIT,
    SERVER_ERROR,
    Response,
    count_usage,
    get_prompt,
    get_refusing_url,
    make_completion,
    make_error,
)


def send_prompt(server, text="two words", **settings):
    return ModelClient("m", base_url=server.base_url, **settings).complete([{"role": "user", "content": text}])


def get_counts(call):
    return call.prompt_tokens, call.completion_tokens, call.cached_tokens, call.reasoning_tokens


@pytest.mark.parametrize(
    ("usage", "expected"),
    [
        (
            {
                "prompt_tokens": 90,
                "completion_tokens": 30,
                "prompt_tokens_details": {"cached_tokens": 0},
                "completion_tokens_details": {"reasoning_tokens": 12},
            },
            (90, 30, 0, 12),
        ),
        ({"prompt_tokens": 9, "completion_tokens": 0, "prompt_tokens_details": None}, (9, 0, None, None)),
        ({"prompt_tokens": 0, "completion_tokens": 0}, (None,) * 4),
        ({"prompt_tokens": "9", "completion_tokens": -1}, (None,) * 4),
        ({"prompt_tokens": 9, "completion_tokens": 2, "total_tokens": 11}, (9, 2, None, None)),
        ({"prompt_tokens": 9, "completion_tokens": 2, "total_tokens": 511}, (9, 502, None, 500)),
        ({"prompt_tokens": 9, "total_tokens": 511}, (9, 502, None, None)),
        (
            {"prompt_tokens": 9, "completion_tokens": 2, "completion_tokens_details": {"reasoning_tokens": 500}},
            (9, 502, None, 500),
        ),
        ({"prompt_tokens": 9, "completion_tokens": 20, "reasoning_tokens": 5, "total_tokens": 34}, (9, 25, None, 5)),
        (None, (None,) * 4),
        ("none", (None,) * 4),
    ],
)
def test_counts_are_the_servers_own_or_none(server, usage, expected):
    server.script(make_completion("yes", usage))
    reply = send_prompt(server)
    assert (reply.text, get_counts(reply.calls[0])) == ("yes", expected)


@pytest.mark.parametrize(
    ("content", "text"),
    [(None, ""), ([{"type": "text", "text": "a"}, {"type": "thinking"}], "a"), ("half \ud83d", "half ?")],
)
def test_nonstandard_content_is_converted_to_text(server, content, text):
    server.script(make_completion(content))
    assert send_prompt(server).text == text


def test_any_prompt_can_be_sent(server):
    send_prompt(server, "日本 \x00 \ud83d")
    assert get_prompt(server.requests[0]) == "日本 \x00 ?"


@pytest.mark.parametrize(
    ("response", "error_type", "pattern"),
    [
        (QUOTA, QuotaError, "Add credit"),
        (make_error(429, "No.", "project_spend_limit_exceeded"), QuotaError, "Add credit"),
        (make_error(429, "No.", "organization_usage_limit_exceeded"), QuotaError, "Add credit"),
        (make_error(429, "No.", "credit_balance_exhausted"), QuotaError, "Add credit"),
        (make_error(402, "Pay."), QuotaError, "Add credit"),
        (make_error(200, "Pay.", 402), QuotaError, "Add credit"),
        (make_error(401, "Who?"), ModelKeyError, "OPENAI_API_KEY"),
        (make_error(404, "No model m."), ModelError, "No model m"),
        (Response("<html>Sign in</html>"), ServerError, "ends in /v1"),
        (make_error(429, "Tomorrow.", headers={"Retry-After": "86400"}), ServerError, "Run again later"),
        (OVERFLOW, ContextOverflowError, "budget"),
        (make_error(400, "the request exceeds the available context size"), ContextOverflowError, "budget"),
        (make_error(500, "Context size has been exceeded."), ContextOverflowError, "budget"),
        (make_error(400, "This model's maximum context length is 4096 tokens."), ContextOverflowError, "4096"),
        (Response({"detail": "9031 tokens, at most 8192 (`--max-model-len`)"}, 400), ContextOverflowError, "8192"),
        (make_error(200, "prompt is too long: 9 tokens > 8", 400), ContextOverflowError, "budget"),
        (make_error(422, "`inputs` tokens + `max_new_tokens` must be <= 300"), ContextOverflowError, "300"),
        (make_error(400, "Kindly reduce the length of what you send."), ContextOverflowError, "budget"),
        (make_error(400, "This request exceeded model token limit: 9000"), ContextOverflowError, "budget"),
        (make_error(429, "Tokens per min: Limit 30000, Requested 41000."), RequestError, "a minute"),
        (Response({"choices": [{"finish_reason": "content_filter: OTHER"}]}), ContentFilterError, "filter"),
        (CONTENT_FILTER, ContentFilterError, "filter"),
        (make_completion(None, finish_reason="content_filter"), ContentFilterError, "filter"),
    ],
)
def test_a_permanent_error_is_not_retried(server, response, error_type, pattern):
    server.script(response)
    with pytest.raises(ModelError, match=pattern) as raised:
        send_prompt(server)
    assert type(raised.value) is error_type
    assert len(server.requests) == len(raised.value.calls) == 1
    assert raised.value.calls[0].error


@pytest.mark.parametrize(
    "failure",
    [
        RATE_LIMIT,
        SERVER_ERROR,
        DROP,
        Response("<html>Bad gateway</html>", 502),
        make_error(200, "Upstream failed.", 502),
        make_error(529, "Busy."),
        make_error(400, "Rate limit exceeded: too many input tokens this minute."),
        make_error(200, "Tokens per minute exceeded.", "rate_limit_exceeded"),
        make_error(403, "The model is temporarily unavailable."),
        make_error(500, "context deadline exceeded"),
        make_error(429, "Tokens per min: Limit 30000, Used 29000, Requested 4000."),
        make_completion("Action: go to", finish_reason="abort"),
        make_completion("Action: go to", finish_reason="insufficient_system_resource"),
        Response({"choices": None}),
        Response({"choices": []}),
        Response(None),
        Response('{"choices": [', headers={"Content-Type": "application/json"}),
    ],
)
def test_a_transient_failure_is_retried_and_reported(server, failure):
    server.script(failure, "fine")
    failed, answered = send_prompt(server).calls
    assert failed.error and get_counts(failed) == (None,) * 4
    assert answered.reply == "fine"


@pytest.mark.parametrize(("failure", "request_count"), [(SERVER_ERROR, 4), (RATE_LIMIT, 41), (DROP, 3), (HANG, 2)])
def test_retries_are_bounded(server, failure, request_count):
    server.reply = failure
    with pytest.raises(ServerError) as raised:
        send_prompt(server, timeout=0.2 if failure is HANG else 60)
    assert len(raised.value.calls) == request_count


def test_unreachable_server_is_not_retried(retry_delays):
    with pytest.raises(ServerError, match=r"127\.0\.0\.1.*cannot be reached.*Start the server") as raised:
        ModelClient("m", base_url=get_refusing_url()).complete([])
    assert (len(raised.value.calls), retry_delays) == (1, [])


def test_rate_limit_delay_is_retry_after_or_exponential_backoff(server, retry_delays):
    headers = [{}, {}, {"Retry-After": "soon"}, {"Retry-After": "7"}, {"retry-after-ms": "250"}]
    headers.append({"Retry-After": formatdate(time.time() + 100, usegmt=True)})
    server.script(*(make_error(429, "Slow down.", headers=each) for each in headers))
    send_prompt(server)
    for delay, minimum in zip(retry_delays[:5], [0.5, 1, 2, 7, 0.25], strict=True):
        assert minimum <= delay <= minimum * 1.25
    assert 60 < retry_delays[5] <= 125


def test_settings_that_a_reasoning_model_rejects_are_omitted_from_later_requests(server):
    def reply_as_reasoning_model(request):
        if "max_tokens" in request:
            return make_error(400, "Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens' instead.")
        return make_error(400, "Unsupported value: 'temperature' cannot be 0.") if "temperature" in request else "ok"

    server.reply = reply_as_reasoning_model
    client = ModelClient("m", base_url=server.base_url, extra_body={"reasoning_effort": "low"})
    assert [len(client.complete([], max_tokens=8).calls) for _ in range(2)] == [3, 1]
    assert server.requests[0]["max_tokens"] == 8
    assert server.requests[-1] == {
        "model": "m",
        "messages": [],
        "max_completion_tokens": 8200,
        "reasoning_effort": "low",
    }


def test_attempts_are_bounded_if_a_setting_is_always_rejected(server):
    server.reply = make_error(400, "max_tokens is not supported")
    with pytest.raises(ModelError, match="rejected"):
        send_prompt(server)
    assert len(server.requests) == 6


def test_32_threads_share_one_client_and_its_connections(server):
    barrier = threading.Barrier(32, timeout=60)

    def echo_prompt(request):
        barrier.wait()
        return get_prompt(request)

    server.reply = echo_prompt
    client = ModelClient("m", base_url=server.base_url)
    with ThreadPoolExecutor(32) as pool:
        texts = list(pool.map(lambda n: client.complete([{"role": "user", "content": f"{n}"}]).text, range(96)))
    assert texts == [f"{n}" for n in range(96)]
    assert server.peak_concurrency == 32
    assert len(server.connections) < 64


def test_meter_blocks_a_call_before_it_is_sent_and_gets_no_cached_call(server, tmp_path):
    class TwoCallMeter:
        def __init__(self):
            self.calls = []

        def before_call(self, messages, max_tokens):
            if len(self.calls) == 2:
                raise SpendingCapError("The cap is reached.")

        def after_call(self, call):
            self.calls.append(call)

    meter = TwoCallMeter()
    billed = send_prompt(server, meter=meter, cache=tmp_path)
    server.script(RATE_LIMIT)
    with pytest.raises(SpendingCapError) as raised:
        send_prompt(server, "another", meter=meter, cache=tmp_path)
    assert send_prompt(server, meter=meter, cache=tmp_path).text == billed.text
    assert meter.calls == [*billed.calls, *raised.value.calls]
    assert len(server.requests) == 2


@pytest.mark.parametrize("settings", [{"model": ""}, {"timeout": 0}, {"temperature": -1}])
def test_invalid_settings_are_named(settings):
    with pytest.raises(InputError, match=next(iter(settings))):
        ModelClient(**{"model": "m", "base_url": get_refusing_url()} | settings)


@pytest.mark.parametrize("message", [{"role": "user"}, {"role": "user", "content": [{"text": "Hello."}]}, "Hello."])
def test_message_without_text_content_is_rejected(server, message):
    with pytest.raises(InputError, match=r"messages\[0\] must have"):
        ModelClient("m", base_url=server.base_url).complete([message])


@pytest.mark.parametrize("reason", [None, "", "eos_token", "end_turn", "STOP", "stop_sequence", "tool_calls"])
def test_finish_reason_of_a_complete_reply_is_recognized(server, reason):
    server.script(make_completion("done", finish_reason=reason))
    assert send_prompt(server)[::2] == ("done", False)


@pytest.mark.parametrize(
    ("failure", "error_type"), [(make_error(403, "No."), ModelKeyError), (make_error(422, "No."), ModelError)]
)
def test_a_server_that_rejects_every_request_stops_the_run(server, failure, error_type):
    server.reply = failure
    with pytest.raises(ModelError, match=r"HTTP 4\d\d: No") as raised:
        send_prompt(server)
    assert type(raised.value) is error_type


@pytest.mark.parametrize("rejected", [{"temperature"}, {"max_tokens"}, {"system"}, {"temperature", "system"}])
def test_only_rejected_features_are_omitted_regardless_of_the_error_message(server, rejected):
    def get_features(request):
        return {*request, *(message["role"] for message in request["messages"])} - {"model", "messages", "user"}

    server.reply = lambda request: make_error(400, "Ungültig.") if get_features(request) & rejected else "ok"
    client = ModelClient("m", base_url=server.base_url)
    assert client.ask("Hello.", system="Rules.") == "ok"
    before = len(server.requests)
    client.ask("Hello.", system="Rules.")
    (last,) = server.requests[before:]
    assert get_features(last) - {"max_completion_tokens"} == {"temperature", "max_tokens", "system"} - rejected
    assert get_prompt(last).split() == ["Rules.", "Hello."]


def make_reasoning_model(partial_text, complete_text="<think>Hm.</think>Yes.", context=None):
    """Return a model that needs 1,000 tokens, and replies with `partial_text` under a lower limit."""

    def reply(request):
        limit = request.get("max_tokens")
        if context and limit and limit > context:
            return make_error(400, f"max_tokens is too large: the maximum context length is {context}.")
        return make_completion(partial_text, finish_reason="length") if limit and limit < 1000 else complete_text

    return reply


@pytest.mark.parametrize(
    "partial_text", [None, "<think>Hm", "[THINK]Hm", "<think>Hm.</think>Y", "Hm, with no opening marker"]
)
def test_the_limit_for_thinking_is_learned_once(server, partial_text):
    server.reply = make_reasoning_model(partial_text)
    client = ModelClient("m", base_url=server.base_url)
    replies = [client.complete([], max_tokens=256, usable=lambda text: False) for _ in range(20)]
    assert {(reply.text, reply.cut_off) for reply in replies} == {("<think>Hm.</think>Yes.", False)}
    assert len(server.requests) == 21


@pytest.mark.parametrize("extended_reply", [make_completion("on and on", finish_reason="length"), OVERFLOW])
def test_a_looping_model_gets_a_higher_limit_only_three_times(server, extended_reply):
    server.reply = make_completion("on and on", finish_reason="length")
    server.script(*[server.reply, extended_reply] * 3)
    client = ModelClient("m", base_url=server.base_url)
    for _ in range(5):
        assert client.complete([], max_tokens=10, usable=lambda text: False)[::2] == ("on and on", True)
    assert [request["max_tokens"] for request in server.requests] == [10, 80] * 3 + [10, 10]


def test_a_limit_above_the_context_is_no_overflow(server):
    server.reply = make_reasoning_model(None, context=4096)
    client = ModelClient("m", base_url=server.base_url)
    assert [client.ask("Well?") for _ in range(2)] == ["Yes.", "Yes."]
    assert [request.get("max_tokens") for request in server.requests] == [512, 8704, None, None]


def test_timed_out_call_is_charged_its_token_limit(server):
    server.script(HANG, RATE_LIMIT, "fine")
    assert [Spent.from_call(call).charged for call in send_prompt(server, timeout=0.5).calls] == [
        (2, 512),
        (0, 0),
        (2, 1),
    ]


def test_meter_bound_includes_reasoning_beyond_the_limit(server):
    class LimitRecorder(list):
        def before_call(self, messages, max_tokens):
            self.append(max_tokens)

        def after_call(self, call):
            pass

    server.reply = make_completion("ok", {"prompt_tokens": 1, "completion_tokens": 1, "total_tokens": 1011})
    client = ModelClient("m", base_url=server.base_url, meter=(limits := LimitRecorder()))
    for _ in range(2):
        client.complete([], max_tokens=10)
    assert limits == [10, 2010]


def test_the_limit_for_thinking_shrinks_to_fit_the_limit_of_tokens_a_minute(server):
    server.reply = make_reasoning_model(None)
    server.script(server.reply, make_error(413, "Tokens per minute: Limit 6000, Requested 8804"))
    assert ModelClient("m", base_url=server.base_url).ask("Well?") == "Yes."
    assert server.requests[-1]["max_tokens"] == 5900


@pytest.mark.parametrize(
    "failure",
    [
        make_error(400, "Your prompt was flagged by our safety system.", "invalid_prompt"),
        make_error(400, "内容有风险"),
        make_error(400, "We do not discuss a fever's temperature."),
        make_error(403, "This model requires moderation."),
        Response("", 400),
    ],
)
def test_rejected_prompt_raises_request_error_if_other_prompts_succeed(server, failure):
    server.reply = lambda request: failure if "forbidden" in get_prompt(request) else "fine"
    client = ModelClient("m", base_url=server.base_url)
    with pytest.raises(RequestError, match="It answers other requests") as raised:
        client.ask("forbidden", system="Rules.")
    assert all(call.error for call in raised.value.calls)
    assert len(raised.value.calls) == len(server.requests)
    assert client.ask("hello", system="Rules.") == "fine"
    assert (server.requests[-1]["temperature"], len(server.requests[-1]["messages"])) == (0, 2)


@pytest.mark.parametrize(
    "failure", [RATE_LIMIT, make_error(529, "Busy."), make_error(503, "Busy."), SERVER_ERROR, DROP, HANG]
)
def test_outage_of_only_long_prompts_raises_server_error(server, failure):
    server.reply = lambda request: failure if "long" in get_prompt(request) else "fine"
    with pytest.raises(ServerError):
        send_prompt(server, "long", timeout=0.2 if failure is HANG else 60)


@pytest.mark.parametrize("script", [[make_error(400, "No.")], [make_completion("on and on", finish_reason="length")]])
def test_an_outage_during_a_follow_up_request_is_still_an_outage(server, script):
    server.script(*script)
    server.reply = SERVER_ERROR
    with pytest.raises(ServerError):
        ModelClient("m", base_url=server.base_url).complete([], usable=lambda text: False)


def test_a_template_that_raises_on_a_system_role_gets_none(server):
    template_error = make_error(500, "System role not supported")
    server.reply = lambda request: template_error if request["messages"][0]["role"] == "system" else "ok"
    assert ModelClient("m", base_url=server.base_url).ask("Hello.", system="Rules.") == "ok"


@pytest.mark.parametrize(
    "text", ["I walked home. " * 3500, "s12 a0>s45;" * 2400, "我今天早上去公园散步。" * 1300], ids=len
)
@pytest.mark.parametrize("limit", [1026, 8000])
def test_a_silently_truncated_prompt_is_an_overflow(server, text, limit):
    server.reply = lambda request: make_completion(
        "ok", {"prompt_tokens": min(estimate_tokens(get_prompt(request)), limit)}
    )
    client = ModelClient("m", base_url=server.base_url)
    for _ in range(2):
        with pytest.raises(ContextOverflowError, match=f"read {limit:,} tokens"):
            client.ask(text)
    assert len(server.requests) == 3
    assert client.ask(text[:400]) == "ok"


def test_an_efficient_tokenizer_is_checked_once_and_is_no_overflow(server):
    server.reply = lambda request: make_completion("ok", count_usage(request, "ok"))
    client = ModelClient("m", base_url=server.base_url)
    replies = [client.complete([{"role": "user", "content": "s12>a0>s45 " * size}]) for size in (2000, 3000)]
    assert [(reply.text, len(reply.calls)) for reply in replies] == [("ok", 1)] * 2
    assert len(server.requests) == 3


def test_keep_alive_whitespace_does_not_extend_the_timeout(server):
    server.reply = KEEP_ALIVE
    with pytest.raises(ServerError, match="timed out"):
        send_prompt(server, timeout=0.2)


def test_a_response_format_is_sent_and_has_its_own_cached_reply(server, tmp_path):
    server.reply = lambda request: str(request.get("response_format"))
    client = ModelClient("m", base_url=server.base_url, cache=tmp_path)
    texts = [client.complete([], response_format=each).text for each in (None, {"type": "json_object"})]
    assert texts == ["None", "{'type': 'json_object'}"]
