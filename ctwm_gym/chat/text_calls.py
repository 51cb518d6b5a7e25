"""Tool calls that a model wrote in its text: tags, ReAct labels, JSON, Python and code blocks."""

import ast
import re
from collections.abc import Mapping, Sequence
from typing import Any

from ctwm_gym.chat._content import parse_call
from ctwm_gym.chat.messages import Message, ToolCall, make_tool_call
from ctwm_gym.errors import InputError
from ctwm_gym.io.json_scan import parse_json

# The opening tag is missing if the chat template wrote it.
_REASONING = re.compile(r"(?:\s*<(think|thinking)>.*?</\1>|.*?^</think>$)\s*", re.S | re.M)
_CALL_TAG = re.compile(
    r"(?<!`)<(tool_calls?|function_?calls?)>(?P<body>.*?)(?:</\1>|<\|endoftext\|>|\Z)"
    r"|\[TOOL_CALLS\](?P<array>.*?)(?=\[TOOL_CALLS\]|\Z)",
    re.S,
)
_FUNCTION_TAG = re.compile(r'(?<!`)<(function|invoke)(?:=| name=")([^">]+)"?>(.*?)(?:</\1>|\Z)', re.S)
_PARAMETER_TAG = re.compile(r'<parameter(?:=| name=")([^">]+)"?>\n?(.*?)\n?</parameter>', re.S)
_KEY_VALUE_TAGS = re.compile(r"<arg_key>(.*?)</arg_key>\s*<arg_value>(.*?)</arg_value>", re.S)
_ACTION_LABEL = r"^[ \t*#]*Action(?: \d+)?\**:\**"
_REACT_CALL = re.compile(
    rf"{_ACTION_LABEL}([^\n]*)\s*^[ \t*#]*Action(?: \d+)? Input(?: \d+)?\**:\**(.*?)"
    r"(?=^[ \t*#]*(?:Observation|Thought|Action|Final Answer)(?: \d+)?\**:|\Z)",
    re.S | re.M | re.I,
)
_JSON_CALL = re.compile(rf"(?:\A|{_ACTION_LABEL})\s*(?:```(?:json)?\s*)?([\[{{].*[\]}}])\s*(?:```\s*)?\Z", re.S | re.M)
_PYTHON_CALLS = re.compile(r"\A\s*(\[\w[\w. ]*\((?:\w+=.*)?\)\])\s*\Z", re.S)
_CALL_KEYS = ({"name", "arguments"}, {"name", "parameters"}, {"name", "args"}, {"action", "action_input"})
_COMMAND = re.compile(rf"(?:{_ACTION_LABEL}|<action>)\s*([^\n<]*)", re.M | re.I)
_CODE_BLOCK = re.compile(r"^```([\w-]*)[ \t]*\n(.*?)\n```[ \t]*$", re.S | re.M)
_ELEMENT = re.compile(r"<([A-Za-z_][\w-]*)>(.*?)</\1>", re.S)
_PROSE_TAGS = ("action", "answer", "think", "thinking", "thought", "reasoning", "response")
_RESULT_TAG = re.compile(r"<(tool_response|tool_result)>\n?(.*?)\n?</\1>", re.S)
_UNSUPPORTED_MARKERS = {
    "<|python_tag|>": "Llama",
    "tool\u2581call\u2581begin": "DeepSeek",
    "<|tool_call": "special-token",
    "to=functions.": "Harmony",
}


def parse_call_text(value: Any) -> tuple[ToolCall, ...]:
    """Parse one call or a list of calls, given as JSON values or as text."""
    if isinstance(value, str):
        if calls := extract_calls(value).calls:
            return calls
        value = _parse_literal(value)
    return tuple(map(parse_call, value if isinstance(value, list) else [value]))


def extract_text_calls(messages: Sequence[Message]) -> list[Message]:
    """Move the calls in the assistant's text to `Message.calls`, and make the replies to them tool messages.

    A conversation that has structured calls is returned unchanged, since markup in its text is only quoted.
    """
    if any(message.calls for message in messages):
        return list(messages)
    actions = {}
    for index, message in enumerate(messages):
        if message.role == "assistant":
            try:
                actions[index] = extract_calls(message.text)
            except InputError as error:
                raise InputError(f"assistant message {len(actions) + 1}: {error}") from None
    if not any(action.calls for action in actions.values()):
        # Prose may contain a code block or an element too, so these are calls only if most actions have one.
        block_actions = {index: _extract_block_call(action.text) for index, action in actions.items()}
        if 2 * sum(bool(action.calls) for action in block_actions.values()) >= len(actions):
            actions = block_actions
    converted: list[Message] = []
    for index, message in enumerate(messages):
        if message.role in ("user", "tool") and converted and (converted[-1].calls or converted[-1].role == "tool"):
            converted += _split_results(message, follows_call=bool(converted[-1].calls))
        else:
            converted.append(actions.get(index, message))
    return converted


def find_command(text: str) -> str:
    """Return the line that an action without calls executes: the one labelled as the action, or else the first."""
    text = _remove_reasoning(text)
    labelled = _COMMAND.search(text)
    return labelled[1] if labelled else text.lstrip().partition("\n")[0]


def _remove_reasoning(text: str) -> str:
    reasoning = _REASONING.match(text)
    return text[reasoning.end() :] if reasoning else text


def extract_calls(text: str) -> Message:
    """Return `text` as an assistant message, with the calls in its tags, ReAct labels or JSON moved to `calls`."""
    body = _remove_reasoning(text)
    for marker, format_name in _UNSUPPORTED_MARKERS.items():
        if marker in body:
            raise InputError(f"the {format_name} call format ({marker}) is not supported; convert it to `tool_calls`")
    for pattern, parse_match in (
        (_CALL_TAG, _parse_call_tag),
        (_FUNCTION_TAG, _parse_function_tag),
        (_REACT_CALL, _parse_react_call),
        (_PYTHON_CALLS, _parse_python_calls),
        (_JSON_CALL, _parse_json_call),
    ):
        if calls := tuple(call for match in pattern.finditer(body) for call in parse_match(match)):
            return Message("assistant", (text.removesuffix(body) + pattern.sub("", body)).strip(), calls)
    return Message("assistant", text)


def _parse_call_tag(match: re.Match[str]) -> list[ToolCall]:
    body = (match["body"] or match["array"] or "").strip()
    if body.startswith("<") and (calls := extract_calls(body).calls):
        return list(calls)
    if named := re.fullmatch(r"([\w.-]+)\s*(?:\[ARGS\](.*)|(<arg_key>.*))?", body, re.S):
        return [make_tool_call(named[1], named[2] or dict(_KEY_VALUE_TAGS.findall(body)))]
    value = _parse_literal(body)
    try:
        return [parse_call(call) for call in (value if isinstance(value, list) else [value])]
    except InputError as error:
        tag = f"<{match[1]}>" if match[1] else "[TOOL_CALLS]"
        raise InputError(f"cannot parse a call in the {tag} format: {error}") from None


def _parse_function_tag(match: re.Match[str]) -> list[ToolCall]:
    return [make_tool_call(match[2], dict(_PARAMETER_TAG.findall(match[3])) or match[3].strip())]


def _parse_react_call(match: re.Match[str]) -> list[ToolCall]:
    arguments = match[2].strip()
    code_block = _CODE_BLOCK.fullmatch(arguments)
    return [make_tool_call(match[1].strip(), _parse_literal(code_block[2] if code_block else arguments))]


def _parse_json_call(match: re.Match[str]) -> list[ToolCall]:
    value = _parse_literal(match[1])
    calls = value if isinstance(value, list) else [value]
    is_call = all(isinstance(call, Mapping) and any(keys <= call.keys() for keys in _CALL_KEYS) for call in calls)
    return [parse_call(call) for call in calls] if is_call else []


def _parse_python_calls(match: re.Match[str]) -> list[ToolCall]:
    """Parse a list such as `[get(id="P1"), find()]`, whose arguments are keywords with literal values."""
    try:
        nodes = ast.parse(match[1], mode="eval").body.elts  # type: ignore[attr-defined]
        return [
            make_tool_call(ast.unparse(node.func), {each.arg: ast.literal_eval(each.value) for each in node.keywords})
            for node in nodes
        ]
    except AttributeError, ValueError, SyntaxError, TypeError, RecursionError, MemoryError:
        raise InputError(f"cannot parse a call in the Python list format, got {match[1]!r:.80}") from None


def _extract_block_call(text: str) -> Message:
    """Parse the last code block or XML element of `text` as a call, named by its language or its tag."""
    matches = list(_CODE_BLOCK.finditer(text)) or [
        match for match in _ELEMENT.finditer(text) if match[1].lower() not in _PROSE_TAGS
    ]
    if not matches:
        return Message("assistant", text)
    match = matches[-1]
    children = dict(_ELEMENT.findall(match[2])) if match.re is _ELEMENT else {}
    call = make_tool_call(match[1] or "code", children or match[2].strip("\n"))
    return Message("assistant", (text[: match.start()] + text[match.end() :]).strip(), (call,))


def _parse_literal(text: str) -> Any:
    """Parse JSON or a Python literal, both of which chat templates write. Any other text is returned as it is."""
    for parse in (parse_json, ast.literal_eval):
        try:
            return parse(text.strip())
        except ValueError, SyntaxError, TypeError, RecursionError, MemoryError:
            continue
    return text


def _split_results(message: Message, follows_call: bool) -> list[Message]:
    results = [Message("tool", match[2]) for match in _RESULT_TAG.finditer(message.text)]
    if not results:
        return [Message("tool", message.text) if follows_call else message]
    remainder = _RESULT_TAG.sub("", message.text).strip()
    return [*results, Message(message.role, remainder)] if remainder else results
