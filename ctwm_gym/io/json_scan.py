"""Reads the records of a JSON array, or of JSON Lines, one at a time and with their byte offsets."""

import codecs
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from ctwm_gym.errors import InputError

MAX_RECORD_CHARACTERS = 32_000_000
"""Stops a malformed record from being read to the end of a large file. One of LongMemEval M has 5.5 million."""
_CHUNK_BYTES = 8_000_000  # A record that crosses the end of a chunk is parsed twice, so chunks hold several.
_encode_scalar = json.JSONEncoder(ensure_ascii=False, default=str).encode
_SEPARATOR = re.compile(r"[\s,]*")


class TruncatedLineError(InputError):
    """The last line of a JSON Lines file is incomplete, and all the records before it were read."""


class JsonRecord(NamedTuple):
    """An object or a list, with the line on which it starts, its first byte and the byte after its last."""

    value: Any
    line: int
    start: int
    end: int


class JsonFloat(float):
    """A float that keeps its spelling, such as `1.50`."""

    __slots__ = ("text",)

    def __init__(self, text: str) -> None:
        self.text = text


def parse_json(text: str | bytes) -> Any:
    """Parse JSON, keeping the spelling of floats for `dump_json`."""
    return json.loads(text, parse_float=JsonFloat)


def dump_json(value: Any, *, compact: bool = False) -> str:
    """Serialize `value` on one line, with non-ASCII text unescaped and each `JsonFloat` as it was written."""
    comma, colon = (",", ":") if compact else (", ", ": ")
    if isinstance(value, dict):
        items = (f"{dump_json(str(key))}{colon}{dump_json(item, compact=compact)}" for key, item in value.items())
        return f"{{{comma.join(items)}}}"
    if isinstance(value, list | tuple):
        return f"[{comma.join(dump_json(item, compact=compact) for item in value)}]"
    return value.text if isinstance(value, JsonFloat) else _encode_scalar(value)


def scan_json(
    path: Path, *, enter_array: bool = True, exact_floats: bool = False, name: Path | None = None
) -> Iterator[JsonRecord]:
    """Yield each record of a file. Memory grows with one record, not with the file.

    Args:
        path: A JSON or JSON Lines file.
        enter_array: Whether a file that starts with `[` is one array of records. If not, that array is a record.
        exact_floats: Whether floats are parsed as `JsonFloat`.
        name: The path to show in errors, if `path` is a temporary copy.
    """
    with path.open("rb") as file:
        reader = _JsonReader(file, json.JSONDecoder(parse_float=JsonFloat if exact_floats else None))
        try:
            yield from _iter_records(reader, enter_array)
        except (ValueError, RecursionError) as error:
            if isinstance(error, UnicodeDecodeError):
                cause = "this is not UTF-8 text. Save it as JSON in UTF-8"
            else:
                cause = f"the JSON is truncated or malformed: {error}"
            error_type = TruncatedLineError if reader.is_last_line_truncated() else InputError
            raise error_type(f"{name or path}, line {reader.line}: {cause}.") from error


def read_span(path: Path, start: int, end: int, *, exact_floats: bool = False) -> Any:
    """Return the value of the record that `scan_json` found at these byte offsets."""
    with path.open("rb") as file:
        file.seek(start)
        return (parse_json if exact_floats else json.loads)(file.read(end - start))


def _iter_records(reader: _JsonReader, enter_array: bool) -> Iterator[JsonRecord]:
    in_array = enter_array and reader.peek() == "["
    reader.is_in_array = in_array
    if in_array:
        reader.advance(1)
    while reader.peek() in ("{", "["):
        line, start = reader.line, reader.offset
        value = reader.read_record()
        yield JsonRecord(value, line, start, reader.offset)
    if in_array:
        if reader.peek() != "]":
            raise ValueError("expected another record or the closing bracket")
        reader.advance(1)
    if character := reader.peek():
        raise ValueError(f"expected {'the end of the file' if in_array else 'a record'}, got {character!r}")


class _JsonReader:
    """Reads a file a chunk at a time. `line` and `offset`, in bytes, locate the first unread character."""

    def __init__(self, file: BinaryIO, decoder: json.JSONDecoder) -> None:
        encoding = json.detect_encoding(file.read(4))
        file.seek(0)
        self._file = file
        self._decoder = decoder
        self._is_incomplete = self._has_record = self.is_in_array = False
        self._decode = codecs.getincrementaldecoder(encoding)().decode
        self._encode = codecs.getincrementalencoder(encoding)().encode
        self._text = ""
        self._position = 0
        self.line = 1
        self.offset = 0

    def peek(self) -> str:
        """Return the next character after whitespace and commas, or "" at the end of the file."""
        while True:
            separator = _SEPARATOR.match(self._text, self._position)
            self.advance(len(separator[0]) if separator else 0)
            if self._position < len(self._text) or not self._read_chunk():
                return self._text[self._position : self._position + 1]

    def advance(self, character_count: int) -> None:
        skipped = self._text[self._position : self._position + character_count]
        self.line += skipped.count("\n")
        self.offset += len(self._encode(skipped))
        self._position += character_count

    def read_record(self) -> Any:
        while True:
            try:
                value, end = self._decoder.raw_decode(self._text, self._position)
            except json.JSONDecodeError as error:
                line = self.line + self._text.count("\n", self._position, error.pos)
                reason = f"{error.msg.removesuffix(' at')} on line {line}"
                if len(self._text) - self._position > MAX_RECORD_CHARACTERS:
                    limit = f"{MAX_RECORD_CHARACTERS:,} characters"
                    raise ValueError(f"no whole record within the limit of {limit} ({reason})") from None
                error_offset = error.pos - self._position
                if not self._read_chunk():
                    # A closing bracket after the error shows that the record is malformed, not incomplete.
                    is_closed = self._text[error_offset:].rstrip().endswith(("}", "]"))
                    self._is_incomplete = error.msg.startswith("Unterminated") or not is_closed
                    raise ValueError(reason) from None
            else:
                self.advance(end - self._position)
                self._has_record = True
                return value

    def is_last_line_truncated(self) -> bool:
        """Return whether the record that failed to parse is alone on the last line, after complete records."""
        is_last_line = self._is_incomplete and "\n" not in self._text[self._position :].rstrip()
        return is_last_line and self._has_record and not self.is_in_array

    def _read_chunk(self) -> bool:
        chunk = self._file.read(_CHUNK_BYTES)
        try:
            self._text = self._text[self._position :] + self._decode(chunk, final=not chunk)
        except UnicodeDecodeError as error:
            self._is_incomplete = not chunk
            self.line += self._text.count("\n", self._position) + error.object.count(b"\n", 0, error.start)
            raise
        self._position = 0
        return bool(chunk)
