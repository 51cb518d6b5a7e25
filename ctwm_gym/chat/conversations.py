"""Parses a JSON record that holds whole conversations: an episode, an API request or an ATIF trajectory."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from msgspec import Struct

from ctwm_gym.chat._content import get_first, make_result
from ctwm_gym.chat.events import get_session_id, is_event, parse_events
from ctwm_gym.chat.formats import UnknownFormatError, parse_message, parse_messages
from ctwm_gym.chat.messages import Message
from ctwm_gym.chat.text_calls import extract_text_calls
from ctwm_gym.errors import InputError
from ctwm_gym.io.json_scan import dump_json, parse_json

_MESSAGE_LIST_KEYS = (
    *("messages", "conversations", "conversation", "history", "traj", "trajectory"),
    *("contents", "input", "prompt"),
)
_ENVELOPE_KEYS = (
    *("request", "request_body", "body", "params", "kwargs"),
    *("values", "channel_values", "outputs", "input", "inputs"),
)
_RESPONSE_KEYS = ("response", "response_body", "output", "outputs", "completion", "body")
_STREAM_PREFIXES = ("data:", "event:")


class Conversation(Struct, frozen=True):
    """The messages of one conversation.

    Attributes:
        messages: They start with the system prompt and the tool definitions, where the record has them.
        fields: The record's scalar fields, such as `id` and `task`.
        request_length: If the record is an API request, the number of messages before the response.
    """

    messages: list[Message]
    fields: dict[str, Any]
    request_length: int | None = None


def is_message_record(record: Any) -> bool:
    """Return whether `record` is one message or event, as opposed to a whole conversation."""
    return is_event(record) and not _is_trajectory(record) and _find_request(record) is None


def parse_conversations(record: Any) -> Iterator[Conversation]:
    """Yield the conversations in `record`: a list of messages, an object that has one, or an object of such objects."""
    if isinstance(record, list):
        events = [item for item in record if isinstance(item, Mapping)]
        session_id = next(filter(None, map(get_session_id, reversed(events))), None)
        fields = {"id": session_id, "task": events[0].get("task") if events else None}
        yield Conversation(extract_text_calls(parse_events(record)), fields)
    elif _is_trajectory(record):
        yield from _parse_trajectory(record)
    elif request := _find_request(record):
        yield _parse_request(record, *request)
    elif nested := [item for value in record.values() if isinstance(value, list) for item in value if _has_list(item)]:
        for item in nested:
            yield from parse_conversations(item)
    else:
        raise UnknownFormatError(
            f'an episode must be a list of messages, or an object with one under "messages", got the keys {[*record]}'
        )


def _has_list(record: Any) -> bool:
    return isinstance(record, Mapping) and (_is_trajectory(record) or _find_request(record) is not None)


def _get_scalar_fields(record: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in record.items() if isinstance(value, str | int | float)}


def _find_request(record: Mapping[str, Any]) -> tuple[Mapping[str, Any], list[Any]] | None:
    """Return the object that has the list of messages, and that list."""
    if "role" in record and "content" in record:
        return None
    for key in _MESSAGE_LIST_KEYS:
        match record.get(key), _decode_json_text(record.get(key)):
            case str(text), _ if key == "input" and "model" in record:
                return record, [{"role": "user", "content": text}]
            case _, [[first, *_] as items] if is_event(first):  # LangSmith stores a batch of one conversation.
                return record, items
            case _, list(items) if key == "messages" or (items and is_event(items[0])):
                return record, items
    envelopes = (_decode_json_text(record.get(key)) for key in _ENVELOPE_KEYS)
    return next(filter(None, (_find_request(each) for each in envelopes if isinstance(each, Mapping))), None)


def _decode_json_text(value: Any) -> Any:
    """Parse `value` if it is JSON text, which is how columnar datasets and HTTP logs store nested values."""
    if isinstance(value, str):
        with suppress(ValueError, RecursionError):
            return parse_json(value)
    return value


def _parse_request(record: Mapping[str, Any], request: Mapping[str, Any], items: list[Any]) -> Conversation:
    if request.get("previous_response_id"):
        raise InputError(
            "this OpenAI Responses request has previous_response_id, so its history is not in the log; "
            "log the whole list of input items"
        )
    prompt = _parse_prompt(get_first(request, "system", "instructions"), get_first(request, "tools", "functions"))
    messages = prompt + parse_events(items)
    has_reply = bool(messages) and messages[-1].role == "assistant"
    response = [] if has_reply else _parse_response(record)
    is_request = bool(response) or ("model" in request and "id" not in record)
    return Conversation(
        extract_text_calls(messages + response), _get_scalar_fields(record), len(messages) if is_request else None
    )


def _parse_prompt(system: Any, tools: Any) -> list[Message]:
    texts = [make_result(system).text, tools if isinstance(tools, str) else dump_json(tools) if tools else ""]
    return [Message("system", text) for text in texts if text]


def _parse_response(response: Any) -> list[Message]:
    """Return the reply in a response. An error or an unassembled stream has none."""
    match _decode_json_text(response):
        case {"choices": [{"message": message}, *_]} | {"generations": [[{"message": message}, *_], *_]}:
            return parse_message(message)
        case {"role": "assistant"} as message:
            return parse_message(message)
        case [first, *_] as items if is_event(first) and not isinstance(response, str):
            return parse_messages(items)
        case Mapping() as fields if not isinstance(response, str) or fields.keys() & {"object", "error"}:
            return _parse_response(get_first(fields, *_RESPONSE_KEYS))
    is_reply = isinstance(response, str) and response and not response.lstrip().startswith(_STREAM_PREFIXES)
    return [Message("assistant", response)] if is_reply else []


def _is_trajectory(record: Mapping[str, Any]) -> bool:
    return str(record.get("schema_version")).startswith("ATIF")


def _parse_trajectory(record: Mapping[str, Any]) -> Iterator[Conversation]:
    """Parse the Agent Trajectory Interchange Format. A subagent has its own context, so it is its own conversation."""
    try:
        main = _parse_prompt(None, (record.get("agent") or {}).get("tool_definitions"))
        sidechain: list[Message] = []
        for step in record["steps"]:
            messages = sidechain if (step.get("extra") or {}).get("is_sidechain") else main
            fields = {"role": step["source"], "content": step.get("message"), "tool_calls": step.get("tool_calls")}
            messages += parse_message(fields)
            results = (step.get("observation") or {}).get("results") or ()
            messages += (make_result(result.get("content"), result.get("source_call_id")) for result in results)
    except (AttributeError, KeyError, TypeError) as error:
        raise InputError(f"the steps of this ATIF trajectory do not follow its schema: {error!r}") from None
    for messages in filter(None, (main, sidechain)):
        yield Conversation(extract_text_calls(messages), {"id": record.get("session_id"), **_get_scalar_fields(record)})
    for subagent in record.get("subagent_trajectories") or ():
        yield from _parse_trajectory(subagent)
