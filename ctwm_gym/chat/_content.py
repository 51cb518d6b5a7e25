"""The content blocks and tool calls of OpenAI, Anthropic, LangChain and ATIF messages."""

from collections.abc import Iterator, Mapping
from typing import Any

from ctwm_gym.chat.messages import Message, Role, ToolCall, make_tool_call
from ctwm_gym.errors import InputError
from ctwm_gym.io.json_scan import dump_json

_TEXT_TYPES = {"text", "input_text", "output_text", "text-plain", "refusal"}
_MEDIA_TYPES = {
    *("image", "image_url", "input_image", "computer_screenshot", "audio", "input_audio", "output_audio"),
    *("video", "video_url", "file", "input_file", "document", "container_upload"),
}
_REASONING_TYPES = {"thinking", "redacted_thinking", "reasoning", "reasoning_content", "compaction"}
_CALL_TYPES = {
    *("tool_use", "server_tool_use", "mcp_tool_use"),
    *("tool_call", "tool_call_chunk", "invalid_tool_call", "server_tool_call", "function_call", "custom_tool_call"),
}
# An object in a tool's result that has any other key is data, even if its "type" is "file" or "text".
_BLOCK_KEYS = {
    *_MEDIA_TYPES,
    *("type", "text", "annotations", "citations", "cache_control", "_meta", "id", "index", "extras"),
    *("source", "source_type"),
    *("data", "base64", "url", "detail", "mime_type", "mimeType", "file_id", "file_data", "file_url", "filename"),
}
_ARGUMENT_KEYS = ("arguments", "args", "input", "parameters", "action_input")
_UNSUPPORTED_FORMATS = {
    "toolUse": "Amazon Bedrock Converse",
    "toolResult": "Amazon Bedrock Converse",
    "functionCall": "Gemini",
    "parts": "Gemini, Pydantic AI or Vercel AI SDK",
    "toolCallId": "Vercel AI SDK",
    "toolInvocations": "Vercel AI SDK",
    "toolCalls": "camel-case tool call",
}


def get_first(fields: Mapping[str, Any], *keys: str) -> Any:
    """Return the first value among `keys` that is not None."""
    return next((fields[key] for key in keys if fields.get(key) is not None), None)


def is_media(block: Any) -> bool:
    """Return whether a content block is an image, audio, video or a file."""
    return isinstance(block, Mapping) and str(block.get("type")) in _MEDIA_TYPES


def check_supported(fields: Mapping[str, Any]) -> None:
    """Raise InputError if `fields` is a message or a block of a format that is recognized but not parsed."""
    for key, format_name in _UNSUPPORTED_FORMATS.items():
        if fields.get(key):
            raise InputError(f"the {format_name} format ({key!r}) is not supported; convert it to OpenAI chat messages")


def parse_call(call: Any) -> ToolCall:
    """Parse a tool call of any supported format."""
    if isinstance(call, Mapping):
        nested = get_first(call, "function", "custom")
        fields = nested if isinstance(nested, Mapping) else call
        if isinstance(name := get_first(fields, "name", "function_name", "function", "action"), str):
            call_id = get_first(call, "call_id", "tool_call_id", "id")
            return make_tool_call(name, get_first(fields, *_ARGUMENT_KEYS), call_id)
    raise InputError(f'a tool call must be like OpenAI\'s {{"name": ..., "arguments": ...}}, got {call!r:.80}')


def make_result(content: Any, call_id: Any = None) -> Message:
    """Return the message for a tool's result, which is text, content blocks or any JSON value."""
    if content is None or isinstance(content, str):
        text = content or ""
    elif isinstance(content, list) and any(map(_is_result_block, content)):
        text = "\n".join(filter(None, (make_result(part).text for part in content)))
    else:
        text = _get_block_text(content) if _is_result_block(content) else dump_json(content)
    return Message("tool", text, call_id=None if call_id is None else str(call_id))


def parse_responses_call(fields: Mapping[str, Any]) -> tuple[ToolCall, Message | None]:
    """Parse a call item of the Responses API. That of a hosted tool also contains its result."""
    arguments = get_first(fields, "args", "arguments", "input", "action", "actions", "operation", "queries", "code")
    name = fields.get("name") or str(fields["type"]).removesuffix("_call")
    call = make_tool_call(str(name), arguments, get_first(fields, "call_id", "id"))
    output = get_first(fields, "output", "outputs", "results")
    return call, None if output is None else make_result(output, call.id)


def parse_content(role: Role, content: Any) -> Iterator[Message]:
    """Yield one message for `content`, or several if it has tool results among its blocks."""
    if isinstance(content, Mapping) and "type" in content:
        content = [content]
    if not isinstance(content, list):
        yield Message(role, make_result(content).text)
        return
    texts: list[str] = []
    calls: list[ToolCall] = []
    has_results = False
    for block in map(_unwrap_block, content):
        block_type = str(block.get("type")) if isinstance(block, Mapping) else ""
        result = None
        if block_type in _CALL_TYPES:
            call = parse_call(block)
            if call.id is None or call not in calls:  # LangChain may keep a call in both its own and a provider's form.
                calls.append(call)
        elif block_type.endswith("_call"):  # LangChain keeps the items of the Responses API as blocks.
            call, result = parse_responses_call(block)
            calls.append(call)
        elif block_type.endswith("tool_result"):
            result = make_result(get_first(block, "content", "output"), get_first(block, "tool_use_id", "tool_call_id"))
        elif text := _parse_text_block(role, block):
            texts.append(text)
        if result:
            if texts or calls:
                yield Message(role, "\n".join(texts), tuple(calls))
            yield result
            texts, calls, has_results = [], [], True
    if texts or calls or not has_results:
        yield Message(role, "\n".join(texts), tuple(calls))


def _unwrap_block(block: Any) -> Any:
    """Return the provider's own block if LangChain wrapped it."""
    return block.get("value") if isinstance(block, Mapping) and block.get("type") == "non_standard" else block


def _parse_text_block(role: Role, block: Any) -> str:
    if not isinstance(block, Mapping):
        return make_result(block).text
    check_supported(block)
    block_type = str(block.get("type", "text" if block.keys() == {"text"} else None))
    if block_type in _TEXT_TYPES | _MEDIA_TYPES | _REASONING_TYPES:
        return _get_block_text(block)
    if role == "assistant":  # An unknown block may be a call.
        raise InputError(f"content block type {block_type!r} is not in the OpenAI, Anthropic or LangChain formats")
    return make_result(block).text


def _is_result_block(part: Any) -> bool:
    match part:
        case {"type": "document", "source": {"type": _}} | {"type": "web_search_result", "encrypted_content": _}:
            return True
        case {"type": "search_result", "source": str(), "content": list()}:
            return True
        case {"type": str(block_type)}:
            keys = {key for key, value in part.items() if value is not None}  # Columnar datasets fill in nulls.
            has_media = block_type in _MEDIA_TYPES and bool(keys - {"type", "id", "index", "filename", "text"})
            has_text = block_type in _TEXT_TYPES and isinstance(part.get("text"), str)
            return keys <= _BLOCK_KEYS and (has_media or has_text)
    return False


def _get_block_text(block: Mapping[str, Any]) -> str:
    """Return the text of a text block, a search result or a plain-text document, and "" for media and reasoning."""
    if block.get("type") in _REASONING_TYPES:
        return ""
    if block.get("type") in ("search_result", "web_search_result"):
        parts = (make_result(block.get(key)).text for key in ("title", "source", "url", "content"))
        return "\n".join(filter(None, parts))
    source = block.get("source")
    if isinstance(source, Mapping) and source.get("type") in ("text", "content"):
        return make_result(get_first(source, "data", "content")).text
    return make_result(get_first(block, "text", "refusal")).text
