"""Split text into segments: lines, sentences and whole JSON objects.

The segments of a text are consecutive slices that cover it. No boundary lies inside a number or an identifier.
"""

import re
from bisect import bisect_right
from collections.abc import Iterator
from operator import itemgetter

import msgspec
from msgspec import Struct

MAX_SEGMENT_LENGTH = 230
"""In characters. A longer sentence or JSON value is split."""
MAX_CALL_LENGTH = 130
"""The same limit for a call, whose first segment is shown with any of its result."""

_GROUP_LENGTH = 100
"""Neighbouring members of a JSON container share a segment up to this length."""
_MAX_JSON_DEPTH = 16
_MAX_JSON_PREFIX_LENGTH = 80
_MAX_ANTECEDENT_LENGTH = 60
_MIN_SENTENCE_LENGTH = 6
"""A shorter text that ends with a period is a list number or an abbreviation."""

# A line, with up to four short lines after it that have no letter, such as blank lines and closing brackets.
_LINE_PATTERN = re.compile(r"\n*([^\n]*)\n?(?:(?:[^\w\n]|\d){0,24}+\n){0,4}")
_MIN_GROUPED_TEXT_LENGTH = 1500
"""In a text of this length, such as a source file, short lines share a segment of up to 110 characters."""
_LINE_GROUP_PATTERN = re.compile(rf"(?=[^\n]*\n[^\n])(?s:.{{1,110}})(?<=\n)|{_LINE_PATTERN.pattern}")
_SENTENCE_END_PATTERN = re.compile(r"""[.!?]["'”’)*]* +(?=[^\sa-z=])|[。！？।]+[」』”）]* *(?=\S)""")  # noqa: RUF001
_PRONOUN_PATTERN = re.compile(r"(?:[A-Z][a-z]{1,6},? )?(?:[Ii]t|[Tt]hey|them)\b")
"""A sentence that opens with a pronoun, as in "In it, you see", shares a segment with a short one before it."""
_NESTED_ITEM_PATTERN = re.compile(r"\n[ \t]++[-*•] ")
_INDENTED_LINE_PATTERN = re.compile(r"^(?P<indentation>[ \t]*+)(?P<bullet>[-*•] )?\S.*", re.MULTILINE)
_CJK = r"[\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff]"
_CLAUSE_END = r"[,;] +|[，；、]"  # noqa: RUF001
_TOKEN_END = rf"\s+|[;|&)\]}}>]|,(?!\d{{3}}\b)|(?<={_CJK})(?={_CJK})"  # The comma of "1,000" is no boundary.
_CLAUSE_PATTERN = re.compile(
    rf".{{1,160}}\Z|.{{40,120}}(?:{_CLAUSE_END})|.{{40,120}}(?:{_TOKEN_END})|.{{40,}}?(?:{_TOKEN_END}|\Z)", re.DOTALL
)
_CONTEXT_PATTERN = re.compile(r"(?:\W*+\w++(?:-\w++)*+){6}")
_JSON_BLOCK_PATTERN = re.compile(r"^(?:[\[{]\r?\n(?:[ \t].*\n)++[\]}]|[\[{].*[\]}])(?=\r?$)", re.MULTILINE)
_JSON_START_PATTERN = re.compile(r"""\{\s*["']|\[\s*[\[{"']""")
_JSON_TOKEN_PATTERN = re.compile(
    r""" "(?:[^"\\]++|\\.)*+"? | (?<=[\s\[{(,:])'(?:[^'\\]++|\\.)*+'? | [\[\]{}()] | ,(?!(?<=\d,)\d{3}\b)[ ]* """,
    re.VERBOSE,
)
_ESCAPED_LINE_PATTERN = re.compile(r"(?:[^\\]++|\\[^n])*+(?:(?:\\n)+|\\?\Z)")


class Span(Struct, frozen=True, gc=False):
    """Where a segment ends in its text. It starts where the previous one ends.

    Attributes:
        end: The offset after its last character.
        parent: The index of an earlier span that must be shown with it, such as the start of its object, or -1.
        closers: The offsets of the quotes and brackets that close what is open at `end`, innermost first.
    """

    end: int
    parent: int = -1
    closers: tuple[int, ...] = ()


def compact_json(text: str) -> str:
    """Remove the whitespace between the tokens of each valid JSON value that fills whole, unindented lines."""

    def compact_block(match: re.Match[str]) -> str:
        try:
            return msgspec.json.format(match[0], indent=-1) if '"' in match[0] else match[0]
        except msgspec.DecodeError, RecursionError, UnicodeError:
            return match[0]

    has_block = text.startswith(("{", "[")) or "\n{" in text or "\n[" in text  # The pattern is slow to find nothing.
    return _JSON_BLOCK_PATTERN.sub(compact_block, text) if has_block else text


def split_text(text: str, max_length: int = MAX_SEGMENT_LENGTH) -> list[Span]:
    """Return the spans of `text`. An empty text has one."""
    spans: list[Span] = []
    for line in (_LINE_PATTERN if len(text) < _MIN_GROUPED_TEXT_LENGTH else _LINE_GROUP_PATTERN).finditer(text):
        start, end = line.span(1)
        if spans and line.start() == len(text):
            break
        is_prose = start >= 0 and (end - start > max_length // 2 or text[start : start + 1].isalpha())
        if is_prose and _JSON_START_PATTERN.search(text, start, min(start + _MAX_JSON_PREFIX_LENGTH, end)):
            _split_json(text, start, end, max_length, spans)
        elif is_prose:
            for sentence_start, sentence_end in _iter_sentences(text, start, end):
                first_index = len(spans)
                for clause_end in _find_clause_ends(text, sentence_start, sentence_end, max_length):
                    spans.append(Span(clause_end, first_index if len(spans) > first_index else -1))
        else:
            spans.append(Span(line.end()))
            continue
        spans[-1] = Span(line.end(), spans[-1].parent)
    if _NESTED_ITEM_PATTERN.search(text):
        _link_nested_items(text, spans)
    return spans


def _link_nested_items(text: str, spans: list[Span]) -> None:
    """Make each span that starts in a nested list item require the item's heading, so it is not read under another."""
    ends = [span.end for span in spans]
    headings: list[tuple[int, int]] = []  # The indentation and the span index of each enclosing line.
    for line in _INDENTED_LINE_PATTERN.finditer(text):
        indentation, first = len(line["indentation"]), bisect_right(ends, line.end("indentation"))
        while headings and headings[-1][0] >= indentation:
            headings.pop()
        if line["bullet"] and headings:
            for index in range(first, bisect_right(ends, line.end() - 1) + 1):
                if spans[index].parent < 0 and headings[-1][1] < index:
                    spans[index] = Span(ends[index], headings[-1][1], spans[index].closers)
        headings.append((indentation, first))


def _iter_sentences(text: str, start: int, end: int) -> Iterator[tuple[int, int]]:
    for match in _SENTENCE_END_PATTERN.finditer(text, start, end):
        is_abbreviation = match.end() - start < _MIN_SENTENCE_LENGTH and match[0][0] == "."
        if not (
            is_abbreviation
            or (match.end() - start < _MAX_ANTECEDENT_LENGTH and _PRONOUN_PATTERN.match(text, match.end()))
        ):
            yield start, match.end()
            start = match.end()
    yield start, end


def _find_clause_ends(text: str, start: int, end: int, max_length: int) -> list[int]:
    return [end] if end - start <= max_length else [match.end() for match in _CLAUSE_PATTERN.finditer(text, start, end)]


class _Container(Struct, eq=False, gc=False):
    """A JSON object, array or long string. `end` is the offset of its closer, or of the line's end if it has none."""

    start: int
    end: int
    outer: _Container | None
    member_start: int


def _split_json(text: str, start: int, end: int, max_length: int, spans: list[Span]) -> None:
    """Append the spans of one line of JSON, which may be truncated. Only containers above `max_length` are split."""
    starts, parent = [start], -1
    first_index, previous_container = len(spans), None
    for member_start, member_end, container in (
        _find_members(text, start, end, max_length) if end - start > max_length else ()
    ):
        if container.end - container.start <= max_length or member_start == starts[-1]:
            continue
        if member_start == container.start + 1:
            # An opener stays with its first member, unless that is one of several objects, which it would tie to all.
            is_keyed = text[container.start] == "[" or text[container.start - 1] in ": "
            is_boundary = is_keyed and text[member_start:member_end].rstrip(", ").endswith(("}", "]"))
        else:
            is_boundary = member_end - starts[-1] > _GROUP_LENGTH or previous_container is not container
        previous_container = container
        if is_boundary:
            spans.append(Span(member_start, parent, _get_closers(container, end)))
            parent = first_index + bisect_right(starts, container.start) - 1 if container.outer else -1
            starts.append(member_start)
    spans.append(Span(end, parent))
    # A fragment of a few terms is shown with its predecessor, as context. Needed recall does not credit it alone.
    heads = {span.parent for span in spans[first_index:]}
    for index, fragment_start in enumerate(starts[1:], first_index + 1):
        span, previous = spans[index], spans[index - 1]
        is_in_string = bool(previous.closers) and text[previous.closers[0]] in "\"'"
        is_free = not is_in_string and index not in heads and previous.parent != index - 2
        if is_free and not _CONTEXT_PATTERN.match(text, fragment_start, span.end):
            spans[index] = Span(span.end, index - 1, span.closers)


def _find_members(text: str, start: int, end: int, max_length: int) -> list[tuple[int, int, _Container]]:
    """Return the start, end and container of the members of all containers in a line, sorted by start."""
    members = []
    stack = [_Container(start - 1, end, None, start)]
    ignored_depth = 0
    for token in _JSON_TOKEN_PATTERN.finditer(text, start, end):
        container, (token_start, token_end) = stack[-1], token.span()
        character = text[token_start]
        if character in "[{(":
            if len(stack) > _MAX_JSON_DEPTH:
                ignored_depth += 1
            else:
                stack.append(_Container(token_start, end, container, token_end))
        elif ignored_depth:
            ignored_depth -= character in "]})"
        elif character == ",":
            members.append((container.member_start, token_end, container))
            container.member_start = token_end
        elif character in "]})" and container.outer:
            members.append((container.member_start, token_start, container))
            stack.pop().end = token_start
        elif token_end - token_start > max_length:
            string_end = token_end - (text[token_end - 1] == character)
            members += _split_string(text, _Container(token_start, string_end, container, token_start + 1), max_length)
    members += [(container.member_start, end, container) for container in stack]
    return sorted([member for member in members if member[0] < member[1]], key=itemgetter(0))


def _split_string(text: str, string: _Container, max_length: int) -> Iterator[tuple[int, int, _Container]]:
    start = string.member_start
    for line in _ESCAPED_LINE_PATTERN.finditer(text, start, string.end):
        if line.end() - start <= max_length // 2:
            yield start, line.end(), string
            start = line.end()
            continue
        for sentence in _iter_sentences(text, *line.span()):
            for end in _find_clause_ends(text, *sentence, max_length):
                yield start, end, string
                start = end


def _get_closers(container: _Container, line_end: int) -> tuple[int, ...]:
    closers = []
    while container.outer:
        if container.end < line_end:
            closers.append(container.end)
        container = container.outer
    return tuple(closers)
