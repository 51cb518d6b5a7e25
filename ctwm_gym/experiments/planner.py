"""Resolve a spec into a plan. Each component is constructed once, to validate its options before any episode runs."""

import os
from contextlib import closing
from itertools import filterfalse
from pathlib import Path
from typing import Any

import gymnasium as gym
from msgspec.structs import replace

from ctwm_gym import ENVIRONMENTS
from ctwm_gym.agents import RandomAgent, server_address
from ctwm_gym.errors import InputError, check_choice, check_count
from ctwm_gym.experiments._provenance import iter_strings
from ctwm_gym.experiments.components import Components, ComponentSpec, normalize_builtin_name, parse_components
from ctwm_gym.experiments.config import MAX_EPISODES, Spec, parse_budgets, parse_seeds
from ctwm_gym.experiments.model_access import enter_offline_meter
from ctwm_gym.experiments.plan import AgentKind, Case, Cell, RunPlan, SuiteSummary, find_imports
from ctwm_gym.experiments.registry import (
    AGENTS,
    CLIENT_OPTIONS,
    MODEL_AGENT,
    VIEW_OPTIONS,
    add_import_path,
    add_memory,
    get_agent_class,
    get_declared_suite,
    get_env_id,
    get_memory_description,
    make_agent,
    make_client,
    make_env,
    resolve_data_path,
    resolve_path,
    takes_client,
)
from ctwm_gym.memory.driver import DEFAULT_BUDGET
from ctwm_gym.needs import NEEDED_RECALL
from ctwm_gym.reader import CEILING, FLOOR, READER_ACCURACY
from ctwm_gym.suite import Suite, suite_of
from ctwm_gym.wrappers import MemoryWrapper

type _SweptMemories = list[tuple[ComponentSpec, str | None]]
"""Memories, each with its `Cell.swept`."""

DEFAULT_MEMORIES = "ctwm,topk,last-outcome,bm25,graph,sliding-window,full-history"
_DEFAULT_ENCODING = "compact"
_DEFAULT_SEEDS = 10
_DEFAULT_STEPS = 2000
"""For an environment that has neither a time limit nor episodes of its own."""


def make_plan(spec: Spec) -> RunPlan:
    add_import_path(str(Path.cwd()))
    agents = [_apply_model(agent, spec) for agent in parse_components("agent", spec.agents)]
    model = _resolve_run_model(spec, agents)
    with enter_offline_meter(model, "dry"):  # A component's constructor may call a model.
        return _build_plan(spec, agents, model)


def _build_plan(spec: Spec, named_agents: list[ComponentSpec], model: ComponentSpec | None) -> RunPlan:
    budgets = parse_budgets(spec.budget)
    requested = None if spec.memories is None else parse_memories(spec.memories, None)
    reader = _resolve_reader(spec)
    cells: list[Cell] = []
    cases, suites = {}, {}
    files: set[str] = set()
    envs = _resolve_envs(spec)
    input_paths = _find_input_paths(spec, envs, [*(requested or []), *filterfalse(takes_client, named_agents)])
    for component in envs:
        with closing(make_env(component)) as env:
            suite, base_env = suite_of(env), env.unwrapped
            cases[component.label] = _build_cases(spec, suite.episodes(base_env))
            classes = tuple(f"{type(each).__module__}:{type(each).__name__}" for each in (base_env, suite))
            clusters = {
                case.unit: str(cluster)
                for case in cases[component.label]
                if case.options is not None and (cluster := suite.get_cluster(base_env, case.options)) is not None
            }
            has_reader = reader is not None and NEEDED_RECALL in suite.metrics
            metrics = (*suite.metrics, READER_ACCURACY) if has_reader else tuple(suite.metrics)
            suites[component.label] = SuiteSummary(suite.unit, metrics, suite.data_option, classes, clusters)
            files.update(resolve_path(file) for file in suite.data_files(base_env))
            component = _apply_time_limit(
                component, env, spec.steps, has_episodes=cases[component.label][0].options is not None
            )
            component = _apply_view_options(component, requested or [])
            agents = _resolve_agents(named_agents, spec, suite, base_env)
        swept = _expand_budgets(requested, budgets) if requested else _sweep_default_memories(component, suite, spec)
        if has_reader:
            swept = _add_reader_bounds(swept)
        with closing(make_env(component)) as env:
            wrappers = [_probe_memory(env, component, memory, spec.tokenizer) for memory, _ in swept]
        for agent, kind in agents:
            for (memory, label), wrapper in zip(swept, wrappers, strict=True):
                components = wrapper.policy, get_agent_class(agent), suite
                declares_model = has_reader or any(getattr(each, "uses_model", False) is True for each in components)
                imports = find_imports((component, memory, agent), [suites[component.label]])
                has_user_code = any(not name.startswith(("ctwm_gym.", "gymnasium.")) for name in imports)
                cells.append(Cell(component, memory, agent, wrapper.budget, kind, label, declares_model, has_user_code))
    if reader and not any(READER_ACCURACY in suite.metrics for suite in suites.values()):
        raise InputError(f"reader={reader.name!r} requires an environment with needed recall, got {', '.join(suites)}.")
    if spec.episodes is not None and all(each[0].options is None for each in cases.values()):
        raise InputError(f"episodes={spec.episodes} requires a fixed set of games or questions. Set seeds instead.")
    check_count("The number of episodes", sum(len(cases[cell.env.label]) for cell in cells), 1, MAX_EPISODES)
    return RunPlan(
        cells=tuple(cells),
        cases=cases,
        suites=suites,
        budget=budgets[0] if len(budgets) == 1 else None,
        tokenizer=spec.tokenizer,
        journal=spec.journal,
        data_files=tuple(sorted(files)),
        trials=check_count("trials", spec.trials, minimum=1),
        model=model,
        input_paths=input_paths,
        cached_price=spec.cached_price,
        reader=reader,
        memory_notes={cell.memory.name: note for cell in cells if (note := get_memory_description(cell.memory))},
    )


def _find_input_paths(spec: Spec, envs: list[ComponentSpec], others: list[ComponentSpec]) -> tuple[str, ...]:
    """Return the option values that are existing paths, except a suite's data, whose files the suite lists."""
    values: list[Any] = [spec.tokenizer, *(component.options for component in others)]
    for env in envs:
        values += [value for name, value in env.options.items() if name != get_declared_suite(env).data_option]
    return tuple(sorted({text for text in iter_strings(values) if os.path.exists(os.path.expanduser(text))}))  # noqa: PTH110, PTH111


def parse_memories(components: Components, budget: int | None) -> list[ComponentSpec]:
    """Parse memory specs. Those without a budget of their own get `budget`."""
    shared = {} if budget is None else {"budget": check_count("budget", budget)}
    memories = [
        replace(each, name=normalize_builtin_name(each.name)) for each in parse_components("memory", components)
    ]
    if not memories:
        raise InputError('memories must contain at least one memory, such as "ctwm" or "none".')
    return [memory.with_defaults(**shared) for memory in memories]


def resolve_budgets(memories: list[ComponentSpec], env: ComponentSpec, tokenizer: str | None) -> list[int | None]:
    """Return each memory's effective budget in `env`."""
    with closing(make_env(env)) as env_instance:
        return [_probe_memory(env_instance, env, memory, tokenizer).budget for memory in memories]


def _probe_memory(
    env_instance: gym.Env[Any, Any], env: ComponentSpec, memory: ComponentSpec, tokenizer: str | None
) -> MemoryWrapper:
    """Construct the memory's wrapper to read its settings. Its policy is closed."""
    wrapper = add_memory(env_instance, env, memory, tokenizer)
    wrapper.policy.close()
    return wrapper


def _sweep_default_memories(env: ComponentSpec, suite: Suite, spec: Spec) -> _SweptMemories:
    """Return the suite's memories in one encoding. Bounded ones get the spec's budgets, or else the environment's."""
    memories, unbounded = [], []
    with closing(make_env(env)) as env_instance:
        suggested = env_instance.metadata.get("memory_budget", DEFAULT_BUDGET)
        budgets = parse_budgets(env_instance.metadata.get("memory_budgets") if spec.budget is None else spec.budget)
        for memory in parse_memories(suite.memories or DEFAULT_MEMORIES, None):
            wrapper = _probe_memory(env_instance, env, memory, spec.tokenizer)
            if not budgets and wrapper.budget not in (None, suggested):
                memory = memory.with_defaults(budget=suggested)
            if getattr(wrapper.policy, "encoding", _DEFAULT_ENCODING) != _DEFAULT_ENCODING:
                memory = memory.with_defaults(encoding=_DEFAULT_ENCODING)
            if budgets and spec.budget is None and wrapper.budget is None:
                unbounded.append(memory)
            else:
                memories.append(memory)
    return _expand_budgets(memories, budgets) + _expand_budgets(unbounded, [])


def _add_reader_bounds(swept: _SweptMemories) -> _SweptMemories:
    """Add the floor and the ceiling of reader accuracy. With budget=0, the floor has no pinned line either."""
    if reserved := {memory.label for memory, _ in swept} & {FLOOR, CEILING}:
        raise InputError(f"label={min(reserved)!r} is reserved in a run with a reader. Choose another label.")
    return swept + _expand_budgets(
        parse_memories(f"none,budget=0,label={FLOOR},full-history,label={CEILING}", None), []
    )


def _expand_budgets(memories: list[ComponentSpec], budgets: list[int]) -> _SweptMemories:
    """Return each memory at each budget. A memory with its own `budget` option keeps it."""
    if len(budgets) < 2:
        return [(memory.with_defaults(budget=budgets[0]) if budgets else memory, None) for memory in memories]
    swept: _SweptMemories = [
        (replace(memory.with_defaults(budget=budget), label=f"{memory.label}@{budget}"), memory.label)
        for budget in budgets
        for memory in memories
        if "budget" not in memory.options
    ]
    return swept + [(memory, None) for memory in memories if "budget" in memory.options]


def _resolve_envs(spec: Spec) -> list[ComponentSpec]:
    envs = [replace(env, name=get_env_id(env.name)) for env in parse_components("environment", spec.envs)]
    if not envs:
        raise InputError(f"envs must contain at least one environment: {', '.join(ENVIRONMENTS)} or a Gymnasium id.")
    if spec.data is not None:
        data_suites = {env.name: suite for env in envs if (suite := get_declared_suite(env)).data_option}
        data_suites = {name: suite for name, suite in data_suites.items() if not suite.data_is_optional} or data_suites
        if len(data_suites) != 1:
            raise InputError(
                f"data requires exactly one environment that takes data, got {len(data_suites)}. "
                "For several, set each one's own option, as in alfworld,data_dir=PATH."
            )
        ((name, suite),) = data_suites.items()
        data = {str(suite.data_option): resolve_path(spec.data)}
        envs = [env.with_defaults(**data) if env.name == name else env for env in envs]
    return [resolve_data_path(env) for env in envs]


def _apply_view_options(env: ComponentSpec, memories: list[ComponentSpec]) -> ComponentSpec:
    """Return `env` with each of `VIEW_OPTIONS` that the memories set. They must all set the same value."""
    for key in VIEW_OPTIONS:
        values = [memory.options.get(key, env.options.get(key)) for memory in memories]
        if any(value != env.options.get(key, values[0]) for value in values):
            raise InputError(
                f"Memories are compared on the same observations, but these differ in {key}. Move it to the "
                f"environment, as in --env {env.label},{key}=VALUE. To compare two values, list the environment twice."
            )
        if values and values[0] is not None:
            env = env.with_defaults(**{key: values[0]})
    return env


def _resolve_agents(
    requested: list[ComponentSpec], spec: Spec, suite: Suite, env: gym.Env[Any, Any]
) -> list[tuple[ComponentSpec, AgentKind]]:
    scripted = suite.scripted_agent(env)
    default_name = MODEL_AGENT if spec.model and suite.needs_agent else scripted
    agents = []
    for agent in (requested if suite.needs_agent else []) or [
        ComponentSpec(default_name, {}, default_name.rpartition(":")[2].lower())
    ]:
        agent = _apply_model(agent, spec)
        if takes_client(agent):
            with closing(make_client(agent)) as client:
                make_agent(agent, client)
            kind = AgentKind.MODEL
        elif type(make_agent(agent)) is RandomAgent:
            kind = AgentKind.RANDOM
        else:
            kind = AgentKind.SCRIPTED if agent.name in (scripted, *AGENTS) else AgentKind.OWN
        agents.append((agent, kind))
    return agents


def _apply_model(agent: ComponentSpec, spec: Spec) -> ComponentSpec:
    """Return `agent` with the spec's model and server if it needs them."""
    agent = replace(agent, name=normalize_builtin_name(agent.name))
    if not takes_client(agent):
        return agent
    agent = agent.with_defaults(model=spec.model, base_url=spec.base_url)
    if not agent.options["model"]:
        raise InputError(f"The {agent.name} agent needs a model. Pass --model NAME, and --base-url for a local server.")
    return _apply_base_url(agent)


def _resolve_run_model(spec: Spec, agents: list[ComponentSpec]) -> ComponentSpec | None:
    """Return the spec's model, or else that of the first agent that has one."""
    if spec.model:
        return _apply_base_url(ComponentSpec(spec.model, {"model": spec.model, "base_url": spec.base_url}, spec.model))
    for agent in filter(takes_client, agents):
        options = {key: value for key, value in agent.options.items() if key in CLIENT_OPTIONS}
        return ComponentSpec(options["model"], options, options["model"])
    if spec.base_url and spec.reader is None:
        raise InputError("base_url requires a model. Pass --model NAME, or omit base_url.")
    return None


def _resolve_reader(spec: Spec) -> ComponentSpec | None:
    """Return the reader's model with the options of its client, which is constructed once to validate them."""
    if spec.reader is None:
        return None
    readers = parse_components("reader", spec.reader)
    if len(readers) != 1:
        raise InputError(f"reader must name one model, got {len(readers)}.")
    name, options = readers[0].name, readers[0].options
    for option in options:
        check_choice("option of the reader", option, CLIENT_OPTIONS)
    reader = _apply_base_url(ComponentSpec(name, {"model": name, "base_url": spec.base_url} | options, name))
    make_client(reader).close()
    return reader


def _apply_base_url(component: ComponentSpec) -> ComponentSpec:
    """Fill in a missing `base_url` from the environment variables."""
    address = server_address(component.options["base_url"])
    return replace(component, options=component.options | {"base_url": component.options["base_url"] or address})


def _build_cases(spec: Spec, episodes: Any) -> tuple[Case, ...]:
    if episodes is None:
        return tuple(
            Case(str(seed), seed) for seed in parse_seeds(_DEFAULT_SEEDS if spec.seeds is None else spec.seeds)
        )
    seeds = parse_seeds(1 if spec.seeds is None else spec.seeds)
    limit = None if spec.episodes is None else check_count("episodes", spec.episodes, minimum=1)
    selected = list(episodes)[:limit]
    check_count("The number of episodes", len(seeds) * len(selected), 1, MAX_EPISODES)
    units = {" ".join(map(str, options.values())): options for options in selected}
    if len(units) < len(selected):
        raise InputError("Suite.episodes() lists an episode twice. Return distinct reset options for each episode.")
    return tuple(Case(unit, seed, options) for seed in seeds for unit, options in units.items())


def _apply_time_limit(
    component: ComponentSpec, env: gym.Env[Any, Any], steps: int | None, has_episodes: bool
) -> ComponentSpec:
    if steps is not None:
        steps = check_count("steps", steps, minimum=1)
    env_limit = env.spec.max_episode_steps if env.spec else None
    if env_limit is None and has_episodes:  # Such an episode always terminates.
        return component
    return component.with_defaults(max_episode_steps=steps or env_limit or _DEFAULT_STEPS)
