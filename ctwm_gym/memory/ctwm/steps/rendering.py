"""Write any subset of a step's segments as a transcript: verbatim, attributed, and with every omission marked.

    > … get_order({"id":"W1"}) (superseded)
    {"id":"W1", … "status":"pending"}
    user: Cancel it, please.

Source text that could be mistaken for one of these markers is enclosed in `<quote>` tags.
"""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Container, Sequence
from operator import sub

from ctwm_gym.memory.ctwm.steps.parts import Role
from ctwm_gym.memory.ctwm.steps.step import SegmentedStep

ACTION_PREFIX = "> "
OMISSION = "…"
SUPERSEDED_NOTE = " (superseded)"
JOINT_RESULT_NOTE = " (results of {} calls)"
EMPTY_TEXT = "(nothing)"
NEW_EPISODE_LINE = f"{ACTION_PREFIX}(new episode)"
USER_LABEL = "user: "
TOOL_LABEL = "tool: "

_QUOTED_PATTERN = re.compile(r"<(quote\d*)>.*?</\1>", re.DOTALL)

_INLINE_MARKERS = (OMISSION, "<quote", "</quote", "#memory")
_LINE_MARKER_PATTERN = re.compile(
    r"""[\n\r\v\f\x85\u2028\u2029](?:
        >(?!\S) | (?i:user|tool|assistant|system): | \+\d+\ [\w"] | \((?:nothing|new\ episode)\)
        | (?:[\w.,-]++|"[^"\n]*+")\ (?:[\w.,-]++>[\w"]|"[^"\n]*+">|--\S.{0,200}?-->\ )  # A transition.
    )""",
    re.VERBOSE,
)
_NOTE_PATTERN = re.compile(r" \((?:superseded|here|results of \d+ calls|reward \S+|\d+ times)[,)]")


def has_marker(text: str, role: Role) -> bool:
    """Return whether `text` contains something that a reader could mistake for a marker."""
    if any(map(text.__contains__, _INLINE_MARKERS)) or _LINE_MARKER_PATTERN.search(f"\n{text}"):
        return True
    return role <= Role.CALL and _NOTE_PATTERN.search(text) is not None


def find_quoted_lines(text: str) -> set[int]:
    """Return the indices of the lines of `text` that have quoted source text, and so are not markers."""
    indices: set[int] = set()
    line_index = offset = 0
    for match in _QUOTED_PATTERN.finditer(text):
        line_index += text.count("\n", offset, match.start())
        indices.update(range(line_index, line_index + match[0].count("\n") + 1))
        offset = match.start()
    return indices


def render_step(
    step: SegmentedStep,
    indices: Sequence[int],
    *,
    superseded_parts: Container[int] = (),
    note: str = "",
    is_current: bool = False,
    plain_parts: Container[int] = (),
) -> str:
    """Return the transcript of some segments of `step`.

    Args:
        step: The step.
        indices: The sorted indices of the segments to show, with their parents.
        superseded_parts: The indices of the results to mark as superseded.
        note: Text to put in brackets after the action, beside the reward.
        is_current: Whether the reader sees the step's observation elsewhere, so that it is not marked as omitted.
        plain_parts: The indices of parts that are known to contain no marker. This only saves time.
    """
    lines: list[str] = []
    is_action_omitted, last_action_line, stop = False, -1, 0
    for part_index, part in enumerate(step.parts):
        start, stop = stop, bisect_left(indices, step.part_starts[part_index + 1], stop)
        is_action = part.role <= Role.CALL
        if start == stop:
            if is_action:
                is_action_omitted = True
            elif not (is_current or is_action_omitted):
                lines.append(OMISSION if part.calls or not lines else _get_label(part.role) + OMISSION)
            continue
        text = _render_part(step, indices[start:stop], part_index not in plain_parts)
        if is_action:
            if is_action_omitted and not text.startswith(OMISSION):
                text = f"{OMISSION} {text}"
            last_action_line = len(lines)
            text = ACTION_PREFIX + text.replace("\n", f"\n{ACTION_PREFIX}")
        else:
            if is_action_omitted:
                last_action_line = len(lines)
                lines.append(ACTION_PREFIX + OMISSION)
            if len(part.calls) > 1:
                lines[-1] += JOINT_RESULT_NOTE.format(len(part.calls))
            if part_index in superseded_parts:
                lines[-1] += SUPERSEDED_NOTE
            text = text if part.calls else _get_label(part.role) + text
        lines.append(text)
        is_action_omitted = False
    if is_action_omitted:
        lines.append(ACTION_PREFIX + OMISSION)
    if lines and (notes := ", ".join(filter(None, [format_reward(step.reward), note]))):
        lines[last_action_line] += f" ({notes})"
    return "\n".join(lines)


def format_reward(reward: float) -> str:
    """Return the note for `reward`, which is empty for 0."""
    return f"reward {reward:+g}" if reward else ""


def _get_label(role: Role) -> str:
    return USER_LABEL if role == Role.USER else TOOL_LABEL if role == Role.RESULT else ""


def _render_part(step: SegmentedStep, indices: Sequence[int], may_have_marker: bool) -> str:
    """Join the runs of consecutive segments of one part with omission markers."""
    segments = step.segments
    part = step.parts[segments[indices[0]].part]
    source = part.text
    if not source:
        return EMPTY_TEXT
    # Consecutive segments have the same difference between their index and their position.
    output, position = "", 0
    closers: tuple[int, ...] = ()
    differences = list(map(sub, indices, range(len(indices))))
    while position < len(indices):
        start = segments[indices[position]].start
        position = bisect_right(differences, differences[position], position)
        last_segment = segments[indices[position - 1]]
        starts_line = start == 0 or source[start - 1] == "\n"
        if start > 0:
            output += _format_omission(output, source, closers, start) + ("\n" if starts_line else " ")
        text, closers = source[start : last_segment.end], last_segment.closers
        if text.endswith("\n\n") and last_segment.end < len(source):
            text = text.rstrip("\n") + "\n"
        output += _quote_text(text, starts_line) if may_have_marker and has_marker(text, part.role) else text
    if last_segment.end < len(source):
        output += _format_omission(output, source, closers, len(source))
    return output.removesuffix("\n")


def _format_omission(preceding: str, source: str, closers: tuple[int, ...], end: int) -> str:
    """Return the marker, followed by the quotes and brackets that close in the omitted text before `end`."""
    separator = "" if preceding[-1:] in "\n " else " "
    if not closers:
        return separator + OMISSION
    return separator + OMISSION + "".join([source[offset] for offset in closers if offset < end])


def _quote_text(text: str, starts_line: bool) -> str:
    tag, number = "quote", 0
    while f"</{tag}>" in text:
        number += 1
        tag = f"quote{number}"
    if starts_line and "\n" in text:
        return f"<{tag}>\n{text}</{tag}>" + "\n" * text.endswith("\n")
    return f"<{tag}>{text}</{tag}>"
