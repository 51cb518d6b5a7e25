"""Builds percepts from observations, for environments that provide none."""

import hashlib
import json
import re
from collections.abc import Callable, Mapping
from typing import Any

import gymnasium as gym
import numpy as np
from msgspec.structs import replace

from ctwm_gym.errors import InputError
from ctwm_gym.percept import PartLengths, Percept, measure_parts
from ctwm_gym.spaces import map_action_names

type ObservationFunction = Callable[[Any], Any]

_MAX_ARRAY_SIZE = 256
_SHORT_ID = re.compile(r"[\w.,-]{1,32}")
_WORD = re.compile(r"[^\W_]{1,12}")
_MAX_LISTED_ACTIONS = 64
_MAX_READABLE_ID_LENGTH = 40
"""In characters. A longer id from `state_fn` is not written into the memory."""


class Perceiver:
    """Converts each step's observation to a percept, and its action to text.

    The innermost wrapper stores its percept in `info`, so the memory and the monitors share it.
    """

    def __init__(
        self,
        env: gym.Env[Any, Any],
        text_fn: ObservationFunction | None = None,
        state_fn: ObservationFunction | None = None,
        needs_text: bool = False,
    ) -> None:
        _reject_autoreset(env)
        self._world = env.unwrapped.spec.id if env.unwrapped.spec else ""
        self._text_fn = text_fn
        self._state_fn = state_fn
        if text_fn is None and (needs_text or state_fn is None):
            _reject_pixels(getattr(env, "observation_space", None), "observation")
        self._action_names = _get_action_names(env)

    def get_text(self, observation: Any) -> str:
        if self._text_fn:
            return str(self._text_fn(observation))
        return observation if isinstance(observation, str) else _format_value(observation)

    def get_percept(self, observation: Any, info: dict[str, Any], text: str | None = None) -> Percept:
        """Return `info["percept"]`, building and storing it if it is absent."""
        percept = info.get("percept")
        if isinstance(percept, Percept):
            if self._state_fn is None:
                return percept
            percept = replace(percept, state=_format_value(self._state_fn(observation)))
        else:
            percept = self._build_percept(observation, info, text)
        info["percept"] = percept
        info.setdefault("admissible_actions", percept.actions)
        if self._state_fn or "state" not in info:
            info["state"] = percept.state
        return percept

    def resolve_action(self, action: Any, info: dict[str, Any]) -> str:
        """Return the text of `action`. The name of a `Discrete` action is also stored in `info["action_text"]`."""
        if self._action_names and "action_text" not in info and not isinstance(action, str):
            name = self._action_names.get(int(action), str(action))
            if name != str(action):
                info["action_text"] = name
        return get_action_text(action, info)

    def _build_percept(self, observation: Any, info: dict[str, Any], text: str | None) -> Percept:
        if self._state_fn:
            state = _format_value(self._state_fn(observation))
            text = state if text is None else text
            is_digest = len(state) > _MAX_READABLE_ID_LENGTH
        else:
            text = self.get_text(observation) if text is None else text
            state = _make_state_id(text)
            is_digest = state != text
        # DiscreteActions names its actions by their text, and marks the valid ones in its mask.
        discrete_actions = () if "action_mask" in info and "action_text" in info else tuple(self._action_names.values())
        actions = discrete_actions or get_admissible_actions(info) or ()
        return Percept(
            state, text, actions, world=self._world, raw=True, digest=is_digest, parts=_get_parts(info, text)
        )


def _get_parts(info: dict[str, Any], text: str) -> PartLengths:
    """Return the messages in `info["observation_parts"]`, unless a wrapper or `text_fn` has changed their text."""
    parts = info.get("observation_parts") or ()
    try:
        is_unchanged = "\n".join([part_text for _, _, part_text in parts]) == text
    except (TypeError, ValueError) as error:
        raise InputError(
            f'info["observation_parts"] must be (speaker, call, text) tuples, got {parts!r:.80}.'
        ) from error
    return measure_parts(parts) if is_unchanged else ()


def _get_action_names(env: gym.Env[Any, Any]) -> dict[int, str]:
    """Map each action of a small `Discrete` space to its name in `metadata["action_names"]`, or to its number."""
    space = getattr(env, "action_space", None)
    names = env.metadata.get("action_names")
    if not isinstance(space, gym.spaces.Discrete):
        if names is not None:
            raise InputError(f"action_names requires a Discrete action space, got {space}.")
        return {}
    return {} if names is None and space.n > _MAX_LISTED_ACTIONS else map_action_names(space, names)


def get_admissible_actions(info: dict[str, Any]) -> tuple[str, ...] | None:
    """Return `info["admissible_commands"]` (TextWorld's key) or `info["admissible_actions"]`, or None."""
    for key in ("admissible_commands", "admissible_actions"):
        if isinstance(actions := info.get(key), list | tuple):
            return tuple(map(str, actions))
    return None


def get_action_text(action: Any, info: dict[str, Any]) -> str:
    """Return the text that records use for `action`. `info` is the one returned by the step that took it."""
    if "action_text" in info:
        return str(info["action_text"])
    if type(action) is str:
        return action
    text = _format_value(int(action) if isinstance(action, bool | np.bool_) else action)
    percept = info.get("percept")
    names = percept.actions if isinstance(percept, Percept) else ()
    if names and text not in names and not isinstance(action, str) and not names[0].lstrip("-").isdigit():
        raise InputError(
            f"action {text} cannot be recorded or scored: the environment's actions are strings such as "
            f'{names[0]!r}. Use DiscreteActions, or set info["action_text"] in your wrapper.'
        )
    return text


def _format_value(value: Any) -> str:
    """Serialize a value of a Gymnasium space without truncation."""
    if isinstance(value, np.ndarray | np.generic):
        if value.dtype.kind == "f":
            return ",".join(map(str, np.ravel(value)))
        value = value.tolist()
    if isinstance(value, Mapping):
        return "\n".join(f"{key}: {_format_entry(value[key])}" for key in sorted(value, key=str))
    if isinstance(value, list | tuple):
        if any(isinstance(item, Mapping) for item in value):
            return _format_json(value)
        is_nested = any(isinstance(item, list | tuple | np.ndarray | str) for item in value)
        return f"[{' | '.join(map(_format_value, value))}]" if is_nested else ",".join(map(_format_value, value))
    return str(value)


def _format_entry(value: Any) -> str:
    """Serialize a nested dict as JSON, so that its fields stay on one line."""
    return _format_json(value) if isinstance(value, Mapping) else _format_value(value)


def _format_json(value: Any) -> str:
    def convert_value(other: Any) -> Any:
        return dict(other) if isinstance(other, Mapping) else _format_value(other)

    return json.dumps(value, ensure_ascii=False, default=convert_value)


def _make_state_id(text: str) -> str:
    """Return `text` if it is a short identifier, otherwise its first two words and a digest."""
    if _SHORT_ID.fullmatch(text):
        return text
    digest = hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=5).hexdigest()
    return "-".join([*_WORD.findall(text[:200])[:2], digest])


def _reject_autoreset(env: gym.Env[Any, Any]) -> None:
    """`Autoreset` reports a reset as a step, which would record a false transition between two episodes."""
    while isinstance(env, gym.Wrapper):
        if isinstance(env, gym.wrappers.Autoreset):
            raise InputError("env contains Autoreset, which hides resets from outer wrappers. Apply it outermost.")
        env = env.env


def _reject_pixels(space: gym.Space[Any] | None, space_name: str, is_only_entry: bool = True) -> None:
    """Reject images and large arrays. A small grid among other entries, like MiniGrid's view, is symbolic."""
    if isinstance(space, gym.spaces.Dict | gym.spaces.Tuple):
        subspaces = space.spaces.items() if isinstance(space, gym.spaces.Dict) else enumerate(space.spaces)
        for key, item in subspaces:
            _reject_pixels(item, f"{space_name}[{key!r}]", is_only_entry=len(space) == 1)
    elif isinstance(space, gym.spaces.Box) and (
        np.prod(space.shape) > _MAX_ARRAY_SIZE or (is_only_entry and len(space.shape) > 2)
    ):
        raise InputError(
            f"{space_name} is an image or a large array of shape {space.shape}, but a memory requires text. Pass "
            "text_fn= to map the observation to text, and optionally state_fn= to map it to a state id."
        )
