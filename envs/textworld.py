"""Games made by TextWorld, as a Gymnasium environment."""

import os
import re
import threading
from pathlib import Path
from typing import Any

import gymnasium as gym
from gymnasium.error import ResetNeeded

from ctwm_gym.errors import InputError, check_choice, import_extra
from ctwm_gym.spaces import AnyText
from ctwm_gym.step import Step
from ctwm_gym.suite import Metric, Suite, Verdict

__all__ = ["TextWorldEnv"]

# The prompt, the room name and score/moves. It is stripped, since the move count makes every observation unique.
_STATUS_LINE = re.compile(r">? {2,}-= (?P<room>.*) =- *-?\d+/\d+\s*\Z")
_BANNER = re.compile(r"\A[\s_|\\/$>]*\n")  # TextWorld's logo in ASCII art, which opens every game.
# The interpreter reads a newline as a second command, and a backslash as an escape sequence.
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x20\\]+")
_MAX_COMMAND_BYTES = 198  # The interpreter's input buffer.
# Meta-commands access files, stop the interpreter, or change the game state without notifying TextWorld. The Z-machine
# compares only the first 9 characters of a word. "oops" and "o" edit the previous command, and so can build any other.
_META_COMMAND = re.compile(
    r"(^|[.,]|\bthen\b)\s*(transcrip|recording|(save|restore|restart|undo|quit|q|script|replay|verify|oops|o)\b)",
    re.IGNORECASE,
)
_PARSER_LOCK = threading.Lock()  # TextWorld parses a game's rules with one global parser.


class TextWorldSuite(Suite):
    """Plays a single game on each seed, or each game in a directory once."""

    unit = "episode"
    data_option = "path"
    metrics = (
        Metric("success", "success", "The share of games won.", binary=True, if_unfinished=0, of_agent=True),
        Metric("reward", "score", "The game's own score at the end.", of_agent=True),
    )

    def episodes(self, env: TextWorldEnv) -> list[dict[str, Any]] | None:
        return [{"game": name} for name in env.games] if len(env.games) > 1 else None

    def data_files(self, env: TextWorldEnv) -> list[Path]:
        return [file for game in env.games.values() for file in (game, game.with_suffix(".json"))]

    def score(self, env: TextWorldEnv, last: Step) -> dict[str, float]:
        return {"success": float(last.next_info["won"])}

    def verdict(self, env: TextWorldEnv, step: Step) -> Verdict | None:
        won = step.next_info["won"]
        return None if step.outcome is None else Verdict(won, "won" if won else "not won")


class TextWorldEnv(gym.Env[str, str]):
    """Plays games made by TextWorld's `tw-make`.

    An observation is the game's text, without the opening logo and the status line. An action is one command. The
    reward is the score that it gained. `info` has the room as `state`, `admissible_actions` and `won`.

    `reset(options={"game": name})` picks a game in a directory by its file name. Otherwise one is drawn at random.

    Args:
        path: A `.z8` game with its `.json` file beside it, or a directory of such games.
    """

    suite = TextWorldSuite()
    metadata: dict[str, Any] = {  # noqa: RUF012
        "render_modes": [],
        "instructions": "You are playing a text adventure. Its opening text gives your task. Type one command a turn.",
    }

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.observation_space = AnyText()
        self.action_space = AnyText()
        self.games = _find_games(Path(path).expanduser().resolve())
        self._textworld = import_extra("textworld", "textworld")
        self._engine: Any = None
        self._loaded_game: str | None = None
        self._score = 0
        self._info: dict[str, Any] = {}

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[str, dict[str, Any]]:
        super().reset(seed=seed)
        for option in options or ():
            check_choice("reset option", option, ("game",))
        name = options["game"] if options else str(self.np_random.choice(list(self.games)))
        if name not in self.games:
            raise InputError(f"Unknown game {name!r}. Pass a file name, such as {next(iter(self.games))!r}.")
        with _PARSER_LOCK:
            if name != self._loaded_game:
                self.close()
                requested_infos = self._textworld.EnvInfos(admissible_commands=True, score=True, won=True, lost=True)
                self._engine, self._loaded_game = self._textworld.start(str(self.games[name]), requested_infos), name
            self._engine.seed(int(self.np_random.integers(1, 2**31)))
            state = self._engine.reset()
        self._score, self._info = state["score"], {}
        return _BANNER.sub("", self._parse_state(state)).strip(), dict(self._info)

    def step(self, action: str) -> tuple[str, float, bool, bool, dict[str, Any]]:
        if not isinstance(action, str):
            raise InputError(f"action must be a str, got {action!r}.")
        if self._engine is None:
            raise ResetNeeded("No game is active. Call reset() before step().")
        command = (
            _CONTROL_CHARACTERS.sub(" ", action).encode(errors="replace")[:_MAX_COMMAND_BYTES].decode(errors="ignore")
        )
        if _META_COMMAND.search(command):
            return "That command is not part of the game.", 0.0, False, False, dict(self._info)
        state, score, terminated = self._engine.step(command)
        reward, self._score = score - self._score, score
        return self._parse_state(state).strip(), float(reward), bool(terminated), False, dict(self._info)

    def close(self) -> None:
        if self._engine is not None:
            self._engine.close()
        self._engine = self._loaded_game = None

    def _parse_state(self, state: Any) -> str:
        """Update `_info`, and return the text without its status line."""
        text = str(state.feedback)
        if status := _STATUS_LINE.search(text):
            self._info["state"] = status["room"].replace(" ", "-")
            text = text[: status.start()]
        self._info |= {"admissible_actions": tuple(state["admissible_commands"]), "won": bool(state["won"])}
        return text


def _find_games(path: Path) -> dict[str, Path]:
    files = sorted(path.glob("*.z8")) if path.is_dir() else [path]
    if not files or not files[0].is_file() or files[0].suffix != ".z8":
        raise InputError(f"Found no TextWorld game at {path}. Pass a .z8 file from tw-make, or a directory of them.")
    for file in files:
        if not file.with_suffix(".json").is_file():
            raise InputError(f"{file} requires {file.stem}.json, which tw-make writes, in the same directory.")
    return {file.name: file for file in files}
