"""The parser of environment, memory and agent specs, such as "ctwm,tau=2"."""

import hashlib
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from ctwm_gym.agents import server_address
from ctwm_gym.errors import InputError
from ctwm_gym.llm.endpoint import is_secret_name

ComponentLike = str | type | Mapping[str, Any]
Components = ComponentLike | Iterable[ComponentLike]

_LITERALS = {"true": True, "false": False, "none": None, "null": None}
_OPTION = re.compile(r"\s*([\w-]+)\s*=\s*")
_LOGIN = re.compile(r"(?<=://)[^/\s]*@")
_SETTING = re.compile(r"[a-z]{0,8}")
"""A short word, such as "low" or "enabled", which is too short to be a key."""


class ComponentSpec(Struct, frozen=True):
    """An environment, a memory or an agent, with its options. Its label identifies it in results."""

    name: str
    options: dict[str, Any]
    label: str

    def with_defaults(self, **options: Any) -> ComponentSpec:
        """Return a copy with `options` as defaults."""
        return replace(self, options=options | self.options)

    def without_secrets(self) -> ComponentSpec:
        """Return a copy with keys and logins redacted."""
        return replace(self, options=_redact_options(self.options))


def parse_components(kind: str, components_like: Components) -> list[ComponentSpec]:
    """Parse a string, mapping or class, or an iterable of them."""
    is_sequence = isinstance(components_like, Iterable) and not isinstance(components_like, str | Mapping | type)
    components = []
    for item in components_like if is_sequence else [components_like]:  # type: ignore[union-attr]
        if isinstance(item, str):
            components += [_build_component(kind, table) for table in _parse_tables(kind, item)]
        else:
            components.append(_build_component(kind, item if isinstance(item, Mapping) else {"name": item}))
    labels = [component.label for component in components]
    if len(set(labels)) < len(labels):
        duplicate = max(labels, key=labels.count)
        raise InputError(f"The {kind} {duplicate!r} is listed twice. Remove one, or give it label=NAME.")
    return components


def normalize_builtin_name(name: str) -> str:
    """Normalize the case and separators of a built-in name. A "module:Name" is returned unchanged."""
    return name if ":" in name else name.lower().replace("_", "-")


def _parse_tables(kind: str, text: str) -> list[dict[str, Any]]:
    """In "ctwm,tau=2,graph", an option belongs to the name before it."""
    tables: list[dict[str, Any]] = []
    for key, value in _iter_items(text):
        if key is None:
            tables.append({"name": value})
        elif not tables or normalize_key(key) in tables[-1]:
            raise InputError(f"In the {kind} {text!r}, {key}= must follow a name, once, as in ctwm,tau=2.")
        else:
            tables[-1][normalize_key(key)] = value
    return tables


def _iter_items(text: str) -> Iterator[tuple[str | None, Any]]:
    """Parse each value as JSON, which may contain commas, or else as the text up to the next comma."""
    while text:
        option = _OPTION.match(text)
        text = text[option.end() :] if option else text
        word, _, rest = text.partition(",")
        if option:
            value: Any = _LITERALS.get(word.strip().lower(), word.strip())
            try:
                parsed, end = json.JSONDecoder().raw_decode(re.sub(r"^\.(?=\d)", "0.", text))
                tail, _, after = text[end - text.startswith(".") :].partition(",")
                value, rest = (value, rest) if tail.strip() else (parsed, after)
            except ValueError, RecursionError:
                pass
            yield option[1], value
        elif word.strip():
            yield None, word.strip()
        text = rest


def _build_component(kind: str, table: Mapping[str, Any]) -> ComponentSpec:
    options = {
        normalize_key(key) if normalize_key(key) in ("name", "label") else key: value for key, value in table.items()
    }
    name, label = options.pop("name", None), options.pop("label", None)
    if isinstance(name, type):
        label = label or (None if options else name.__name__)
        name = f"{name.__module__}:{name.__qualname__}"
    if not isinstance(name, str):
        raise InputError(f'Each {kind} needs a name or a class, as in name = "ctwm". Got {name!r}.')
    if "api_key" in options:
        raise InputError("The option api_key is not accepted, since a spec is saved. Set OPENAI_API_KEY instead.")
    try:
        options = json.loads(json.dumps(options, default=os.fspath, allow_nan=False))
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(
            f"The options of the {kind} {name!r} must be text, finite numbers or lists of them, so that the run "
            'can record them. Name a function or class as "module:name".'
        ) from error
    formatted_options = (
        f"{key}={value if isinstance(value, str) else json.dumps(value, separators=(',', ':'))}"
        for key, value in _redact_options(options).items()
        if key != "base_url"
    )
    return ComponentSpec(name, options, ",".join([name, *formatted_options]) if label is None else str(label))


def normalize_key(key: str) -> str:
    return str(key).lower().replace("-", "_")


def _redact_options(options: dict[str, Any]) -> dict[str, Any]:
    return {name: _redact_value(name, value, in_request=False) for name, value in options.items()}


def _redact_value(name: str, value: Any, in_request: bool) -> Any:
    """Return an option's value with keys and logins redacted."""
    in_request = in_request or name == "extra_body"
    if isinstance(value, dict):
        return {key: _redact_value(key, each, in_request or is_secret_name(name)) for key, each in value.items()}
    if isinstance(value, list):
        return [_redact_value(name, each, in_request) for each in value]
    if not isinstance(value, str):
        return value
    if is_secret_name(name) and (in_request or not name.lower().endswith("key")):
        return "[hidden]"
    # A server may take a key under any name, and an option such as sort_key may be no key at all.
    if (in_request or is_secret_name(name)) and not _SETTING.fullmatch(value):
        return f"[hidden {hashlib.sha256(ascii(value).encode()).hexdigest()[:8]}]"  # A resume detects a change.
    return server_address(value) if name == "base_url" and value.startswith("http") else _LOGIN.sub("", value)
