"""The specification of a grid, from flags, a TOML file or Python."""

import dataclasses
import os
import re
import tomllib
from collections.abc import Iterable, Iterator
from numbers import Integral
from pathlib import Path
from typing import Any

from ctwm_gym.errors import InputError, check_choice, check_count
from ctwm_gym.experiments.components import Components, normalize_key, parse_components
from ctwm_gym.experiments.registry import resolve_data_path, resolve_path
from ctwm_gym.input_cost import DEFAULT_CACHED_PRICE, check_cached_price
from ctwm_gym.io.tables import read_text

MAX_EPISODES = 1_000_000
_MAX_TOML_BYTES = 2**20
_ALIASES = {"env": "envs", "environments": "envs", "memory": "memories", "agent": "agents", "budgets": "budget"}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Spec:
    """A grid of environments x memories x agents x seeds.

    A component is a string such as "ctwm,tau=2", a mapping such as `{"name": "ctwm", "tau": 2, "label": "steep"}`, or a
    class of your own. One string may list several: "ctwm,tau=2,graph". A component's option overrides the grid's.

    Attributes:
        envs: Short names such as "alfworld", Gymnasium ids, or "module:id" for one that a module registers.
        memories: By default, those that each environment's suite names, at its budgets and in one encoding.
        agents: By default "react" when there is a model, and otherwise each environment's scripted agent.
        seeds: A count, or the seeds themselves. By default 10, or 1 where there is a fixed set of games or questions.
        episodes: The maximum number of games or questions to run.
        trials: How many times each episode is repeated without resetting the memory.
        steps: The time limit of an episode. A game or question that has no limit of its own gets none.
        data: The file or directory of the environment that takes one.
        budget: The tokens that every memory may add. Several, such as `[16, 32]`, run each memory at each.
        tokenizer: A tiktoken or Hugging Face name. By default, tokens are estimated.
        model: The model of the ReAct agent, and of any memory that asks for the run's model.
        base_url: The address of the server of `model` and `reader`.
        reader: A model that restores each step's needs from the memory's text, for the metric `reader_accuracy`.
            Options of its `ModelClient` may follow, as in "my-model,timeout=600".
        cached_price: The price of a cached input token relative to an uncached one, for the metrics of input cost.
        journal: Keep every step in the run directory. Replay, the audit and resuming inside an episode need it.
    """

    envs: Components = "graph-world"
    memories: Components | None = None
    agents: Components = ()
    seeds: int | str | Iterable[int] | None = None
    episodes: int | None = None
    trials: int = 1
    steps: int | None = None
    data: str | os.PathLike[str] | None = None
    budget: int | str | Iterable[int] | None = None
    tokenizer: str | None = None
    model: str | None = None
    base_url: str | None = dataclasses.field(default=None, repr=False)
    reader: str | None = None
    cached_price: float = DEFAULT_CACHED_PRICE
    journal: bool = True

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if isinstance(value, Iterator):  # A spec is read more than once.
                object.__setattr__(self, name, tuple(value))
        for name in ("tokenizer", "model", "base_url", "reader"):
            if not isinstance(getattr(self, name), str | None):
                raise InputError(f"{name} must be a string. In TOML, put it in quotes.")
        check_cached_price(self.cached_price)
        if not isinstance(self.journal, bool):
            raise InputError(f"journal must be true or false, got {self.journal!r}.")

    @classmethod
    def from_toml(cls, path: str | os.PathLike[str]) -> Spec:
        """Read a file whose keys are these fields. Paths in it are relative to the file."""
        try:
            table = tomllib.loads(read_text(path, max_bytes=_MAX_TOML_BYTES))
        except tomllib.TOMLDecodeError as error:
            raise InputError(
                f'{path} is not valid TOML: {error}. Write lines like memories = ["ctwm", "graph"], and start '
                "a title or a comment with #."
            ) from error
        except RecursionError:
            raise InputError(f"{path} exceeds the nesting limit of the TOML parser.") from None
        field_names = [field.name for field in dataclasses.fields(cls)]
        values: dict[str, Any] = {}
        for key, value in table.items():
            name = check_choice(f"key in {path}:", _ALIASES.get(normalize_key(key), normalize_key(key)), field_names)
            if name in values:
                raise InputError(f"{path} sets {name} twice. Keep one.")
            is_quoted_count = name in ("episodes", "steps", "trials") and re.fullmatch(r"\d{1,18}", str(value))
            is_quoted_price = name == "cached_price" and re.fullmatch(r"\d?\.?\d{1,18}", str(value))
            values[name] = int(value) if is_quoted_count else float(value) if is_quoted_price else value
        if not values:
            raise InputError(f'{path} sets nothing. Write lines like memories = ["ctwm", "graph"].')
        base_directory = Path(path).expanduser().parent
        if "data" in values:
            values["data"] = resolve_path(values["data"], base_directory)
        if "envs" in values:
            values["envs"] = [
                {"name": env.name, "label": env.label} | resolve_data_path(env, base_directory).options
                for env in parse_components("environment", values["envs"])
            ]
        return cls(**values)


def parse_seeds(value: int | str | Iterable[int]) -> list[int]:
    """Parse a count (5), a list ([3, 7] or "3,7") or a range ("10-19")."""
    if isinstance(value, str):
        spans = [re.fullmatch(r"\s*(\d{1,18})(?:-(\d{1,18}))?\s*", span) for span in value.split(",")]
        ranges = [range(int(span[1]), int(span[2] or span[1]) + 1) for span in spans if span]
        if len(ranges) < len(spans) or not all(ranges):
            raise InputError(f"seeds must be a count (5), a list (3,7) or a range (10-19), got {value!r}.")
        check_count("The number of seeds", sum(map(len, ranges)), 1, MAX_EPISODES)
        value = int(value) if value.strip().isdecimal() else [seed for span in ranges for seed in span]
    if isinstance(value, Integral) or not isinstance(value, Iterable):
        return list(range(check_count("seeds", value, 1, MAX_EPISODES)))
    seeds = [check_count("Each seed", seed) for seed in value]
    if not seeds or len(set(seeds)) < len(seeds):
        raise InputError(f"seeds must be non-empty and unique, got {len(seeds)} with {len(set(seeds))} distinct.")
    return seeds


def parse_budgets(value: int | str | Iterable[int] | None) -> list[int]:
    """Parse a number, a list ([16, 32] or "16,32") or None."""
    if value is None:
        return []
    if isinstance(value, str):
        items = [item.strip() for item in value.split(",")]
        # "2,000" is rejected, since it would be parsed as the budgets 2 and 0.
        if not all(re.fullmatch(r"0|[1-9][0-9]{0,17}", item) for item in items):
            raise InputError(f"budget must be an integer (2000) or a list of integers (16,32,64), got {value!r}.")
        value = map(int, items)
    budgets = value if isinstance(value, Iterable) else [value]
    return list(dict.fromkeys(check_count("budget", tokens) for tokens in budgets))
