"""Logs with one message or event in each record, such as Claude Code transcripts and Codex rollouts."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from ctwm_gym.chat._content import get_first
from ctwm_gym.chat.formats import merge_messages, parse_message, parse_messages
from ctwm_gym.chat.messages import Message

type Event = Mapping[str, Any]

_SESSION_KEYS = ("sessionId", "session_id", "conversation_id", "thread_id", "episode_id", "episode", "chat_id")


def is_event(record: Any) -> bool:
    """Return whether `record` has the keys of a message or of a transcript's event."""
    return isinstance(record, Mapping) and (bool(record.keys() & {"role", "from", "type"}) or has_envelope(record))


def has_envelope(record: Any) -> bool:
    """Return whether `record` is an event that wraps a message. Such logs also have events without one."""
    match record:
        case {"message": {"role": _}} | {"type": "response_item", "payload": _}:
            return True
    return False


def get_session_id(event: Event) -> Any:
    """Return the id of the conversation that `event` belongs to, or None."""
    return get_first(event, *_SESSION_KEYS)


class EventGrouper:
    """Assigns the events of a file, in order, to conversations."""

    def __init__(self) -> None:
        self._groups_by_uuid: dict[str, int] = {}
        self._groups_by_session: dict[Hashable, int] = {}
        self._opening_hashes: list[int] = []

    def assign_group(self, event: Event) -> int:
        """Return the index of the conversation of `event`. Each subagent has a conversation of its own."""
        subagent = get_first(event, "agentId", "parent_tool_use_id")
        session = str(get_session_id(event)), str(subagent), bool(event.get("isSidechain"))
        parent = _get_parent(event)
        group = self._groups_by_uuid.get(str(parent), self._groups_by_session.get(session))
        is_root = "parentUuid" in event and parent is None and event.get("type") == "user"
        # Without ids, a conversation ends where its opening system prompt is repeated.
        content_hash = hash(str(event.get("content"))) if event.get("role") == "system" else 0
        repeats_prompt = group is not None and session[0] == "None" and 0 != content_hash == self._opening_hashes[group]
        if group is None or is_root or repeats_prompt:
            group = len(self._opening_hashes)
            self._opening_hashes.append(content_hash)
        self._groups_by_session[session] = group
        if "parentUuid" in event and "uuid" in event:
            self._groups_by_uuid[str(event["uuid"])] = group
        return group


def parse_events(events: Sequence[Any]) -> list[Message]:
    """Parse the records of one conversation, which are messages or events that wrap them."""
    wrapped = [event for event in events if has_envelope(event)]
    if not wrapped:
        return parse_messages(events)
    if "payload" in wrapped[0]:
        return parse_messages(filter(None, map(_get_rollout_item, events)))
    return _parse_transcript([_wrap_queued_prompt(event) for event in events if isinstance(event, Mapping)])


def _get_rollout_item(event: Any) -> Any:
    """Return the message in an event of a Codex rollout, or None."""
    match event:
        case {"type": "response_item", "payload": item}:
            return item
        case {"type": "session_meta", "payload": {"base_instructions": {"text": text}}}:
            return {"role": "system", "content": text}
    return None


def _wrap_queued_prompt(event: Event) -> Event:
    """Claude Code stores what the user types during a turn as an attachment. Return that as a message event."""
    match event:
        case {"attachment": {"type": "queued_command", "prompt": prompt}}:
            return {**event, "message": {"role": "user", "content": prompt}}
    return event


def _get_parent(event: Event) -> Any:
    return get_first(event, "parentUuid", "logicalParentUuid")  # A compaction boundary has only the latter.


def _parse_transcript(events: Sequence[Event]) -> list[Message]:
    """Parse the active branch of a Claude Code transcript, which stores each content block as an event."""
    events = list({str(event.get("uuid", index)): event for index, event in enumerate(events)}.values())
    active_indices = _find_active_branch(events)
    active_ids = {events[index]["message"].get("id") for index in active_indices if has_envelope(events[index])}
    messages: list[Message] = []
    indices_by_id: dict[str, int] = {}
    call_ids: set[str | None] = set()
    for index, event in enumerate(events):
        if not has_envelope(event) or event.get("isApiErrorMessage") or event["message"].get("model") == "<synthetic>":
            continue
        message_id = event["message"].get("id")
        is_active = index in active_indices or (message_id is not None and message_id in active_ids)
        for message in parse_message(event["message"]):
            # Parallel calls and their results are siblings, so only one of them is an ancestor of the last event.
            if not is_active and (message.call_id is None or message.call_id not in call_ids):
                continue
            call_ids.update(call.id for call in message.calls)
            if message.role == "assistant" and message_id is not None:
                first_index = indices_by_id.setdefault(message_id, len(messages))
                if first_index < len(messages):
                    messages[first_index] = merge_messages(messages[first_index], message)
                    continue
            messages.append(message)
    return messages


def _find_active_branch(events: Sequence[Event]) -> set[int]:
    """Return the indices of the last message and its ancestors. Rewinding leaves other branches in the file."""
    indices_by_uuid = {str(event["uuid"]): index for index, event in enumerate(events) if "uuid" in event}
    index = max(index for index, event in enumerate(events) if has_envelope(event))
    active_indices = set()
    while index >= 0 and index not in active_indices:
        active_indices.add(index)
        index = indices_by_uuid.get(str(_get_parent(events[index])), index - 1)
    return active_indices
