"""The resolved spec: every cell and episode, with all defaults made explicit."""

import json
import re
import secrets
import sys
import zlib
from collections.abc import Iterable, Iterator
from enum import StrEnum
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from ctwm_gym.experiments.components import ComponentSpec
from ctwm_gym.input_cost import DEFAULT_CACHED_PRICE
from ctwm_gym.reader import READER_ACCURACY
from ctwm_gym.suite import Metric

_IMPORTED = re.compile(r"([\w.]+):\w[\w./-]*")

JobKey = tuple[str, str, str, str, int]
"""The labels of the environment, memory and agent, the unit and the seed."""


class AgentKind(StrEnum):
    RANDOM = "random"
    """It ignores observations, so its actions are the same under every memory."""
    SCRIPTED = "scripted"
    MODEL = "model"
    """A ReAct agent, whose options name its model."""
    OWN = "own"


class Cell(Struct, frozen=True):
    """One environment, memory and agent."""

    env: ComponentSpec
    memory: ComponentSpec
    agent: ComponentSpec
    budget: int | None
    """The memory's limit in tokens. None is no limit."""
    agent_kind: AgentKind
    swept: str | None = None
    """In a sweep over budgets, the memory's label without its budget."""
    declares_model: bool = False
    """The memory, the agent or the suite has a true `uses_model` attribute."""
    has_user_code: bool = False
    """A component or an option names a module outside this package and Gymnasium."""

    @property
    def labels(self) -> tuple[str, str, str]:
        return self.env.label, self.memory.label, self.agent.label

    @property
    def uses_model(self) -> bool:
        """Whether the agent is a ReAct agent, which gets a client from the runner."""
        return self.agent_kind is AgentKind.MODEL


class Case(Struct, frozen=True):
    """A seed, game or question, which every cell of an environment runs."""

    unit: str
    """The pairing unit: the seed, or else the game or question."""
    seed: int
    options: dict[str, Any] | None = None
    """For `reset`."""

    @property
    def reset_seed(self) -> int:
        """The seed for `reset`. Each game gets its own, so that games are independent units."""
        if self.options is None:
            return self.seed
        return zlib.crc32(json.dumps([self.seed, self.options], sort_keys=True).encode())


class SuiteSummary(Struct, frozen=True):
    """A suite's attributes that tables and reports use, so that they need not import its code."""

    unit: str
    metrics: tuple[Metric, ...]
    data_option: str | None
    classes: tuple[str, ...] = ()
    """Those of the environment and the suite, as "module:Name", so that a resume detects a change to their code."""
    clusters: dict[str, str] = {}
    """The cluster of each unit that has one."""


class Job(Struct, frozen=True):
    """One episode to run."""

    index: int
    cell: Cell
    case: Case
    tokenizer: str | None
    trials: int
    file_number: int
    """Names its files. It is the index, until seeds or memories are added to the run directory."""
    cached_price: float = DEFAULT_CACHED_PRICE
    reader: ComponentSpec | None = None
    run_token: str = ""
    """A random id that the jobs of one execution share."""

    @property
    def key(self) -> JobKey:
        return (*self.cell.labels, self.case.unit, self.case.seed)

    @property
    def cache_key(self) -> tuple[str, int]:
        """Memories that send the same prompt in the same case share its reply."""
        return self.case.unit, self.case.seed

    def get_trial_arguments(self, trial: int) -> dict[str, Any]:
        """Return the arguments of `iter_steps` for a trial, counted from 0."""
        seed, options = self.case.reset_seed, self.case.options
        if trial == 0:
            return {"seed": seed, "options": options}
        # With its first seed again, an agent would only repeat its random choices.
        agent_seed = zlib.crc32(f"{seed} {trial}".encode())
        return {"seed": seed, "options": {**(options or {}), "keep_memory": True}, "agent_seed": agent_seed}


class RunPlan(Struct, frozen=True):
    """The resolved spec."""

    cells: tuple[Cell, ...]
    cases: dict[str, tuple[Case, ...]]
    """By environment label, as `suites` is."""
    suites: dict[str, SuiteSummary]
    budget: int | None
    """The budget of every memory, if the spec has exactly one."""
    tokenizer: str | None
    journal: bool
    data_files: tuple[str, ...]
    trials: int = 1
    model: ComponentSpec | None = None
    """The run's model, with the options of its client."""
    file_numbers: tuple[int, ...] = ()
    """Each job's file number. Empty if all equal the job indexes."""
    memory_notes: dict[str, str] = {}
    """By a memory's name, the first line of its docstring, for the report."""
    input_paths: tuple[str, ...] = ()
    """The option values that named a file or directory, such as a checkpoint, before any component was created."""
    cached_price: float = DEFAULT_CACHED_PRICE
    reader: ComponentSpec | None = None
    """The model for reader accuracy, with the options of its client."""

    def jobs(self) -> Iterator[Job]:
        """Yield the jobs in case order, so that a run that stops early has complete pairs."""
        cells = {env: [cell for cell in self.cells if cell.env.label == env] for env in self.cases}
        pairs = ((cell, case) for env, cases in self.cases.items() for case in cases for cell in cells[env])
        metric_names = {env: [metric.name for metric in suite.metrics] for env, suite in self.suites.items()}
        run_token = secrets.token_hex()
        for index, (cell, case) in enumerate(pairs):
            number = self.file_numbers[index] if self.file_numbers else index
            reader = self.reader if READER_ACCURACY.name in metric_names[cell.env.label] else None
            yield Job(index, cell, case, self.tokenizer, self.trials, number, self.cached_price, reader, run_token)

    def imports(self) -> set[str]:
        """Return each "module:Name" among the components, their options and the environments' classes."""
        components = [component for cell in self.cells for component in (cell.env, cell.memory, cell.agent)]
        return find_imports(components, self.suites.values())

    def without_secrets(self) -> RunPlan:
        """Return a copy with keys and logins redacted."""
        cells = []
        for cell in self.cells:
            env, memory, agent = (component.without_secrets() for component in (cell.env, cell.memory, cell.agent))
            cells.append(replace(cell, env=env, memory=memory, agent=agent))
        model, reader = (each and each.without_secrets() for each in (self.model, self.reader))
        return replace(self, cells=tuple(cells), model=model, reader=reader)


def find_imports(components: Iterable[ComponentSpec], suites: Iterable[SuiteSummary]) -> set[str]:
    """Return each "module:Name" among the components' names and options and the suites' classes."""
    values = [value for component in components for value in (component.name, *component.options.values())]
    names = [value for value in values if isinstance(value, str)] + [name for suite in suites for name in suite.classes]
    return {name for name in names if (match := _IMPORTED.fullmatch(name)) and match[1] in sys.modules}
