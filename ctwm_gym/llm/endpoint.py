"""A server's address and credentials, separated so that only the address is shown or stored."""

import os
import re
from base64 import b64encode
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import unquote, urlsplit

from ctwm_gym.errors import InputError
from ctwm_gym.llm.errors import ModelKeyError

_OPENAI_URL = "https://api.openai.com/v1"
_REDACTED = "[hidden]"
# Shorter keys are placeholders, such as "EMPTY", which a reply may contain as a word.
_MIN_KEY_LENGTH = 8
# Servers also echo keys with the middle masked.
_KEY_PATTERN = re.compile(r"\bsk-[\w*.-]{6,}")
# Not every "token" or "key" is a secret: see "eos_token" and "prompt_cache_key".
_SECRET_NAME = re.compile(
    r"secret|password|authorization|credential|(?<!cache.)key$|(^|access.?|auth.?|api.?|bearer.?|session.?|hf.?)token$",
    re.IGNORECASE,
)


def server_address(base_url: str | None = None) -> str:
    """Return the server that `base_url`, or else the environment, names. It has no credentials, so it can be stored."""
    try:
        url = urlsplit(_resolve_url(base_url))
        is_valid = url.scheme in ("http", "https") and url.hostname and url.port != 0 and not url.fragment
    except ValueError, AttributeError, TypeError:  # The last two: base_url is not a string.
        is_valid = False
    # An unescaped "/" in a password would leave the rest of it in the path.
    if not is_valid or "@" in url.path or re.search(r"[\x00-\x20\x7f]", url.geturl()):
        raise InputError("base_url must be an HTTP address, such as http://127.0.0.1:8000/v1.")
    if not re.fullmatch(r"(api-version=[\w.-]+)?", url.query):
        raise InputError(
            "base_url has a query other than api-version, which HTTP logs would show. "
            "Remove it, and put any key in OPENAI_API_KEY."
        )
    return url._replace(netloc=url.netloc.rpartition("@")[2], path=url.path.rstrip("/")).geturl()


class Endpoint:
    """The address of a server, and the headers that are sent to it.

    The key, login and headers of the `OPENAI_*` variables go only to the server that `OPENAI_BASE_URL` names, which
    is OpenAI by default.
    """

    def __init__(self, base_url: str | None, api_key: str | None, extra_body: Mapping[str, Any]) -> None:
        self.address = server_address(base_url)
        is_configured = _parse_origin(self.address) == _parse_origin(_resolve_url(None))
        variables = os.environ if is_configured else {}
        self._api_key = (api_key or variables.get("OPENAI_API_KEY", "")).strip()
        self._secrets = [self._api_key, *_find_secrets(extra_body)]
        self.headers = _read_environment_headers(variables)
        self._secrets += [value for value in self.headers.values() if len(value) >= _MIN_KEY_LENGTH]
        if self._api_key and (api_key or "authorization" not in self.headers):
            self.headers["authorization"] = f"Bearer {self._api_key}"
        # A stored address has lost its login, which OPENAI_BASE_URL restores.
        urls = [base_url, None] if is_configured else [base_url]
        for url in (urlsplit(_resolve_url(each)) for each in urls):
            if url.username or url.password:
                user, password = unquote(url.username or ""), unquote(url.password or "")
                login = b64encode(f"{user}:{password}".encode()).decode()
                self.headers["authorization"] = f"Basic {login}"
                self._secrets += [login, password or user]
                break

    def check_credentials(self) -> None:
        """Raise `ModelKeyError` if a request is certain to fail."""
        if not re.fullmatch(r"[ -~]*", "".join(self.headers.values())):
            raise ModelKeyError("The API key or a header has a line break or a non-ASCII character. Copy it again.")
        if "authorization" not in self.headers and urlsplit(self.address).hostname == urlsplit(_OPENAI_URL).hostname:
            raise ModelKeyError(
                "There is no API key for OpenAI. Set OPENAI_API_KEY and unset OPENAI_BASE_URL, or pass the base URL "
                "of a local server, which needs no key."
            )

    def redact_reply(self, text: str) -> str:
        """Remove this endpoint's secrets from a model's reply."""
        for secret in self._secrets:
            if len(secret) >= _MIN_KEY_LENGTH:
                text = text.replace(secret, _REDACTED)
        return text

    def redact_error(self, text: str) -> str:
        """Remove secrets of any length, and anything shaped like a key, from a server's error message."""
        text = self.redact_reply(text)
        for secret in filter(None, self._secrets):
            text = re.sub(rf"(?<!\w){re.escape(secret)}(?!\w)", _REDACTED, text)
        return _KEY_PATTERN.sub(_REDACTED, text)


def is_secret_name(name: str) -> bool:
    """Return whether a request field with this name holds a credential."""
    return bool(_SECRET_NAME.search(str(name)))


def remove_secrets(value: Any) -> Any:
    """Return the JSON `value` without the fields, at any depth, that hold a credential."""
    if isinstance(value, Mapping):
        return {name: remove_secrets(item) for name, item in value.items() if not is_secret_name(name)}
    return list(map(remove_secrets, value)) if isinstance(value, list | tuple) else value


def _find_secrets(value: Any, is_secret: bool = False) -> Iterator[str]:
    if isinstance(value, Mapping):
        for name, item in value.items():
            yield from _find_secrets(item, is_secret or is_secret_name(name))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _find_secrets(item, is_secret)
    elif isinstance(value, str) and is_secret:
        yield value


def _resolve_url(base_url: str | None) -> str:
    return (base_url or os.environ.get("OPENAI_BASE_URL") or os.environ.get("OPENAI_API_BASE") or _OPENAI_URL).strip()


def _parse_origin(url: str) -> tuple[str, str | None, int] | None:
    try:
        parts = urlsplit(url)
        return parts.scheme, parts.hostname, parts.port or (443 if parts.scheme == "https" else 80)
    except ValueError:
        return None


def _read_environment_headers(variables: Mapping[str, str]) -> dict[str, str]:
    """Read the variables of OpenAI's own client. `OPENAI_CUSTOM_HEADERS` has one "Name: value" a line."""
    headers = {
        "openai-organization": variables.get("OPENAI_ORG_ID", ""),
        "openai-project": variables.get("OPENAI_PROJECT_ID", ""),
    }
    for line in variables.get("OPENAI_CUSTOM_HEADERS", "").splitlines():
        name, _, value = line.partition(":")
        headers[name.strip().lower()] = value
    return {name: value.strip() for name, value in headers.items() if value.strip()}
