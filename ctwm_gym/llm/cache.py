"""The layers that answer a request without a server: an episode's recorded calls, and the reply cache."""

import hashlib
import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from ctwm_gym.decision import Call
from ctwm_gym.errors import InputError
from ctwm_gym.io.files import write_file
from ctwm_gym.llm.errors import (
    FILTERED,
    OVERFLOW,
    PROMPT_REJECTED,
    ContentFilterError,
    ContextOverflowError,
    ModelError,
)
from ctwm_gym.llm.request import Layer, ModelRequest, ModelResponse
from ctwm_gym.llm.thinking import strip_thinking
from ctwm_gym.meter import EpisodeMeter

_VERSION = 1
_LOCK_POLL_SECONDS = 0.01
_CATEGORY_BY_REASON = {ContextOverflowError.reason: OVERFLOW, ContentFilterError.reason: FILTERED}


class Recording:
    """Repeats an episode's recorded replies and failures in a resume or a replay, and gives filler in a dry run."""

    def __init__(self, inner: Layer, episode: EpisodeMeter) -> None:
        self._inner, self._episode = inner, episode

    def send(self, request: ModelRequest) -> ModelResponse:
        if self._episode.mode == "dry":
            calls = [Call(reply=request.dry_run_reply, role=request.role, billed_up_to=request.max_tokens)]
        elif not (calls := self._episode.pop_recorded_calls(request.request_id)):
            return self._inner.send(request)
        request.calls.extend(replace(call, messages=call.messages or request.messages) for call in calls)
        last = request.calls[-1]
        return ModelResponse(last, _CATEGORY_BY_REASON.get(last.raised, PROMPT_REJECTED) if last.raised else None)


class _Entry(msgspec.Struct):
    version: int
    call: Call = Call()
    cut_off: bool = False
    earlier: tuple[Call, ...] = ()
    """The billed attempts before `call`, so that a cached reply counts as many tokens as it first did."""
    identity: tuple[str, bool] = ("", False)
    """Only in caches of release 0.2, which have one such entry for each model, with its server's description."""


class ReplyCache:
    """Stores one JSON file a reply. Files are written atomically, so threads and processes read without a lock.

    Args:
        inner: Answers a request that is not cached.
        directory: The cache.
        scope: The id of the run, which was part of some keys in release 0.2.
    """

    def __init__(self, inner: Layer, directory: str | os.PathLike[str], scope: str | None = None) -> None:
        self._inner, self._directory, self._scope = inner, Path(directory).expanduser().absolute(), scope

    def send(self, request: ModelRequest) -> ModelResponse:
        from filelock import FileLock

        if (key := request.cache_key) is None:
            return self._inner.send(request)
        path = self._get_path(key)
        try:
            if response := self._load_reply(request, path) or self._load_release_0_2_reply(request, key):
                return response
            path.parent.mkdir(parents=True, exist_ok=True)
            # Only one thread of any process sends the request. The lock is released if its process exits.
            with FileLock(path.with_suffix(".lock")).acquire(poll_interval=_LOCK_POLL_SECONDS):
                response = self._load_reply(request, path) or self._fetch_reply(request, path)
            if path.exists():
                with suppress(OSError):
                    path.with_suffix(".lock").unlink()
            return response
        except OSError as error:
            raise ModelError(f"Cannot use the reply cache: {error}. Free space, or use another directory.") from error

    def _fetch_reply(self, request: ModelRequest, path: Path) -> ModelResponse:
        response = self._inner.send(request)
        if response.category is None and _has_output(response.call):
            *earlier, last = (replace(call, messages=()) for call in request.calls)
            billed = tuple(call for call in earlier if call.prompt_tokens is not None)
            entry = {"version": _VERSION, "call": last, "cut_off": last.cut_off, "earlier": billed}
            write_file(path, msgspec.json.encode(entry))
        return response

    def _load_reply(self, request: ModelRequest, path: Path) -> ModelResponse | None:
        entry = self._read_entry(path)
        if entry is None or not _has_output(entry.call):
            return None
        request.calls.extend(
            replace(call, messages=request.messages, role=request.role, request=request.request_id, from_cache=True)
            for call in (*entry.earlier, replace(entry.call, cut_off=entry.cut_off))
        )
        return ModelResponse(request.calls[-1])

    def _load_release_0_2_reply(self, request: ModelRequest, key: tuple[Any, ...]) -> ModelResponse | None:
        """Release 0.2 appended the server's description of the model, the run's id, or both to the key."""
        address, model = key[1:3] if request.path == "/embeddings" else key[:2]
        entry = self._read_entry(self._get_path(("identity", address, model)))
        description = entry and entry.identity[0]
        for suffix in ((description,), (self._scope,), (description, self._scope)):
            if all(suffix) and (response := self._load_reply(request, self._get_path((*key, *suffix)))):
                return response
        return None

    def _read_entry(self, path: Path) -> _Entry | None:
        try:
            data = msgspec.json.decode(path.read_bytes(), type=dict[str, Any])
            if (version := msgspec.convert(data.get("version"), int)) > _VERSION:
                raise InputError(
                    f"The reply cache {self._directory} has format {version}, and this ctwm-gym reads {_VERSION}. "
                    "Upgrade ctwm-gym, or use another cache directory."
                )
            return msgspec.convert(data, _Entry)
        except FileNotFoundError, msgspec.DecodeError, UnicodeError:  # A corrupt entry is requested again.
            return None

    def _get_path(self, key: Any) -> Path:
        digest = hash_json(key)
        return self._directory / digest[:2] / f"{digest[2:]}.json"


def _has_output(call: Call) -> bool:
    return bool(call.tool_calls or strip_thinking(call.reply or ""))


def hash_json(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()
