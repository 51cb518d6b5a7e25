"""A log's episodes by name. The log is parsed once into a SQLite file in the cache, which all processes share."""

import hashlib
import json
import os
import re
import sqlite3
import time
import warnings
from collections.abc import Iterable
from contextlib import closing, suppress
from functools import cached_property, lru_cache
from pathlib import Path
from statistics import median
from typing import Any

import msgspec
from filelock import FileLock

from ctwm_gym.chat import formats
from ctwm_gym.chat.conversations import Conversation
from ctwm_gym.chat.messages import Message
from ctwm_gym.envs.logs._reader import LogReader, list_files
from ctwm_gym.envs.logs._tasks import infer_tasks
from ctwm_gym.envs.splits import SPLITS, get_split
from ctwm_gym.errors import InputError, check_choice
from ctwm_gym.io.files import RUN_TOKEN, get_cache_directory, write_atomically

SAMPLE_PATH = Path(__file__).with_name("sample.jsonl")
_CACHE_LIFETIME_SECONDS = 7 * 24 * 3600
_SCHEMA = """
PRAGMA journal_mode = OFF;
PRAGMA synchronous = OFF;
CREATE TABLE episodes (
    number INTEGER PRIMARY KEY, name TEXT UNIQUE, task TEXT, split TEXT, history_hash TEXT, is_request INTEGER,
    has_task INTEGER, has_calls INTEGER, character_count INTEGER, fields TEXT, messages TEXT
);
CREATE INDEX episodes_by_history ON episodes (history_hash);
CREATE INDEX episodes_by_split ON episodes (split, number, name, task);
CREATE TEMPORARY TABLE prefixes (hash TEXT PRIMARY KEY) WITHOUT ROWID;
CREATE TABLE summary (has_calls INTEGER, median_characters REAL, warnings TEXT);
"""


class Log:
    """The episodes of one split of a log. Opening it checks every episode, so that no run fails halfway.

    Attributes:
        path: The log's file or directory.
        files: The files that it consists of.
        has_calls: Whether any episode of the log, in any split, has a tool call.
        median_characters: The median length of the log's episodes, without their system prompts.
    """

    def __init__(self, path: str | os.PathLike[str] | None, split: str, task_pattern: str | None) -> None:
        self._split = check_choice("split", split, SPLITS)
        self.path = SAMPLE_PATH if path is None else Path(path).expanduser().resolve()
        if not self.path.exists():
            raise InputError(f"There is no log file or directory at {path}.")
        if run_token := RUN_TOKEN.get():
            self._database_path, self.files = _prepare_run_database(self.path, task_pattern, run_token)
        else:
            self._database_path, self.files = _prepare_database(self.path, task_pattern)
        ((has_calls, median_characters, messages),) = self._query("SELECT * FROM summary")
        self.has_calls, self.median_characters = bool(has_calls), float(median_characters)
        for message in json.loads(messages):
            warnings.warn(message, stacklevel=1)
        if split != "all" and not self._query("SELECT 1 FROM episodes WHERE split = ? LIMIT 1", split):
            raise InputError(
                f"No task of {self.path} is in split={split!r}. Use split='all', or distinguish more tasks with a "
                '"task" field in each episode or with task_pattern.'
            )

    @cached_property
    def tasks(self) -> dict[str, str]:
        """The task of each episode, by name, in the log's order."""
        return dict(
            self._query("SELECT name, task FROM episodes WHERE ? IN ('all', split) ORDER BY number", self._split)
        )

    @cached_property
    def names(self) -> tuple[str, ...]:
        """The names of the episodes, in the log's order."""
        return tuple(self.tasks)

    def get_task(self, name: str) -> str:
        """Return the task of an episode."""
        return self._read_column("task", name)

    def read_messages(self, name: str) -> list[Message]:
        """Return the messages of an episode."""
        return msgspec.convert(json.loads(self._read_column("messages", name)), list[Message])

    def read_fields(self, name: str) -> Any:
        """Return the scalar fields of an episode's JSON record."""
        return json.loads(self._read_column("fields", name))

    def _read_column(self, column: str, name: str) -> str:
        rows = self._query(f"SELECT {column} FROM episodes WHERE name = ? AND ? IN ('all', split)", name, self._split)
        if not rows:
            raise InputError(
                f"{self.path} has no episode {name!r} in split={self._split!r}. The first is {self.names[0]!r}."
            )
        return str(rows[0][0])

    def _query(self, statement: str, *parameters: str) -> list[Any]:
        # A connection for each query keeps the environment picklable, and safe to fork.
        if not self._database_path.exists():
            raise InputError(f"{self.path} or its cache changed while it was in use. Score a copy that is not written.")
        with closing(sqlite3.connect(f"{self._database_path.as_uri()}?immutable=1", uri=True)) as database:
            return database.execute(statement, parameters).fetchall()


def _hash_text(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()


def _hash_file_states(files: Iterable[Path]) -> str:
    return _hash_text(
        repr([(str(file), (status := file.stat()).st_size, status.st_ctime_ns, status.st_mtime_ns) for file in files])
    )


def _prepare_database(path: Path, task_pattern: str | None) -> tuple[Path, tuple[Path, ...]]:
    """Return the database of the log's current content, and the log's files. Build it if no process has."""
    try:
        pattern = None if task_pattern is None else re.compile(task_pattern)
    except (re.PatternError, TypeError) as error:
        raise InputError(f"task_pattern must be a regular expression, got {task_pattern!r}: {error}.") from None
    directory = get_cache_directory("logs").absolute()
    directory.chmod(0o700)  # Logs are private.
    parser_files = sorted([*Path(formats.__file__).parent.glob("*.py"), *Path(__file__).parent.glob("*.py")])
    files = tuple(list_files(path))
    # Installations that share the cache have separate entries, and an upgrade replaces an entry.
    log_key = _hash_text(repr((str(path), task_pattern, __file__)))[:16]
    database_path = directory / f"{log_key}-{_hash_file_states([*files, *parser_files])[:16]}.sqlite"
    with FileLock(directory / f"{log_key}.lock"):
        if not database_path.exists():
            _evict_databases(directory, log_key)
            with write_atomically(database_path) as temporary_path:
                _build_database(temporary_path, path, pattern)
        os.utime(database_path)
    return database_path, files


@lru_cache(maxsize=16)
def _prepare_run_database(path: Path, task_pattern: str | None, run_token: str) -> tuple[Path, tuple[Path, ...]]:
    """A run opens the log for each episode, and checking all files of a directory each time would be quadratic."""
    return _prepare_database(path, task_pattern)


def _evict_databases(directory: Path, log_key: str) -> None:
    """Delete the outdated databases of one log, and those of any log that were not opened recently."""
    for file in directory.glob("*.sqlite"):
        with suppress(OSError):  # Another process deleted it, or has it open on Windows.
            if file.name.startswith(log_key) or file.stat().st_mtime < time.time() - _CACHE_LIFETIME_SECONDS:
                file.unlink()


def _build_database(database_path: Path, log_path: Path, task_pattern: re.Pattern[str] | None) -> None:
    reader = LogReader(log_path, database_path.parent)
    with closing(sqlite3.connect(database_path)) as database, database:
        database.executescript(_SCHEMA)
        for number, (member, conversation) in enumerate(reader.iter_conversations(), 1):
            if any(message.role == "assistant" for message in conversation.messages):
                _insert_episode(database, number, member, conversation, task_pattern)
        _group_trials(database)
        rows = database.execute("SELECT has_calls, character_count FROM episodes").fetchall()
        if not rows:
            causes = "".join(f" {message}" for message in reader.warnings[:3])
            raise InputError(f"{log_path} has no episode with an assistant message, so no action to score.{causes}")
        has_calls, character_counts = zip(*rows, strict=True)
        summary = any(has_calls), median(character_counts), json.dumps(_summarize_warnings(reader.warnings))
        database.execute("INSERT INTO summary VALUES (?, ?, ?)", summary)


def _summarize_warnings(messages: list[str]) -> list[str]:
    return messages if len(messages) <= 3 else [*messages[:2], f"Skipped {len(messages) - 2} more files or lines."]


def _insert_episode(
    database: sqlite3.Connection,
    number: int,
    member: str,
    conversation: Conversation,
    task_pattern: re.Pattern[str] | None,
) -> None:
    history_hash = _supersede_prefixes(database, conversation)
    if history_hash is None:
        return
    logged_id = conversation.fields.get("id")
    name = str((member or number) if logged_id is None else logged_id).encode(errors="replace").decode()
    while database.execute("SELECT 1 FROM episodes WHERE name = ?", (name,)).fetchone():
        name = f"{name} ({number})"
    messages, given_task = conversation.messages, _find_task(name, conversation, task_pattern)
    opening = next((message.text for message in messages if message.role == "user"), name)
    task = _hash_text(opening)[:12] if given_task is None else given_task
    row = (
        *(number, name, task, get_split(task), history_hash, conversation.request_length is not None),
        given_task is not None,
        any(message.calls for message in messages),
        sum(len(str(message)) for message in messages if message.role != "system"),
        json.dumps(conversation.fields),
        json.dumps(msgspec.to_builtins(messages)),  # Unlike msgspec.json, this accepts lone surrogates.
    )
    database.execute("INSERT INTO episodes VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)", row)


def _supersede_prefixes(database: sqlite3.Connection, conversation: Conversation) -> str | None:
    """Delete the episodes that `conversation` extends or retries, and return the hash of its history.

    Return None if an earlier conversation extends this one. A log with one request in each record repeats every
    history in the next request, and the repeats are not independent episodes.
    """
    hashes = [_hash_text(str(conversation.fields.get("task")))]
    for message in conversation.messages[: conversation.request_length]:
        if message.role != "system":  # A system prompt may change between requests, for example with the time.
            hashes.append(_hash_text(f"{hashes[-1]}{message.role}:{message}")[:32])
    history_hash = hashes.pop()
    if database.execute("SELECT 1 FROM prefixes WHERE hash = ?", (history_hash,)).fetchone():
        return None
    for prefix_hash in reversed(hashes[1:]):
        if not database.execute("INSERT OR IGNORE INTO prefixes VALUES (?)", (prefix_hash,)).rowcount:
            break
        database.execute("DELETE FROM episodes WHERE history_hash = ?", (prefix_hash,))
    if conversation.request_length is not None:
        database.execute("DELETE FROM episodes WHERE history_hash = ? AND is_request", (history_hash,))
    return history_hash


def _find_task(name: str, conversation: Conversation, task_pattern: re.Pattern[str] | None) -> str | None:
    if task_pattern is not None:
        if match := task_pattern.search(name):
            return match[0]
        raise InputError(f"task_pattern={task_pattern.pattern!r} does not match the episode name {name!r}.")
    for key in ("task", "task_id", "instance_id"):
        if (task := conversation.fields.get(key)) is not None:
            return str(task).encode(errors="replace").decode()
    return None


def _group_trials(database: sqlite3.Connection) -> None:
    """Replace the hashes of opening messages where something else identifies the tasks better."""

    def read_user_texts(name: str) -> list[str]:
        (messages,) = database.execute("SELECT messages FROM episodes WHERE name = ?", (name,)).fetchone()
        return [message["text"] for message in json.loads(messages) if message["role"] == "user"]

    openings = dict(database.execute("SELECT name, task FROM episodes WHERE NOT has_task ORDER BY number"))
    tasks = infer_tasks(list(openings), read_user_texts)
    if not tasks and len(set(openings.values())) == 1:  # A fixed greeting or instruction identifies no task.
        tasks = {name: _hash_text("\n".join(read_user_texts(name)[:2]))[:12] for name in openings}
    rows = ((task, get_split(task), name) for name, task in tasks.items())
    database.executemany("UPDATE episodes SET task = ?, split = ? WHERE name = ?", rows)
