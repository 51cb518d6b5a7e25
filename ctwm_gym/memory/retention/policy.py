"""The memory that runs a policy trained in `CTWM-Retention-v0`."""

import copy
import os
from typing import Any

import msgspec
import numpy as np

from ctwm_gym.errors import InputError
from ctwm_gym.memory.budget import Budget
from ctwm_gym.memory.ctwm.steps.history import StepHistory
from ctwm_gym.memory.policy import Policy
from ctwm_gym.memory.records import Recall
from ctwm_gym.memory.retention.candidates import DEFAULT_MAX_CANDIDATES, Candidates, Selector, take_snapshot
from ctwm_gym.memory.retention.network import PriorityNetwork
from ctwm_gym.naming import import_object
from ctwm_gym.percept import PartLengths, Percept, slice_parts
from ctwm_gym.token_cache import get_uncached_counter


class ObservedStep(msgspec.Struct, array_like=True, gc=False):
    """An action, with the text, the messages and the reward that followed it."""

    action: str | None
    text: str
    parts: PartLengths
    reward: float

    @classmethod
    def from_percept(cls, action: str | None, percept: Percept) -> ObservedStep:
        facts = [f"{fact.speaker}: {fact.text}" if fact.speaker else fact.text for fact in percept.facts]
        return cls(action, "\n".join(facts) or percept.cue or "", percept.parts, percept.reward)


def extend_history(history: StepHistory, steps: list[ObservedStep]) -> StepHistory:
    """Append those of `steps` that `history` does not have yet, and return it."""
    for step in steps[len(history.steps) :]:
        history.append(step.action, step.text, slice_parts(step.text, step.parts), step.reward)
    return history


class _Decision(msgspec.Struct, frozen=True):
    """The segments that were kept when the history had `step_count` steps."""

    step_count: int = 0
    kept: tuple[int, ...] = ()


class RetentionMemory(Policy):
    """Keeps the segments to which a trained policy gives the highest priorities. The others are evicted for good.

    Args:
        network: The trained policy. It is a function from an observation of `CTWM-Retention-v0` to an action, a model
            with Stable-Baselines3's `predict`, the "module:name" of either, or the path of a saved `PriorityNetwork`.
        max_candidates: The value that the environment had in training.
        min_priority: The value that the environment had in training.
    """

    def __init__(
        self, network: Any, max_candidates: int = DEFAULT_MAX_CANDIDATES, min_priority: float | None = None
    ) -> None:
        super().__init__()
        if isinstance(network, str) and ":" in network and not network.lower().endswith(".json"):
            network = import_object("network", network)
        elif isinstance(network, str | os.PathLike):
            network = PriorityNetwork.load(network)
        if not (callable(network) or hasattr(network, "predict")):
            raise InputError(f"network must be a function, a model with `predict` or a path, got {network!r:.60}.")
        self._network = network
        self._selector = Selector(max_candidates, min_priority)
        self.reset(0)

    def __deepcopy__(self, memo: dict[int, Any]) -> RetentionMemory:
        """Copy the state but share the network, since a trainer's model holds open files and environments."""
        memo[id(self._network)] = self._network
        duplicate = copy.copy(self)
        vars(duplicate).update(copy.deepcopy(vars(self), memo))
        return duplicate

    def reset(self, seed: int) -> None:
        self._steps: list[ObservedStep] = []
        self._history: StepHistory | None = None
        self._previous = self._latest = _Decision()

    def observe(self, action: str | None, percept: Percept) -> None:
        self._steps.append(ObservedStep.from_percept(action, percept))
        self._previous = self._latest  # Until now, another `recall` could decide the same step again.

    def recall(self, percept: Percept, budget: Budget) -> Recall:
        if not self._steps:
            return Recall()
        count_tokens = get_uncached_counter(budget.count)
        if self._history is None or self._history.count_tokens != count_tokens:
            self._history = StepHistory(count_tokens)
        snapshot = take_snapshot(extend_history(self._history, self._steps), self._previous.step_count)
        candidates = Candidates(snapshot, np.array(self._previous.kept, np.int32), self._selector.max_candidates)
        observation = candidates.build_observation()
        if hasattr(self._network, "predict"):
            action, _ = self._network.predict(observation, deterministic=True)
        else:
            action = self._network(observation)
        kept, text = self._selector.select_segments(candidates, action, budget)
        self._latest = _Decision(len(self._steps), tuple(kept.tolist()))
        return Recall(text)

    def dump(self) -> dict[str, Any]:
        return {"steps": self._steps, "decisions": (self._previous, self._latest)}

    def restore(self, saved: dict[str, Any]) -> None:
        self._steps = msgspec.convert(saved["steps"], list[ObservedStep])
        self._previous, self._latest = msgspec.convert(saved["decisions"], tuple[_Decision, _Decision])
