"""Discovery and loading of the official game files."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import msgspec

from ctwm_gym.errors import InputError, check_choice

TASK_TYPES = (
    "pick_and_place_simple",
    "look_at_obj_in_light",
    "pick_clean_then_place_in_recep",
    "pick_heat_then_place_in_recep",
    "pick_cool_then_place_in_recep",
    "pick_two_obj_and_place",
)
DOWNLOAD_COMMAND = "`ctwm-gym data alfworld`"
StrPath = str | os.PathLike[str]

_RELEASE_DIRECTORY = "json_2.1.1"
_GAME_FILENAME = "game.tw-pddl"
_TRIAL_FILENAME = "traj_data.json"
_MAX_BYTES = 2**24


class Game(msgspec.Struct, frozen=True):
    """The contents of a game file."""

    pddl_domain: str
    grammar: str
    pddl_problem: str
    solvable: bool | None = None


class _TrialFile(msgspec.Struct):
    task_type: str


class SplitScan(NamedTuple):
    games: tuple[Path, ...]
    """Sorted by path."""
    skipped: dict[Path, str]
    """The reason for each trial directory that was excluded."""


def default_data_dir() -> Path:
    """Return `$ALFWORLD_DATA` if it is set, otherwise ALFWorld's default, `~/.cache/alfworld`."""
    return Path(os.environ.get("ALFWORLD_DATA") or "~/.cache/alfworld").expanduser()


def check_task_types(task_types: str | Iterable[str]) -> tuple[str, ...]:
    names = [task_types] if isinstance(task_types, str) else task_types
    return tuple(check_choice("task type", name, TASK_TYPES) for name in names)


def get_split_directory(data_dir: Path, split: str) -> Path:
    release = data_dir / _RELEASE_DIRECTORY
    if not release.is_dir():
        raise InputError(
            f"Directory {release} does not exist. Download the games with {DOWNLOAD_COMMAND}, or set "
            f"data_dir or $ALFWORLD_DATA to the parent of {_RELEASE_DIRECTORY}/."
        )
    splits = sorted(directory.name for directory in release.iterdir() if directory.is_dir())
    if split not in splits:
        raise InputError(
            f"Unknown split {split!r} in {release}. Choose from {', '.join(splits) or 'none'}, or download "
            f"the official splits with {DOWNLOAD_COMMAND}."
        )
    return release / split


def scan_split(directory: Path) -> SplitScan:
    """List the games in `directory`, with the exclusion rules of ALFWorld's loader."""
    games, skipped = [], {}
    for root, _, files in sorted(os.walk(directory, onerror=_raise_error, followlinks=True)):
        if _TRIAL_FILENAME not in files and _GAME_FILENAME not in files:
            continue
        game = Path(root, _GAME_FILENAME)
        if reason := _get_skip_reason(game, root.removeprefix(str(directory)), files):
            skipped[game.parent] = reason
        else:
            games.append(game)
    return SplitScan(tuple(games), skipped)


def _get_skip_reason(game: Path, name: str, files: list[str]) -> str | None:
    if _TRIAL_FILENAME not in files:
        return f"without {_TRIAL_FILENAME}"
    if "movable" in name or "Sliced" in name or read_task_type(game) not in TASK_TYPES:
        return "of a task that ALFWorld does not support"
    if _GAME_FILENAME not in files:
        return f"without {_GAME_FILENAME}"
    return None if _read_json(game, Game).solvable else "not marked solvable"


def _raise_error(error: OSError) -> None:
    raise error


def find_game(name: StrPath, data_dir: Path) -> Path:
    """Resolve a game file or its directory, relative to `data_dir` and then to the working directory."""
    for path in (data_dir / name, Path(name).expanduser()):
        if path.is_file():
            return path
        if (path / _GAME_FILENAME).is_file():
            return path / _GAME_FILENAME
    raise InputError(
        f"Game {name} not found. Pass the path of a {_GAME_FILENAME} file or its directory, absolute or "
        f"relative to {data_dir}."
    )


def read_game(path: Path) -> Game:
    game = _read_json(path, Game)
    if game.solvable is False:
        raise InputError(f"Game {path} is marked as unsolvable, so ALFWorld excludes it. Choose another game.")
    return game


def read_task_type(game: Path) -> str:
    trial = game.with_name(_TRIAL_FILENAME)
    return _read_json(trial, _TrialFile).task_type if trial.exists() else "unknown"


def get_floor_plan(game: Path) -> str:
    """Return the suffix of the task directory's name, which in an official game is the floor plan number."""
    return game.parent.parent.name.rpartition("-")[2]


def make_corruption_error(path: Path, cause: object) -> InputError:
    return InputError(f"{path} is corrupt: {cause}. Restore it, or delete it and run {DOWNLOAD_COMMAND}.")


def _read_json[T](path: Path, schema: type[T]) -> T:
    if path.stat().st_size > _MAX_BYTES:
        raise make_corruption_error(path, f"its size exceeds the limit of {_MAX_BYTES >> 20} MB")
    try:
        return msgspec.json.decode(path.read_bytes().decode("utf-8-sig"), type=schema)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise make_corruption_error(path, error) from error
