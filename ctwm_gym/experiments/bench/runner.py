"""Select the suites whose data is available, and run each with `run_experiment`."""

import dataclasses
import os
from collections.abc import Iterable, Mapping
from contextlib import closing
from importlib.metadata import version
from pathlib import Path
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from ctwm_gym.envs.logs.fitted import identify_fitted_log
from ctwm_gym.errors import InputError, check_choice
from ctwm_gym.experiments.bench.scoring import (
    FULL_HISTORY,
    NO_MEMORY,
    REFERENCE_MEMORIES,
    SWEPT_CONTROL,
    SuiteResult,
    score_run,
)
from ctwm_gym.experiments.bench.settings import (
    FIRST_SEED,
    SETTINGS,
    UNSCORED_ENVIRONMENTS,
    VERSION,
    Setting,
    make_log_setting,
)
from ctwm_gym.experiments.components import Components, ComponentSpec
from ctwm_gym.experiments.config import Spec
from ctwm_gym.experiments.planner import make_plan, parse_memories
from ctwm_gym.experiments.registry import VIEW_OPTIONS
from ctwm_gym.experiments.runner import Execution, run_experiment
from ctwm_gym.memory import Pipeline, make_policy
from ctwm_gym.memory.baselines.controls import CONTROLS
from ctwm_gym.memory.policy import FunctionRetriever

type PathName = str | os.PathLike[str]


class BenchResult(Struct, frozen=True):
    """The results of `run_bench`.

    Attributes:
        version: The settings version. Results are comparable only within one version.
        release: The ctwm-gym version that supplied the built-in memories.
        quick: Whether the small settings were used.
        memories: The labels of the memories under test.
        suites: The result of each suite that was run, by name.
        skipped: The reason for each skipped suite, by name.
    """

    version: int
    release: str
    quick: bool
    memories: tuple[str, ...]
    suites: dict[str, SuiteResult]
    skipped: dict[str, str]


def run_bench(
    memories: Components = "ctwm",
    *,
    quick: bool = False,
    data: Mapping[str, PathName] | None = None,
    logs: PathName | Iterable[PathName] = (),
    suites: str | Iterable[str] | None = None,
    out: PathName | None = None,
    execution: Execution | None = None,
) -> BenchResult:
    """Compare memories with the built-in ones on every suite whose data is available. No model is called.

    Args:
        memories: The memories under test, as for `Spec`: a class, "module:Class", or a string such as "ctwm,tau=2".
        quick: Use small settings, and no downloaded data but what `data` names.
        data: Paths by data set name. Each overrides the copy that `ctwm-gym data` downloads.
        logs: Logs of your own agent. Each is run as an additional suite.
        suites: Run only these built-in suites.
        out: The output directory, with one run directory per suite. The same call resumes it. Only a quick run
            records its steps.
        execution: The worker count and the progress callback.

    Returns:
        The results of each suite, and the reason for each one that was skipped.
    """
    tested = _parse_tested_memories(memories)
    selected = _select_settings(suites, data or {}, logs)
    skipped: dict[str, str] = {}
    specs = []
    for setting, path in selected:  # Validate all input before any suite runs.
        if quick:
            setting = replace(setting, units=setting.quick_units, steps=setting.quick_steps)
        if reason := _get_skip_reason(setting, path, tested, quick):
            skipped[setting.name] = reason
        else:
            setting = replace(setting, budgets=setting.budgets or _compute_budgets(setting, path))
            # The journal of a full run would take almost 1 GB and add a third to its duration.
            spec = _make_spec(setting, path, tested, journal=quick)
            make_plan(spec)
            specs.append((setting, spec))
    labels = tuple(memory.label for memory in tested)
    results = {}
    for setting, spec in specs:
        directory = None if out is None else Path(out, setting.name)
        run = run_experiment(spec, directory, execution)
        oracle_episodes = run.select(memory=FULL_HISTORY)
        if agent := setting.oracle.agent:
            oracle_spec = dataclasses.replace(spec, agents=agent, memories=NO_MEMORY, budget=None, journal=False)
            oracle_episodes = run_experiment(oracle_spec, directory and directory / "oracle", execution).episodes
        rivals = parse_memories(setting.rivals, None)
        independent_rivals = {
            memory.label: [rival.label for rival in rivals if not _are_related(memory, rival)] for memory in tested
        }
        if result := score_run(setting, run, oracle_episodes, independent_rivals):
            results[setting.name] = result
        else:
            skipped[setting.name] = "No step of the episodes that were played needed a memory."
    if not suites:
        skipped |= UNSCORED_ENVIRONMENTS
    return BenchResult(VERSION, version("ctwm-gym"), quick, labels, results, skipped)


def _parse_tested_memories(memories: Components) -> list[ComponentSpec]:
    """A memory under test may have a built-in memory's label only if it is that memory."""
    tested = parse_memories(memories, None)
    rivals = {rival.label: rival for setting in SETTINGS for rival in parse_memories(setting.rivals, None)}
    for memory in tested:
        if "budget" in memory.options:
            raise InputError(f"Each suite sets the budgets: remove the budget option from memory {memory.label!r}")
        is_rival = memory in (rivals.get(memory.label), ComponentSpec(memory.label, {}, memory.label))
        if (memory.label in rivals and not is_rival) or memory.label in REFERENCE_MEMORIES:
            raise InputError(f"label={memory.label!r} is reserved for a built-in memory: set another label=NAME")
    return tested


def _are_related(first: ComponentSpec, second: ComponentSpec) -> bool:
    """Return whether one memory is a variant of the other: they share a name, a policy or a retriever."""
    return first.name == second.name or any(
        issubclass(left, right) or issubclass(right, left)
        for left in _get_defining_classes(first)
        for right in _get_defining_classes(second)
    )


def _get_defining_classes(memory: ComponentSpec) -> set[type]:
    options = {name: value for name, value in memory.options.items() if name not in (*VIEW_OPTIONS, "scope")}
    with closing(make_policy(memory.name, **options)) as policy:
        components = (policy, policy.retriever) if isinstance(policy, Pipeline) else (policy,)
        return set(map(type, components)) - {Pipeline, FunctionRetriever}


def _compute_budgets(setting: Setting, path: PathName | None) -> tuple[int, ...]:
    """Return half, once and twice the environment's default budget."""
    budget = make_plan(Spec(envs=setting.env, memories=NO_MEMORY, data=path)).cells[0].budget
    assert budget is not None
    return budget // 2, budget, budget * 2


def _select_settings(
    suites: str | Iterable[str] | None, data: Mapping[str, PathName], logs: PathName | Iterable[PathName]
) -> list[tuple[Setting, PathName | None]]:
    """Return each setting to run, with the user's data path for it."""
    settings = {setting.name: setting for setting in SETTINGS}
    for name in data:
        check_choice("data set", name, dict.fromkeys(setting.download for setting in SETTINGS if setting.download))
    names = suites.split(",") if isinstance(suites, str) else suites or settings
    selected: dict[str, tuple[Setting, PathName | None]] = {}
    for name in names:
        setting = settings[check_choice("suite", name.strip(), settings)]
        selected[setting.name] = setting, data.get(setting.download or "")
    log_settings: dict[str, tuple[Setting, PathName | None]] = {}
    for log in [logs] if isinstance(logs, str | os.PathLike) else logs:
        stem = Path(log).stem.removesuffix(".jsonl")  # A compressed file has two suffixes.
        setting = make_log_setting(f"{stem}-own" if f"logs-{stem}" in settings else stem, identify_fitted_log(log))
        if setting.name in log_settings:
            raise InputError(f"logs must have unique file stems, got {stem!r} twice: rename one file")
        log_settings[setting.name] = setting, log
    return list((selected | log_settings).values())


def _get_skip_reason(setting: Setting, path: PathName | None, tested: list[ComponentSpec], quick: bool) -> str | None:
    if setting.download and path is None:
        remedy = f"`--data {setting.download}=PATH`"
        if quick:
            return f"A quick run leaves it out, unless you pass {remedy}."
        try:
            make_plan(Spec(envs=setting.env, memories=NO_MEMORY))
        except InputError:
            download = f"`ctwm-gym data {setting.download}`"
            return f"Its data is missing or cannot be read. Run {download}, or pass {remedy}."
    if setting.capacity:
        for memory in tested:
            make_plan(Spec(envs=setting.env, memories=_make_memory_config(memory)))
            try:
                make_plan(Spec(envs=setting.env, memories=_make_memory_config(memory, capacity=setting.capacity)))
            except InputError:
                return f"It limits memories to {setting.capacity} records, and one under test takes no `capacity=`."
    return None


def _make_spec(setting: Setting, path: PathName | None, tested: list[ComponentSpec], journal: bool) -> Spec:
    capacity_option = {"capacity": setting.capacity} if setting.capacity else {}
    # A rival that is itself under test keeps the setting's options, so that its results are the same in every run.
    swept = {memory.label: memory for memory in [*tested, *parse_memories(setting.rivals, None)]}
    max_budget = max(setting.budgets)
    return Spec(
        envs=setting.env,
        memories=[
            *(_make_memory_config(memory, **capacity_option) for memory in swept.values()),
            {"name": FULL_HISTORY, "label": FULL_HISTORY, "budget": None},
            {"name": NO_MEMORY, "label": NO_MEMORY, "budget": max_budget},
            *(
                {"name": name, "label": name, "budget": max_budget, **capacity_option}
                for name in CONTROLS
                if name != SWEPT_CONTROL
            ),
            {"name": SWEPT_CONTROL, "label": SWEPT_CONTROL, **capacity_option},
        ],
        budget=setting.budgets,
        seeds=range(FIRST_SEED, FIRST_SEED + (setting.units if setting.steps else 1)),
        episodes=None if setting.steps else setting.units,
        steps=setting.steps,
        data=path,
        journal=journal,
    )


def _make_memory_config(memory: ComponentSpec, **options: Any) -> dict[str, Any]:
    """Return the `Spec` entry for `memory`, with `options` overriding its own."""
    return {"name": memory.name, "label": memory.label, **memory.options, **options}
