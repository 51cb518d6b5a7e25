"""The chores environment: a sequence of sampled tasks in one room whose object locations persist."""

import random
from collections.abc import Collection, Iterable, Iterator
from functools import cached_property
from itertools import zip_longest
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium as gym
from msgspec.structs import replace

from ctwm_gym.envs.alfworld import _prompting
from ctwm_gym.envs.alfworld._env import ALFWorldEnv
from ctwm_gym.envs.alfworld._planner import find_plan
from ctwm_gym.envs.alfworld._suites import ChoresSuite
from ctwm_gym.envs.alfworld.games import TASK_TYPES, StrPath, get_floor_plan, read_game
from ctwm_gym.envs.alfworld.native import TREATMENTS, NativeEngine
from ctwm_gym.envs.alfworld.scene import Goal, group_by_value
from ctwm_gym.errors import InputError, check_count

_, _LOOK, _CLEAN, _HEAT, _COOL, _PLACE_TWO = TASK_TYPES
_VERBS = {_CLEAN: "clean", _HEAT: "heat", _COOL: "cool"}
_FETCH_STEPS = 3
"""Go, open, take. The open step always counts, so that the step limit does not reveal the object's location."""
_VISIT_STEPS = 2
"""Go to a receptacle, appliance or lamp, and execute one command there."""
_RESET_TRAITS = ("opened", "istoggled", "isclean", "ishot", "iscool", "issliced")
"""Cleared before each chore, so that an agent cannot use the room's state as external memory."""


class Chore(NamedTuple):
    """One task."""

    text: str
    goal: Goal
    max_steps: int
    """The step limit, excluding `spare_steps`."""
    is_rare: bool
    """Whether the first object is in the less frequently sampled half."""
    sources: tuple[str, ...]
    """The initial receptacle of each object."""


class House:
    """The persistent state of one room. Objects are ranked randomly, and rank r has weight `r ** -zipf`."""

    def __init__(self, game: NativeEngine, task_types: Collection[str], zipf: float, seed: int) -> None:
        self._rules = game.rules
        self._scene = scene = replace(game.scene, traits=game.scene.traits | dict.fromkeys(_RESET_TRAITS, frozenset()))
        self._verbs = set(game.appliances.values())
        self._seed = seed
        # The official games list some objects in two receptacles at once. Here each keeps one.
        self._locations = {
            item: receptacle for receptacle in sorted(scene.location) for item in scene.contents.get(receptacle, ())
        }
        self._portable = sorted(self._locations.keys() & scene.traits["pickupable"])
        allowed_types = {
            item: [name for name in TASK_TYPES if name in task_types and self._supports_task(name, item)]
            for item in self._portable
        }
        self._task_types = {item: names for item, names in allowed_types.items() if names}
        self.objects = list(self._task_types)
        """The objects that chores can request, in descending order of weight."""
        random.Random(seed).shuffle(self.objects)
        self._weights = {item: rank**-zipf for rank, item in enumerate(self.objects, 1)}

    def sample_chore(self, index: int) -> Chore | None:
        """Sample chore number `index`, solvable by the planner within its limit. Return None if none exists.

        Each chore has its own generator, so the object and task type do not depend on the agent's earlier results.
        Only the target differs, when the object is already in it.
        """
        rng = random.Random(f"{self._seed} {index}")
        for item in self._iter_by_weight(self.objects, rng):
            for task_type in _shuffle_copy(self._task_types[item], rng):
                items: tuple[str, ...] = (item,)
                if task_type == _PLACE_TWO:
                    items += (next(self._iter_by_weight(self._list_same_type(item), rng)),)
                for target in _shuffle_copy(self._list_targets(task_type, item), rng):
                    chore = self._build_chore(task_type, items, target)
                    if target not in chore.sources and self._is_solvable(chore):
                        return chore
        return None

    def create_engine(self, chore: Chore) -> NativeEngine:
        """Return an engine for `chore`, with the current object locations."""
        locations, scene = self._locations, self._scene
        objects_at = group_by_value((item, scene.location[receptacle]) for item, receptacle in locations.items())
        scene = replace(scene, contents=group_by_value(locations.items()), objects_at=objects_at, goal=chore.goal)
        return NativeEngine(self._rules, scene)

    def finish_chore(self, game: NativeEngine) -> dict[str, str]:
        """Persist the deliveries of a won chore. Return the receptacle to which each other moved object is reset."""
        goal = game.scene.goal
        if game.won and not goal.uses_lamp:
            self._locations |= dict.fromkeys(goal.objects, goal.targets[0])
        return {item: origin for item, origin in self._locations.items() if item not in game.contents[origin]}

    def _supports_task(self, task_type: str, item: str) -> bool:
        """Whether `task_type` is feasible for `item` regardless of its current location."""
        target_count = len(self._list_targets(task_type, item))
        if task_type == _LOOK:
            return target_count > 0
        if task_type == _PLACE_TWO:
            return target_count > 2 and bool(self._list_same_type(item))
        if verb := _VERBS.get(task_type):
            return target_count > 1 and verb in self._verbs and item in self._scene.traits[TREATMENTS[verb][0]]
        return target_count > 1

    def _list_targets(self, task_type: str, item: str) -> list[str]:
        scene = self._scene
        if task_type == _LOOK:
            return sorted(name for name in scene.traits["toggleable"] if name in self._locations and "lamp " in name)
        return sorted(receptacle for receptacle in scene.location if scene.accepts(receptacle, item))

    def _list_same_type(self, item: str) -> list[str]:
        get_type = self._scene.type_by_name.get
        return [other for other in self._portable if other != item and get_type(other) == get_type(item)]

    def _iter_by_weight(self, items: list[str], rng: random.Random) -> Iterator[str]:
        """Yield a weighted sample without replacement."""
        remaining = items.copy()
        while remaining:
            [item] = rng.choices(remaining, [self._weights[item] for item in remaining])
            remaining.remove(item)
            yield item

    def _build_chore(self, task_type: str, items: tuple[str, ...], target: str) -> Chore:
        goal = Goal(items, (target,), object_count=len(items))
        text = f"put {' and '.join(items)} in {target}."
        max_steps = len(items) * (_FETCH_STEPS + _VISIT_STEPS) + (target in self._scene.traits["openable"])
        if task_type == _LOOK:
            goal = goal._replace(uses_lamp=True)
            text = f"look at {items[0]} under {target}."
        elif verb := _VERBS.get(task_type):
            goal = goal._replace(traits=TREATMENTS[verb][:2])
            text = f"{verb} {items[0]} and put it in {target}."
            max_steps += _VISIT_STEPS
        is_rare = self.objects.index(items[0]) >= len(self.objects) / 2
        return Chore(text, goal, max_steps, is_rare, tuple(self._locations[item] for item in items))

    def _is_solvable(self, chore: Chore) -> bool:
        commands = find_plan(self.create_engine(chore))
        return commands is not None and len(commands) <= chore.max_steps


def _shuffle_copy(names: list[str], rng: random.Random) -> list[str]:
    return rng.sample(names, len(names))


_MAX_ZIPF = 10
"""At this exponent, the top-ranked object already gets 99.9% of the chores."""
_ROOM_TYPES = {0: "kitchen", 2: "living room", 3: "bedroom", 4: "bathroom"}
"""Keyed by the floor plan number // 100."""


class ALFWorldChoresEnv(ALFWorldEnv):
    """A sequence of chores in the room of one ALFWorld game, each with a step limit too low for a search.

    The observation is the game's reply, followed by a line with the chore and the remaining steps. A chore ends at
    its step limit or when it is won, which has reward 1 and sets `info["won"]`. Delivered objects persist, all other
    state is reset, and the same observation states the next chore. The last chore terminates the episode.

    `reset` chooses the game as `ALFWorldEnv` does, and its seed also fixes the chores. `episodes()` lists every
    floor plan once before it repeats any.

    Args:
        data_dir: The directory that contains `json_2.1.1/`. By default `$ALFWORLD_DATA`, or `~/.cache/alfworld`.
        split: A subdirectory of `json_2.1.1/`.
        chores: The number of chores in an episode.
        zipf: The object at rank r is sampled with weight `r ** -zipf`. 0 gives a uniform distribution.
        spare_steps: Steps to add to the limit of every chore.
        task_types: The subset of `TASK_TYPES` to sample. Rooms that support none of them are excluded.
        games: Game files or directories whose rooms are used instead of `split`.
        facts: Whether `info["percept"]` has the facts that a parser reads from the game's text. If False, a memory
            gets only the observation and the admissible commands.
        render_mode: "ansi" makes `render()` return the last observation.

    Attributes:
        ended_chore: The chore that the last step ended, or None. It contains hidden state, for scoring only.
        chores_ended: The number of finished chores in this episode.
        chores_won: The number of those that were won.
    """

    metadata = ALFWorldEnv.metadata | {"instructions": _prompting.CHORE_INSTRUCTIONS}
    suite = ChoresSuite()

    def __init__(
        self,
        *,
        data_dir: StrPath | None = None,
        split: str = "valid_unseen",
        chores: int = 60,
        zipf: float = 1.0,
        spare_steps: int = 0,
        task_types: str | Iterable[str] = TASK_TYPES,
        games: StrPath | Iterable[StrPath] | None = None,
        render_mode: str | None = None,
        facts: bool = True,
    ) -> None:
        super().__init__(data_dir=data_dir, split=split, task_types=task_types, games=games, render_mode=render_mode)
        if not (isinstance(zipf, int | float) and 0 <= zipf <= _MAX_ZIPF):
            raise InputError(f"zipf must be a number from 0 to {_MAX_ZIPF}, got {zipf!r}.")
        if not isinstance(facts, bool):
            raise InputError(f"facts must be true or false, got {facts!r}.")
        self._zipf, self._has_facts = float(zipf), facts
        self._chore_count = check_count("chores", chores, minimum=1)
        self._spare_steps = check_count("spare_steps", spare_steps)
        self._steps_left = 0
        self.ended_chore: Chore | None = None
        self.chores_ended = self.chores_won = 0

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[str, dict[str, Any]]:
        self._steps_left = 0
        super().reset(seed=seed, options=options)
        self._house = House(self._native_engine, self._task_types, self._zipf, int(self.np_random.integers(2**63)))
        self.ended_chore = None
        self.chores_ended = self.chores_won = 0
        self._start_chore({})
        return self._format_observation([self._native_engine.banner]), self._build_info(won=False)

    def step(self, action: str) -> tuple[str, float, bool, bool, dict[str, Any]]:
        if not self._steps_left:
            raise gym.error.ResetNeeded("No chore is active. Call reset() before step().")
        reply, reward, won, _, _ = super().step(action)
        self._steps_left -= 1
        self.ended_chore = None
        lines = [reply]
        if won or not self._steps_left:
            lines += self._end_chore(won)
        terminated = self.chores_ended == self._chore_count
        return self._format_observation(lines), reward, terminated, False, self._build_info(won)

    def episode_group(self) -> str:
        """Return the room type, such as "kitchen"."""
        floor_plan = get_floor_plan(self.game_file)
        return _ROOM_TYPES.get(int(floor_plan) // 100, "unknown") if floor_plan.isdecimal() else "unknown"

    def examples(self) -> tuple[tuple[str, str, str], ...]:
        """Return (observation, thought, action) examples in the current game's grammar."""
        return _prompting.build_examples(self._grammar, "clean ladle 1 and put it in shelf 3.")

    @property
    def _native_engine(self) -> NativeEngine:
        assert isinstance(self._engine, NativeEngine)
        return self._engine

    @cached_property
    def _interleaved_games(self) -> list[Path]:
        games_by_floor_plan: dict[str, list[Path]] = {}
        for game in super()._interleaved_games:
            games_by_floor_plan.setdefault(get_floor_plan(game), []).append(game)
        return [game for games in zip_longest(*games_by_floor_plan.values()) for game in games if game]

    def _build_info(self, won: bool) -> dict[str, Any]:
        if self._has_facts:
            return super()._build_info(won)
        return {"admissible_actions": self._native_engine.commands, "won": won}

    def _matches_task_types(self, path: Path) -> bool:
        game = self._start_engine(read_game(path), path)
        assert isinstance(game, NativeEngine)
        return bool(House(game, self._task_types, self._zipf, seed=0).objects)

    def _start_chore(self, returned_objects: dict[str, str]) -> None:
        chore = self._house.sample_chore(self.chores_ended)
        if chore is None:
            raise InputError(
                f"The room of {self.game_file} supports no chore with task_types={self._task_types}. Choose "
                "more task_types, or other games."
            )
        self._chore, self._steps_left = chore, chore.max_steps + self._spare_steps
        self._engine = self._house.create_engine(chore)
        self._perceiver.start_chore(chore.text, self._engine.commands, returned_objects)

    def _end_chore(self, won: bool) -> list[str]:
        """Record the result, start the next chore, and return the observation lines that report both."""
        self.ended_chore, self._steps_left = self._chore, 0
        self.chores_ended += 1
        self.chores_won += won
        result = "The chore is done." if won else "You ran out of steps."
        if self.chores_ended == self._chore_count:
            return [f"{result} That was the last chore."]
        returned_objects = self._house.finish_chore(self._native_engine)
        self._start_chore(returned_objects)
        returned = [f"The {item} is back at the {receptacle}." for item, receptacle in returned_objects.items()]
        return [f"{result} The room is tidied, and you are in the middle of it.", *returned]

    def _format_observation(self, lines: list[str]) -> str:
        if self._steps_left:
            progress = f"Chore {self.chores_ended + 1} of {self._chore_count}, steps left: {self._steps_left}."
            lines = [*lines, f"{progress} Your task is to: {self._chore.text}"]
        self._observation = "\n".join(lines)
        return self._observation
