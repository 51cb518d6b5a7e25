"""Atomic writes, file hashes, the cache directory, and messages for OS errors."""

import errno
import hashlib
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path

from platformdirs import user_cache_dir

RUN_TOKEN: ContextVar[str] = ContextVar("run_token", default="")
"""While a job's environment is created, an id of this execution of its run. Data needs checking only once per id."""
_PERMISSION_REMEDY = "Change its permissions, or choose another path"
_REMEDIES = {
    errno.ENOENT: "Check the path",
    errno.EISDIR: "Name a file",
    errno.EACCES: _PERMISSION_REMEDY,
    errno.EPERM: _PERMISSION_REMEDY,
    errno.EROFS: "Choose a writable path",
    errno.ENOSPC: "Free some space, then run this again",
    errno.ENAMETOOLONG: "Choose a shorter name",
}


@contextmanager
def write_atomically(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a temporary path, without a suffix, whose file is renamed to `path` when the block succeeds."""
    target = Path(path).expanduser()
    target.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = target.parent / f".partial-{secrets.token_hex(8)}"
    try:
        yield temporary_path
        temporary_path.replace(target)
    except BaseException:
        with suppress(OSError):
            temporary_path.unlink()
        raise


def write_file(path: str | os.PathLike[str], content: bytes) -> None:
    """Write `content` to `path` atomically."""
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(content)


def hash_file(path: str | os.PathLike[str]) -> str:
    """Return the SHA-256 of the file at `path`."""
    with Path(path).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def get_cache_directory(name: str) -> Path:
    """Create and return the subdirectory `name` of `$CTWM_GYM_CACHE`, or of the user's cache directory."""
    directory = Path(os.environ.get("CTWM_GYM_CACHE") or user_cache_dir("ctwm-gym"), name).expanduser()
    directory.mkdir(parents=True, exist_ok=True)
    return directory


def check_writable(path: Path) -> None:
    """Raise the `OSError` that writing `path` would raise, without creating anything."""
    path = path.expanduser()
    parent = next(directory for directory in path.absolute().parents if directory.exists())
    for code, error_path, has_error in (
        (errno.EISDIR, path, path.is_dir()),
        (errno.ENOTDIR, path, not parent.is_dir()),
        (errno.EACCES, parent, not os.access(parent, os.W_OK | os.X_OK)),
    ):
        if has_error:
            raise OSError(code, os.strerror(code), str(error_path))


def describe_os_error(error: OSError) -> str:
    """Format `error` as its path, cause and remedy, where these are known."""
    name = error.filename2 or error.filename  # For a failed rename, filename2 is the target.
    if name and error.errno in (errno.ENOTDIR, errno.EEXIST):
        path = Path(str(name))
        if file_path := next(filter(Path.is_file, [path, *path.parents]), None):
            return f"{file_path} is a file, expected a directory. Choose another path."
    if error.errno not in _REMEDIES:
        return str(error)
    return f"{f'{name}: ' if name else ''}{error.strerror}. {_REMEDIES[error.errno]}."
