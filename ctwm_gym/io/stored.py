"""JSON for run directories and saved memories. It uses `json`, because msgspec's codec rejects lone surrogates."""

import json
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import msgspec

from ctwm_gym.errors import InputError
from ctwm_gym.io.files import write_file

Upgrade = Callable[[dict[str, Any]], dict[str, Any]]

_encode = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode


class Versioned(msgspec.Struct, frozen=True):
    format: int


def encode_line(value: Any) -> bytes:
    return f"{_encode(msgspec.to_builtins(value, enc_hook=_convert_numpy))}\n".encode(errors="surrogatepass")


def _convert_numpy(value: Any) -> Any:
    """Convert the NumPy scalars and arrays that a custom agent or environment may return."""
    return value.tolist()


def decode_json[T](data: bytes, kind: type[T], source: Path, upgrade: Upgrade | None = None) -> T:
    try:
        value = json.loads(data)
        return msgspec.convert(upgrade(value) if upgrade else value, kind)
    except (ValueError, LookupError, TypeError, RecursionError) as error:
        raise InputError(f"{source} is corrupt ({error}). Restore it, or delete it and run again.") from error


def read_json[T](path: Path, kind: type[T]) -> T:
    return decode_json(path.read_bytes(), kind, path)


def read_versioned[T](path: Path, kind: type[T], newest: int, upgrades: Mapping[int, Upgrade] | None = None) -> T:
    """Read a file whose `format` field is its version. Raises `InputError` if it exceeds `newest`.

    `upgrades` maps a format to the function that migrates its decoded JSON to format `newest`.
    """
    data = path.expanduser().read_bytes()
    if (version := decode_json(data, Versioned, path).format) > newest:
        raise InputError(f"{path} has format {version}, and this ctwm-gym reads {newest}. Upgrade ctwm-gym.")
    return decode_json(data, kind, path, (upgrades or {}).get(version))


def write_json(path: Path, value: Any) -> None:
    write_file(path, encode_line(value))


def read_complete_lines(path: Path) -> Iterator[bytes]:
    """Yield the newline-terminated lines of `path`, skipping a truncated last line. A missing file yields none."""
    if path.exists():
        with path.open("rb") as file:
            yield from (line for line in file if line.endswith(b"\n"))


def truncate_incomplete_line(path: Path) -> None:
    """Remove a last line that a crash left incomplete, so that appending to `path` is safe."""
    if path.exists():
        os.truncate(path, sum(map(len, read_complete_lines(path))))
