"""Reader for the official files. A cached index of byte offsets keeps only one question in memory at a time."""

import hashlib
import os
import re
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from ctwm_gym.envs.conversation import Question, Session
from ctwm_gym.envs.download import LONGMEMEVAL_FILES, get_longmemeval_directory
from ctwm_gym.errors import InputError
from ctwm_gym.io.files import get_cache_directory, write_file
from ctwm_gym.io.json_scan import read_span, scan_json
from ctwm_gym.percept import Fact

_INDEX_VERSION = 1  # Part of the cache file name, so that an index of another version is never read.
_MAX_REPORTED_ERRORS = 5


class _IndexEntry(Struct, array_like=True):
    start: int
    end: int
    error_message: str | None


class QuestionFile:
    """The questions of a LongMemEval file, by id. Every record is validated when the file is first opened.

    `path` defaults to LongMemEval S, at the download path of `ctwm-gym data longmemeval`.
    """

    def __init__(self, path: str | os.PathLike[str] | None = None) -> None:
        path = get_longmemeval_directory() / LONGMEMEVAL_FILES["s"] if path is None else path
        self.path = Path(path).expanduser().resolve()
        if not self.path.is_file():
            raise InputError(
                f"LongMemEval file {path} not found. Pass the path of a JSON file, or download the official "
                "one with `ctwm-gym data longmemeval`."
            )
        self._signature = self._read_signature()
        self._entries = self._load_index()

    def ids(self) -> tuple[str, ...]:
        """Return every id, in file order. Raises `InputError` if any record is malformed."""
        self._raise_if_malformed([entry.error_message for entry in self._entries.values() if entry.error_message])
        return tuple(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def without_history(self, question_id: str) -> Question:
        """Return the question with empty `sessions`, which is sufficient for grading."""
        return replace(self[question_id], sessions=())

    def __getitem__(self, question_id: str) -> Question:
        if not isinstance(question_id, str) or question_id not in self._entries:
            raise InputError(
                f"{self.path} has no question {question_id!r}. Pass one of its {len(self._entries)} "
                f"question ids, such as {next(iter(self._entries))!r}."
            )
        entry = self._entries[question_id]
        self._raise_if_malformed([entry.error_message] if entry.error_message else [])
        if self._read_signature() != self._signature:
            raise InputError(f"{self.path} changed while it was in use. Create the environment again.")
        return _parse_question(read_span(self.path, entry.start, entry.end))

    def _raise_if_malformed(self, messages: list[str]) -> None:
        if messages:
            summary = "; ".join(messages[:_MAX_REPORTED_ERRORS])
            if len(messages) > _MAX_REPORTED_ERRORS:
                summary += f"; and {len(messages) - _MAX_REPORTED_ERRORS} more"
            raise InputError(f"Malformed records in {self.path}: {summary}. Fix or remove them.")

    def _read_signature(self) -> tuple[int, int, int]:
        status = self.path.stat()
        return status.st_size, status.st_mtime_ns, status.st_ino

    def _load_index(self) -> dict[str, _IndexEntry]:
        name = hashlib.sha256(repr((self.path, self._signature)).encode()).hexdigest()[:32]
        name = f"{name}.v{_INDEX_VERSION}.json"
        with suppress(OSError, msgspec.DecodeError):
            return msgspec.json.decode(
                (get_cache_directory("longmemeval") / name).read_bytes(), type=dict[str, _IndexEntry]
            )
        entries = self._build_index()
        # If the cache is not writable, the file is indexed each time it is opened.
        with suppress(OSError):
            write_file(get_cache_directory("longmemeval") / name, msgspec.json.encode(entries))
        return entries

    def _build_index(self) -> dict[str, _IndexEntry]:
        entries: dict[str, _IndexEntry] = {}
        for number, (record, _, start, end) in enumerate(scan_json(self.path), 1):
            name = get_record_name(record, number)
            try:
                _parse_question(record)
                error_message = f"question {name}: its `question_id` is used twice" if name in entries else None
            except InputError as error:
                error_message = f"question {name}: {error}"
            entries[name] = _IndexEntry(start, end, error_message)
        if not entries:
            raise InputError(
                f"{self.path} contains no questions. Download the official file with `ctwm-gym data longmemeval`."
            )
        return entries


_DATE = re.compile(r"\s*(\d{4})[/-](\d\d?)[/-](\d\d?)(?:\s*\(\w+\))?(?:[\sT]+(\d\d?):(\d\d)(?::\d\d)?)?\s*")
_NonBlank = Annotated[str, Meta(pattern=r"\S")]


class _HaystackTurn(Struct, gc=False):
    role: _NonBlank
    content: str
    has_answer: bool = False


class _QuestionRecord(Struct):
    question_id: _NonBlank
    question_type: _NonBlank
    question: _NonBlank
    question_date: str
    answer: str | int | float
    haystack_dates: list[str]
    haystack_sessions: list[list[_HaystackTurn]]
    haystack_session_ids: list[str | int] = []


def _parse_question(value: Any) -> Question:
    """Convert a decoded record to a `Question`. Raises `InputError`, naming the invalid field."""
    try:
        record = msgspec.convert(value, _QuestionRecord, strict=False)
    except msgspec.ValidationError as error:
        raise InputError(re.sub(r"`str` matching regex \S+", "text that is not blank", str(error))) from error
    dates, raw_sessions = record.haystack_dates, record.haystack_sessions
    if len(dates) != len(raw_sessions):
        raise InputError(f"`haystack_dates` has {len(dates)} dates for {len(raw_sessions)} `haystack_sessions`")
    session_ids = record.haystack_session_ids if len(record.haystack_session_ids) == len(dates) else range(len(dates))
    times = [_parse_timestamp(date, f"haystack_dates[{index}]") for index, date in enumerate(dates)]
    sessions, evidence = [], []
    # The official files are unsorted within a day. Sessions dated after the question are kept: some are evidence.
    for index in sorted(range(len(times)), key=times.__getitem__):
        turns = [turn for turn in raw_sessions[index] if turn.content and not turn.content.isspace()]
        facts = [Fact(turn.content, speaker=_normalize_speaker(turn.role), time=times[index]) for turn in turns]
        sessions.append(Session(times[index], tuple(facts), str(session_ids[index])))
        evidence += [fact for fact, turn in zip(facts, turns, strict=True) if turn.has_answer]
    return Question(
        id=record.question_id,
        type=record.question_type.strip().lower(),
        text=record.question,
        time=_parse_timestamp(record.question_date, "question_date"),
        answer=str(record.answer).removesuffix(".0" if isinstance(record.answer, float) else ""),
        sessions=tuple(sessions),
        evidence=tuple(evidence),
        abstention="_abs" in record.question_id,
    )


def get_record_name(value: Any, number: int) -> str:
    """Return the `question_id` of a decoded record, or a name made from its `number` in the file."""
    name = value.get("question_id") if isinstance(value, dict) else None
    return str(name or f"number {number}")


def _normalize_speaker(role: str) -> str:
    """Lower-case the roles "user" and "assistant". Other speaker names keep their case."""
    role = role.strip()
    return role.lower() if role.lower() in ("user", "assistant") else role


def _parse_timestamp(date: str, field: str) -> str:
    error = InputError(f"`{field}` must be a date like '2023/05/20 (Sat) 02:21', got {date[:40]!r}")
    if not (match := _DATE.fullmatch(date)):
        raise error
    year, month, day, hour, minute = map(int, match.groups("0"))
    try:
        return datetime(year, month, day, hour, minute).isoformat(timespec="minutes")
    except ValueError:
        raise error from None
