"""Factories for the environments, memories and agents that a spec names."""

import re
import sys
from importlib import import_module
from inspect import isclass, signature
from os import PathLike
from pathlib import Path
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import load_env_creator
from msgspec.structs import replace

from ctwm_gym import ENVIRONMENTS
from ctwm_gym.agents import Agent, GoalSeeker, ModelClient, RandomAgent, ReActAgent, Searcher
from ctwm_gym.agents.episode import SkippingAgent
from ctwm_gym.agents.scripted.housekeeper import Housekeeper
from ctwm_gym.errors import CTWMError, InputError, check_choice, check_count
from ctwm_gym.experiments.components import ComponentSpec, normalize_builtin_name
from ctwm_gym.memory.registry import NAMED_POLICIES
from ctwm_gym.naming import import_object
from ctwm_gym.suite import Suite
from ctwm_gym.wrappers import MemoryWrapper

MODEL_AGENT = "react"
"""The agent that is the default when a model is given."""
AGENTS: dict[str, Any] = {
    "random": RandomAgent,
    "goal-seeker": GoalSeeker,
    "searcher": Searcher,
    "housekeeper": Housekeeper,
    MODEL_AGENT: ReActAgent,
}
VIEW_OPTIONS = ("text_fn", "state_fn", "pin")
"""Options of an environment in a grid that are passed to every memory's wrapper, so that observations are equal."""
CLIENT_OPTIONS = tuple(name for name in signature(ModelClient).parameters if name not in ("api_key", "cache", "meter"))
_FUNCTION_NAME = re.compile(r"[\w.]+:[\w.]+")


def add_import_path(directory: str) -> None:
    """Let "module:Name" find a user's file. It comes last, so that it shadows no installed package."""
    if directory not in sys.path:
        sys.path.append(directory)


def get_env_id(name: str) -> str:
    return ENVIRONMENTS.get(normalize_builtin_name(name), name)


def get_declared_suite(env: ComponentSpec) -> Suite:
    """Return the suite of the environment's class, without constructing the environment."""
    add_import_path(str(Path.cwd()))
    module, _, name = get_env_id(env.name).rpartition(":")
    try:
        if module:
            import_module(module)
        entry = gym.spec(name).entry_point
        creator = load_env_creator(entry) if isinstance(entry, str) else entry
    except gym.error.Error, ImportError:  # `make_env` reports the error.
        return Suite()
    suite = getattr(creator, "suite", None)
    return suite if isinstance(suite, Suite) else Suite()


def resolve_path(path: Any, directory: Path = Path()) -> str:
    if not isinstance(path, str | PathLike):
        raise InputError(f"Expected the path of a file or directory, got {path!r}.")
    return str((directory / Path(path).expanduser()).resolve())


def resolve_data_path(env: ComponentSpec, directory: Path = Path()) -> ComponentSpec:
    """Make the data path of `env` absolute, so that it is independent of the working directory."""
    key = get_declared_suite(env).data_option
    if key is None or not env.options.get(key):
        return env
    return replace(env, options=env.options | {key: resolve_path(env.options[key], directory)})


def make_env(env: ComponentSpec) -> gym.Env[Any, Any]:
    options = {key: value for key, value in env.options.items() if key not in VIEW_OPTIONS}
    try:
        return gym.make(env.name, **{"disable_env_checker": True, **options})
    except CTWMError:
        raise
    except (gym.error.Error, ImportError) as error:
        raise InputError(
            f"Cannot create the environment {env.name!r}: {error}\nChoose from {', '.join(ENVIRONMENTS)}, a Gymnasium "
            "id, or module:id for one that a module registers."
        ) from error
    except (TypeError, ValueError, KeyError, AssertionError) as error:
        text = f"unknown key {error}" if isinstance(error, KeyError) else str(error)
        cause = text.partition(" was raised from the environment creator")[0]
        raise InputError(f"Cannot create the environment {env.label!r}: {cause}. Check its options.") from error


def add_memory(
    instance: gym.Env[Any, Any], env: ComponentSpec, memory: ComponentSpec, tokenizer: str | None
) -> MemoryWrapper:
    options = {key: env.options[key] for key in VIEW_OPTIONS if key in env.options} | memory.options
    if "tokenizer" in options:
        raise InputError(f"The memory {memory.label!r} must not set tokenizer. Set it for the whole grid.")
    if options.get("scope", "episode") != "episode":
        raise InputError(f"scope must be 'episode' in a grid, got {options['scope']!r}. Omit it, and set trials.")
    for key in options.keys() & VIEW_OPTIONS:
        if key != "pin" or _FUNCTION_NAME.fullmatch(str(options[key])):  # A pin may also be the line itself.
            options[key] = import_object(key, options[key])
    try:
        return MemoryWrapper(instance, memory.name, tokenizer=tokenizer, **options)
    except TypeError as error:
        raise InputError(f"Cannot create the memory {memory.label!r}: {error}. Check its options.") from error


def get_memory_description(memory: ComponentSpec) -> str:
    """Return the first line of the docstring of the memory's own class or function, which may be empty."""
    factory = NAMED_POLICIES.get(memory.name) or import_object("memory", memory.name)
    return (factory.__doc__ or "").strip().partition("\n")[0]


def get_agent_class(agent: ComponentSpec) -> Any:
    if ":" in agent.name:
        return import_object("agent", agent.name)
    return AGENTS[check_choice("agent", agent.name, AGENTS, extra_choice="or module:Name for your own")]


def takes_client(agent: ComponentSpec) -> bool:
    """Whether the agent is a `ReActAgent`, or a subclass, to which the runner gives a `ModelClient` as its `model`."""
    agent_type = get_agent_class(agent)
    return isclass(agent_type) and issubclass(agent_type, ReActAgent) and "model" in signature(agent_type).parameters


def can_skip_steps(agent: ComponentSpec) -> bool:
    """Whether the agent skips recorded steps instead of acting again."""
    agent_type = get_agent_class(agent)
    return isclass(agent_type) and issubclass(agent_type, SkippingAgent)


def get_prompt_setting(agent: ComponentSpec, name: str) -> int:
    """Return the `shots` or `max_tokens` of a ReAct agent."""
    return check_count(name, agent.options.get(name, signature(ReActAgent).parameters[name].default))


def make_client(model: ComponentSpec) -> ModelClient:
    """Create the client that the options of a ReAct agent, or of the run's model, describe."""
    try:
        return ModelClient(**{key: value for key, value in model.options.items() if key in CLIENT_OPTIONS})
    except (TypeError, ValueError) as error:
        raise InputError(f"Cannot create the client of {model.label!r}: {error}") from error


def make_agent(agent: ComponentSpec, client: ModelClient | None = None) -> Agent:
    """Create the agent. `client`, for an agent that takes one, replaces its `CLIENT_OPTIONS`."""
    options = agent.options
    if client is not None:
        options = {key: value for key, value in options.items() if key not in CLIENT_OPTIONS} | {"model": client}
    try:
        instance: Agent = get_agent_class(agent)(**options)
    except TypeError as error:
        raise InputError(f"Cannot create the agent {agent.label!r}: {error}. Check its options.") from error
    if not isinstance(instance, Agent):
        raise InputError(f"The agent {agent.label!r} needs reset(env, seed) and act(observation, info).")
    return instance
