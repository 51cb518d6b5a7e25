"""`CTWM-GraphWorld-v0`."""

from __future__ import annotations  # nx.Graph is not subscriptable at run time.

import os
import random
from numbers import Real
from pathlib import Path
from typing import Any

import gymnasium as gym
import networkx as nx

from ctwm_gym.envs.graph_world.families import FAMILIES, MAX_STATES, MIN_STATES, make_graph
from ctwm_gym.envs.graph_world.suite import GraphWorldGoalSuite, GraphWorldSuite, LargeGraphWorldSuite
from ctwm_gym.envs.graph_world.tasks import TASKS
from ctwm_gym.envs.graph_world.world import ACTIONS, DYNAMICS, World
from ctwm_gym.errors import InputError, check_choice, check_count
from ctwm_gym.spaces import AnyText

_DEFAULT_FAMILY, _DEFAULT_STATE_COUNT = "scale_free", 100
_INSTRUCTIONS = (
    'You walk on a graph. An action leads to one of a few states; "toward" names two entities of one of them. '
)
_TASK_INSTRUCTIONS = {
    "explore": "Make moves that you have not made before.",
    "goal": "Reach a state that holds the goal entity.",
}
_EXAMPLES = (
    (
        "State: s7\nEntities: e3 e41 e90\nActions: a0 (toward e12 e55), a1 (toward e8 e63)\n#memory s7 a0>s21",
        "I know where a0 goes, and a1 is untried.",
        "a1",
    ),
    (
        "State: s30\nEntities: e5 e17 e102\nActions: a0 (toward e2 e77), a1 (toward e64 e150)\nGoal: find e77",
        "a0 points toward the goal, e77.",
        "a0",
    ),
    (
        "State: s2\nEntities: e19 e28 e133\nActions: a0 (toward e6 e71), a1 (toward e9 e35), a2 (toward e1 e80)\n"
        "#memory s2 a0>s14 a1>s58 a2>s9? +3 a0",
        "The hint for a2 is only a guess, so a2 is new.",
        "a2",
    ),
)


class GraphWorldEnv(gym.Env[str, str]):
    """A walk on a graph whose states hold entities, relations and constraints.

    The actions are "a0" to "a2". A state's neighbours are split among its actions, and any other text is a
    no-op. `reset(seed=)` fixes the world and the walk, and a reset with no seed starts a new walk in the same
    world. An episode ends at the time limit, or at a state of your own graph with no outgoing edge.

    Args:
        family: The kind of generated graph, one of `FAMILIES`.
        n_states: The number of states, from 10 to 100,000.
        graph: Your own graph instead: a networkx graph, or the path of an edge list.
        directed: Whether the edges in that file are directed.
        dynamics: How an action chooses among its neighbours: "uniform", "skewed" (Zipf) or "deterministic".
        task: "explore" gives reward 1 for a transition that is new in the episode, and "goal" for finding an entity.
        drift: The probability of a double edge swap at each step.
        world_seed: Pins the world, so that `reset(seed=)` changes only the walk.
        render_mode: None or "ansi".
    """

    metadata = {  # noqa: RUF012
        "render_modes": ["ansi"],
        "render_fps": 4,
        "memory_budget": 32,
        "max_actions": len(ACTIONS),
    }
    suite = GraphWorldSuite()

    def __init__(
        self,
        family: str = _DEFAULT_FAMILY,
        n_states: int = _DEFAULT_STATE_COUNT,
        *,
        graph: nx.Graph[Any] | str | os.PathLike[str] | None = None,
        directed: bool = False,
        dynamics: str = "uniform",
        task: str = "explore",
        drift: float = 0.0,
        world_seed: int | None = None,
        render_mode: str | None = None,
    ) -> None:
        self.family = check_choice("family", family, FAMILIES)
        self.n_states = check_count("n_states", n_states, MIN_STATES, MAX_STATES)
        self.dynamics = check_choice("dynamics", dynamics, DYNAMICS)
        self.task = check_choice("task", task, TASKS)
        self.world_seed = None if world_seed is None else check_count("world_seed", world_seed)
        if not isinstance(drift, float | Real) or not 0 <= drift <= 1:
            raise InputError(f"drift must be a probability from 0 to 1, got {drift!r}.")
        self.drift = float(drift)
        if task == "goal":
            self.suite = GraphWorldGoalSuite()
        self.graph_file = Path(graph).expanduser() if isinstance(graph, str | os.PathLike) else None
        self._graph = _load_graph(graph, directed)
        if self._graph is not None:
            if family != _DEFAULT_FAMILY or n_states not in (_DEFAULT_STATE_COUNT, len(self._graph)):
                raise InputError(
                    f"family={family!r} and n_states={n_states} apply only to generated graphs. Omit them "
                    "when graph is set."
                )
            self.n_states = len(self._graph)
        self.render_mode = render_mode
        self.metadata = self.metadata | {"instructions": _INSTRUCTIONS + _TASK_INSTRUCTIONS[task]}
        self.observation_space = AnyText()
        self.action_space = AnyText()
        self._world: World | None = None
        self._observation = ""

    @property
    def world(self) -> World:
        """The hidden state, for analysis. No memory or agent may read it."""
        if self._world is None:
            raise gym.error.ResetNeeded("world is undefined before the first reset. Call reset() first.")
        return self._world

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[str, dict[str, Any]]:
        super().reset(seed=seed)
        sampled_world_seed, episode_seed = self.np_random.integers(2**63, size=2).tolist()
        if seed is not None or self._world is None:
            self._world = self._make_world(sampled_world_seed if self.world_seed is None else self.world_seed)
        # Separate generators, so that goals and drift do not depend on the number of transitions sampled.
        self._transition_rng, goal_rng, self._drift_rng = (
            random.Random(f"{purpose} {episode_seed}") for purpose in ("walk", "goals", "drift")
        )
        self._state = self._transition_rng.choice([state for state, groups in enumerate(self._world.groups) if groups])
        self._task = TASKS[self.task](self._world, self._state, goal_rng)
        self._observation, percept = self._task.observe(self._state)
        return self._observation, percept.info()

    def step(self, action: str) -> tuple[str, float, bool, bool, dict[str, Any]]:
        world, state = self.world, self._state
        if not isinstance(action, str):
            raise InputError(
                f"action must be a str, got {action!r}. For integer actions, wrap the env in DiscreteActions."
            )
        reward = 0.0
        if group := world.groups[state].get(action):
            self._state = world.sample_successor(group, self._transition_rng.random())
            reward = self._task.compute_reward(state, action, self._state)
        if self.drift and self._drift_rng.random() < self.drift:
            world.rewire(self._drift_rng)
        text, percept = self._task.observe(self._state)
        self._observation = text if group else f"Nothing happens.\n{text}"
        return self._observation, reward, not percept.actions, False, percept.info()

    def render(self) -> Any:
        return self._observation if self.render_mode == "ansi" else None

    def likeliest_next_state(self, action: str) -> str | None:
        """Return the most probable successor of the current state under `action`. Only monitors may call it."""
        group = self.world.groups[self._state].get(action)
        return self.world.ids[group[0]] if group else None

    def node_of(self, state: str) -> Any:
        """Return the graph node for the id `state`."""
        return self.world.nodes[int(state.removeprefix("s"))]

    def examples(self) -> tuple[tuple[str, str, str], ...]:
        """Return (observation, thought, action) examples for a few-shot prompt."""
        return _EXAMPLES

    def _make_world(self, seed: int) -> World:
        if self._graph is not None:
            return World(self._graph, seed, self.dynamics, symmetric=False)
        graph = make_graph(self.family, self.n_states, random.Random(f"graph {seed}"))
        return World(graph, seed, self.dynamics, symmetric=self.family == "symmetric")


class LargeGraphWorldEnv(GraphWorldEnv):
    """A Graph World of 1,000 states, where both a memory's capacity and its budget are binding.

    The dynamics are skewed, so that it matters which of an action's outcomes a memory keeps. The suggested budget of
    16 tokens holds about three short hints, so a memory must also choose which to show.

    Args:
        family: The kind of graph, one of `FAMILIES`.
        drift: The probability of a double edge swap at each step.
        world_seed: Pins the world, so that `reset(seed=)` changes only the walk.
        render_mode: None or "ansi".
    """

    metadata = GraphWorldEnv.metadata | {"memory_budget": 16}
    suite = LargeGraphWorldSuite()

    def __init__(
        self,
        family: str = _DEFAULT_FAMILY,
        *,
        drift: float = 0.0,
        world_seed: int | None = None,
        render_mode: str | None = None,
    ) -> None:
        super().__init__(family, 1000, dynamics="skewed", drift=drift, world_seed=world_seed, render_mode=render_mode)


def _load_graph(graph: Any, directed: bool) -> nx.Graph[Any] | None:
    if isinstance(graph, str | os.PathLike):
        from ctwm_gym.envs.graph_world.edge_list import read_edge_list

        graph = read_edge_list(graph, directed)
    elif directed and not isinstance(graph, nx.DiGraph):
        raise InputError(
            "directed=True applies only to an edge-list file. For a directed graph, pass graph=nx.DiGraph(...)."
        )
    elif graph is None:
        return None
    if not isinstance(graph, nx.Graph):
        raise InputError(f"graph must be a networkx graph or the path of an edge list, got {type(graph).__name__}.")
    if not graph.number_of_edges() or len(graph) > MAX_STATES:
        raise InputError(
            f"graph must have at least 1 edge and at most {MAX_STATES:,} nodes, got "
            f"{graph.number_of_edges():,} edges and {len(graph):,} nodes."
        )
    return graph
