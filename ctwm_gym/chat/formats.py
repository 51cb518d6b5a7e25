"""Parses the messages of OpenAI chat and Responses, Anthropic, LangChain and ShareGPT into `Message`."""

from collections.abc import Iterable, Mapping
from typing import Any

from msgspec.structs import replace

from ctwm_gym.chat._content import check_supported, get_first, make_result, parse_content, parse_responses_call
from ctwm_gym.chat.messages import Message, Role, ToolCall
from ctwm_gym.chat.text_calls import parse_call_text
from ctwm_gym.errors import InputError

_CALL_ROLES = ("function_call", "tool_call")  # ShareGPT roles whose content is a call in JSON.
_ROLE_NAMES: dict[Role, tuple[str, ...]] = {
    "system": ("system", "developer"),
    "user": ("user", "human"),
    "assistant": ("assistant", "ai", "gpt", "chatgpt", "model", "agent", *_CALL_ROLES),
    "tool": ("tool", "function", "observation", "tool_response", "function_response", "ipython", "environment"),
}
_ROLES = {name: role for role, names in _ROLE_NAMES.items() for name in names}
_SKIPPED_ROLES = (
    *("reasoning", "compaction", "mcp_list_tools", "mcp_approval_request", "mcp_approval_response"),
    *("ghost_snapshot", "exit"),
)
# Serializers that omit null fields write an empty reply with only these keys.
_EMPTY_REPLY_KEYS = {
    *("role", "name", "tool_calls", "function_call"),
    *("annotations", "audio", "reasoning", "reasoning_content"),
}


class UnknownFormatError(InputError):
    """A value is not a message or a conversation in any supported format."""


def parse_messages(items: Iterable[Any]) -> list[Message]:
    """Parse a list of messages. A call that is stored as an item of its own joins the assistant message before it."""
    messages: list[Message] = []
    follows_call_item = False
    for number, item in enumerate(items, 1):
        try:
            parsed = parse_message(item)
        except InputError as error:
            raise (type(error) if number == 1 else InputError)(f"message {number}: {error}") from None
        if not parsed:
            continue
        role_name = _get_role_name(_unwrap_fields(item))
        is_call_item = role_name.endswith("_call")
        if (is_call_item or follows_call_item) and messages and messages[-1].role == parsed[0].role == "assistant":
            parsed[0] = merge_messages(messages.pop(), parsed[0])
        messages += parsed
        follows_call_item = is_call_item
    return messages


def parse_message(item: Any) -> list[Message]:
    """Parse one message. An OpenAI chat message gives exactly one, and each Anthropic `tool_result` block one more."""
    fields = _unwrap_fields(item)
    check_supported(fields)
    role_name = _get_role_name(fields)
    if role_name in _SKIPPED_ROLES:
        return []
    if role_name.endswith("_output"):
        return [make_result(fields.get("output"), get_first(fields, "call_id", "id"))]
    if role_name.endswith("_call") and not fields.keys() & {"role", "from"}:
        call, result = parse_responses_call(fields)
        return [Message("assistant", "", (call,)), *filter(None, [result])]
    if role_name not in _ROLES:
        raise UnknownFormatError(
            f"the role or type {role_name!r} is not in the OpenAI, Anthropic, LangChain or ShareGPT formats"
        )
    role, calls = _ROLES[role_name], _parse_calls(fields)
    is_empty_reply = role == "assistant" and fields.keys() <= _EMPTY_REPLY_KEYS
    if not (calls or is_empty_reply or fields.keys() & {"content", "value", "refusal"}):
        raise InputError(f'each {role_name} message must have "content", got the keys {list(fields)}')
    content = get_first(fields, "content", "value", "refusal")
    if role_name in _CALL_ROLES:
        return [Message(role, "", calls or parse_call_text(content))]
    if role == "tool" and not _has_result_blocks(content):
        return [make_result(content, get_first(fields, "tool_call_id", "call_id", "tool_use_id"))]
    messages = list(parse_content(role, content))
    # LangChain repeats the calls of the content blocks in `tool_calls`, and only the latter are complete in a stream.
    if calls:
        answered_ids = {message.call_id for message in messages} - {None}
        calls = tuple(call for call in calls if call.id not in answered_ids)
        last = messages.pop() if messages[-1].role == role else Message(role, "")
        messages.append(replace(last, calls=calls))
    return messages


def merge_messages(first: Message, second: Message) -> Message:
    """Join two parts of one assistant turn."""
    return Message(first.role, "\n".join(filter(None, [first.text, second.text])), first.calls + second.calls)


def _unwrap_fields(item: Any) -> Mapping[str, Any]:
    """Return a message's fields, without the envelopes of LangChain's serializers."""
    match item:
        case {"lc": _, "id": [*_, str(class_name)], "kwargs": dict(fields)}:
            return {"type": class_name, **fields}
        case {"type": str(type_name), "data": dict(fields)}:
            return {"type": type_name, **fields}
        case [str(role), content]:
            return {"role": role, "content": content}
        case Mapping() if item.keys() & {"role", "from", "type", "parts"}:
            return item
    raise UnknownFormatError(f'a message must be an object with a "role", got {item!r:.80}')


def _get_role_name(fields: Mapping[str, Any]) -> str:
    name = str(get_first(fields, "role", "from", "type")).lower()
    return name.removesuffix("chunk").removesuffix("message") or name


def _has_result_blocks(content: Any) -> bool:
    return isinstance(content, list) and any(isinstance(part, Mapping) and "tool_use_id" in part for part in content)


def _parse_calls(fields: Mapping[str, Any]) -> tuple[ToolCall, ...]:
    calls: list[ToolCall] = []
    for key in ("tool_calls", "invalid_tool_calls", "function_call"):
        if value := fields.get(key):
            calls += parse_call_text(value)
    if not calls and isinstance(provider_fields := fields.get("additional_kwargs"), Mapping):
        return _parse_calls(provider_fields)
    return tuple(calls)
