"""One conversation gives the same messages in every format."""

import json

import pytest

from ctwm_gym.chat.conversations import parse_conversations
from ctwm_gym.chat.formats import parse_message
from ctwm_gym.errors import InputError

ARGUMENTS = {"id": "P1"}
CALL = {"name": "get", "arguments": ARGUMENTS}
CALL_JSON = json.dumps(CALL)
QUESTION = {"role": "user", "content": "Where?"}
EXPECTED = [("user", "Where?"), ("assistant", 'Wait.\nget({"id":"P1"})'), ("tool", "Here.")]
TEXT = {"type": "text", "text": "Wait."}
TOOL_USE = {"type": "tool_use", "id": "c", "name": "get", "input": ARGUMENTS}
TOOL_RESULT = {"type": "tool_result", "tool_use_id": "c", "content": [{"type": "text", "text": "Here."}]}
OPENAI_CALL = {"id": "c", "type": "function", "function": {"name": "get", "arguments": json.dumps(ARGUMENTS)}}
LANGCHAIN = [
    ("Human", {"content": "Where?"}),
    ("AI", {"content": [TEXT, TOOL_USE], "tool_calls": [{"name": "get", "args": ARGUMENTS, "id": "c"}]}),
    ("Tool", {"content": "Here.", "tool_call_id": "c"}),
]
RESPONSES = [
    {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "Where?"}]},
    {"type": "reasoning", "summary": []},
    {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Wait."}]},
    {"type": "function_call", "id": "fc", "call_id": "c", **OPENAI_CALL["function"]},
    {"type": "function_call_output", "call_id": "c", "output": "Here."},
]
SHAREGPT = [("human", "Where?"), ("gpt", "Wait."), ("function_call", CALL_JSON), ("observation", "Here.")]
RECORDS = {
    "openai": [
        QUESTION,
        {"role": "assistant", "content": "Wait.", "tool_calls": [OPENAI_CALL]},
        {"role": "tool", "tool_call_id": "c", "content": "Here."},
    ],
    "anthropic": [
        QUESTION,
        {"role": "assistant", "content": [{"type": "thinking", "thinking": "Hm."}, TEXT, TOOL_USE]},
        {"role": "user", "content": [TOOL_RESULT]},
    ],
    "anthropic-server-tool": [
        QUESTION,
        {
            "role": "assistant",
            "content": [TEXT, TOOL_USE | {"type": "mcp_tool_use"}, TOOL_RESULT | {"type": "mcp_tool_result"}],
        },
    ],
    "responses": {"model": "m", "input": RESPONSES},
    "responses-hosted-tool": [*RESPONSES[:3], {"type": "mcp_call", "id": "c", "output": "Here.", **CALL}],
    "codex": [
        {"type": "session_meta", "payload": {}},
        *({"type": "response_item", "payload": item} for item in [{"type": "ghost_snapshot"}, *RESPONSES]),
    ],
    "langchain-model-dump": [{"type": name.lower(), **fields} for name, fields in LANGCHAIN],
    "langchain-messages-to-dict": [{"type": name.lower(), "data": fields} for name, fields in LANGCHAIN],
    "langchain-dumpd": [
        {"lc": 1, "type": "constructor", "id": ["langchain", "schema", "messages", f"{name}Message"], "kwargs": fields}
        for name, fields in LANGCHAIN
    ],
    "langchain-provider-fields": [
        ["human", "Where?"],
        {"type": "ai", "content": "Wait.", "additional_kwargs": {"tool_calls": [OPENAI_CALL]}},
        {"type": "tool", "content": "Here.", "tool_call_id": "c"},
    ],
    "sharegpt": {"conversations": [{"from": role, "value": text} for role, text in SHAREGPT]},
    "json-text": {"messages": json.dumps(RESPONSES)},
    "anthropic-compaction": [
        QUESTION,
        {"role": "assistant", "content": [{"type": "compaction", "content": "Earlier."}, TEXT, TOOL_USE]},
        {"role": "user", "content": [TOOL_RESULT]},
    ],
    "anthropic-batch": {"custom_id": "r", "params": {"messages": RESPONSES}},
    "langchain-hosted-tool": [
        QUESTION,
        {"type": "ai", "content": [TEXT, {"type": "mcp_call", "id": "c", "output": "Here.", **CALL}]},
    ],
    "langgraph-checkpoint": {"channel_values": {"messages": RESPONSES}},
    "prompt-and-completion": {"prompt": RESPONSES[:1], "completion": RESPONSES[1:]},
    "nested": {"simulations": [{"messages": RESPONSES}]},
    "atif": {
        "schema_version": "ATIF-v1.6",
        "steps": [
            {"source": "user", "message": "Where?"},
            {
                "source": "agent",
                "message": [TEXT],
                "tool_calls": [{"tool_call_id": "c", "function_name": "get", "arguments": ARGUMENTS}],
                "observation": {"results": [{"source_call_id": "c", "content": "Here."}]},
            },
        ],
    },
}


def parse_record(record):
    (conversation,) = parse_conversations(record)
    return [(message.role, str(message)) for message in conversation.messages]


@pytest.mark.parametrize("name", RECORDS)
def test_structured_formats(name):
    assert parse_record(RECORDS[name]) == EXPECTED
    *_, action, result = next(parse_conversations(RECORDS[name])).messages
    assert action.calls[0].id == result.call_id


@pytest.mark.parametrize("result", ["Here.", "<tool_response>\nHere.\n</tool_response>"])
@pytest.mark.parametrize(
    "text",
    [
        f"<tool_call>\n{CALL_JSON}\n</tool_call>",
        f"<tool_call>{CALL!r}",
        "<tool_call>\n<function=get>\n<parameter=id>\nP1\n</parameter>\n</function>\n</tool_call>",
        "<tool_call>get\n<arg_key>id</arg_key>\n<arg_value>P1</arg_value>\n</tool_call>",
        '<function=get>{"id": "P1"}</function>',
        '<function_calls><invoke name="get"><parameter name="id">P1</parameter></invoke></function_calls>',
        """<functioncall> {"name": "get", "arguments": '{"id": "P1"}'} <|endoftext|>""",
        f"[TOOL_CALLS] [{CALL_JSON}]",
        'Action: get\nAction Input: {\n  "id": "P1"\n}',
        'Action:\n```json\n{"action": "get", "action_input": {"id": "P1"}}\n```',
        "<get>\n<id>P1</id>\n</get>",
    ],
)
def test_calls_in_text(text, result):
    messages = [QUESTION, {"role": "assistant", "content": f"Wait.\n{text}"}, {"role": "user", "content": result}]
    assert parse_record(messages) == EXPECTED


@pytest.mark.parametrize(
    "text",
    [
        '[TOOL_CALLS]get[ARGS]{"id": "P1"}[TOOL_CALLS]find[ARGS]{}',
        '[get(id="P1"), find()]',
        f"Use <tool_call> now.\n</think>\n<tool_call>{CALL_JSON}</tool_call><tool_call>find</tool_call>",
    ],
)
def test_parallel_calls_in_text(text):
    (conversation,) = parse_conversations([{"role": "assistant", "content": text}])
    assert list(map(str, conversation.messages[0].calls)) == ['get({"id":"P1"})', "find({})"]


REQUEST = {"model": "m", "messages": [QUESTION]}
COMPLETION = {"object": "chat.completion", "choices": [{"message": RECORDS["openai"][1]}]}


@pytest.mark.parametrize(
    "record",
    [
        {"request": json.dumps(REQUEST), "response": json.dumps(COMPLETION)},
        {"request": {"body": json.dumps(REQUEST)}, "response": {"status": 200, "body": json.dumps(COMPLETION)}},
        {"request": REQUEST, "response": json.dumps({"object": "response", "output": RESPONSES[1:4]})},
        {"request": REQUEST, "response": f"Wait.\n<tool_call>{CALL_JSON}</tool_call>"},
        {"request_body": REQUEST, "response_body": COMPLETION},
        {"inputs": REQUEST, "outputs": COMPLETION},
        {"inputs": {"messages": [[QUESTION]]}, "outputs": {"generations": [COMPLETION["choices"]]}},
    ],
)
def test_requests_with_responses(record):
    assert parse_record(record) == EXPECTED[:2]


@pytest.mark.parametrize("response", ['data: {"choices": []}\n\n', "event: ping\n", '{"error": {"code": 429}}'])
def test_a_stream_or_an_error_is_not_a_reply(response):
    assert parse_record({"request": REQUEST, "response": response}) == EXPECTED[:1]


@pytest.mark.parametrize("text", ['[{"type": "fruit"}]', '{"output": 4}', "4"])
def test_a_reply_in_json_stays_text(text):
    assert parse_record({"request": REQUEST, "response": text})[1:] == [("assistant", text)]


@pytest.mark.parametrize("fields", [{}, {"content": None}, {"reasoning_content": "Hm.", "tool_calls": []}])
def test_an_empty_reply_needs_no_content(fields):
    assert parse_record([{"role": "assistant", **fields}]) == [("assistant", "")]


@pytest.mark.parametrize(
    ("block", "expected"),
    [
        (TEXT | {"index": 0, "extras": {}}, "Wait."),
        (TEXT | {"name": None}, "Wait."),
        ({"type": "document", "title": "T", "source": {"type": "base64", "data": "AAAA"}}, ""),
        ({"type": "search_result", "title": "T", "source": "kb/1", "content": [TEXT]}, "T\nkb/1\nWait."),
        ({"type": "web_search_result", "title": "T", "url": "kb/1", "encrypted_content": "AAAA"}, "T\nkb/1"),
    ],
)
def test_blocks_in_a_result(block, expected):
    assert parse_message({"role": "tool", "content": ["Found:", block]})[0].text == f"Found:\n{expected}".strip()


def test_a_rollout_has_its_base_instructions_as_system_prompt():
    header = {"type": "session_meta", "payload": {"base_instructions": {"text": "Be brief."}}}
    assert parse_record([header, *RECORDS["codex"][1:]]) == [("system", "Be brief."), *EXPECTED]


def test_a_queued_prompt_is_a_user_message():
    reply = {"type": "assistant", "message": {"role": "assistant", "content": "Wait."}}
    queued = {"type": "attachment", "attachment": {"type": "queued_command", "prompt": "Where?"}}
    assert parse_record([reply, queued]) == [("assistant", "Wait."), ("user", "Where?")]


def test_a_code_block_is_a_call_only_if_most_actions_have_one():
    block, prose = ({"role": "assistant", "content": text} for text in ("Run:\n```bash\nls src\n```", "Done."))
    assert parse_record([block, prose])[0] == ("assistant", 'Run:\nbash("ls src")')
    assert parse_record([block, prose, prose])[0] == ("assistant", block["content"])


def test_markup_is_prose_in_a_conversation_with_structured_calls():
    reply = {"role": "assistant", "content": "It prints <tool_call>{ and stops."}
    assert parse_record([*RECORDS["openai"], reply])[-1] == ("assistant", reply["content"])


@pytest.mark.parametrize(
    ("fields", "format_name"),
    [
        ({"content": '<tool_call>{"name": "get", "arguments": {</tool_call>'}, "<tool_call> format"),
        ({"content": "[Find Parcel(id='P1')]"}, "Python list"),
        ({"content": "<|python_tag|>get.call(id='P1')"}, "Llama"),
        ({"content": [{"toolUse": {"name": "get"}}]}, "Bedrock"),
        ({"parts": [{"functionCall": {"name": "get"}}]}, "Gemini"),
        ({"content": [{"type": "tool-call", "toolCallId": "c"}]}, "Vercel"),
    ],
)
def test_a_call_that_cannot_be_parsed_names_its_format(fields, format_name):
    with pytest.raises(InputError, match=format_name):
        parse_record([QUESTION, {"role": "assistant", **fields}])


@pytest.mark.parametrize("value", [[{"type": "file", "name": "a"}], [{"type": "text", "text": "a", "by": "b"}], [], 0])
def test_a_result_that_resembles_content_blocks_is_data(value):
    assert parse_message({"role": "tool", "content": value})[0].text == json.dumps(value)


def test_a_transcript_keeps_its_active_branch_with_parallel_calls():
    def make_event(uuid, parent, role, content, **fields):
        return {
            "uuid": uuid,
            "parentUuid": parent,
            "type": role,
            "message": {"role": role, "content": content, **fields},
        }

    events = [
        {"type": "file-history-snapshot"},
        make_event("1", None, "user", "Where?"),
        make_event("2", "1", "assistant", [TOOL_USE], id="m1"),
        make_event("3", "2", "user", [TOOL_RESULT]),
        make_event("4", "2", "assistant", [TOOL_USE | {"id": "d", "name": "find"}], id="m1"),
        make_event("5", "4", "user", [TOOL_RESULT | {"tool_use_id": "d", "content": "There."}]),
        make_event("6", "5", "user", "Rewound."),
        make_event("7", "6", "assistant", "Rewound too.", id="m2"),
        {"uuid": "8", "parentUuid": None, "logicalParentUuid": "5", "type": "system"},
        make_event("9", "8", "user", "Summary."),
        make_event("10", "9", "assistant", "API Error", id="m3", model="<synthetic>"),
    ]
    action = ("assistant", 'get({"id":"P1"})\nfind({"id":"P1"})')
    assert parse_record(events) == [EXPECTED[0], action, EXPECTED[2], ("tool", "There."), ("user", "Summary.")]
