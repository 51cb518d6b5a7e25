"""Running a policy through episodes: budget enforcement, verification of its text, and saving and loading."""

import os
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from ctwm_gym.errors import CTWMError, InputError, check_choice, check_count
from ctwm_gym.io import stored
from ctwm_gym.memory import rendering
from ctwm_gym.memory.budget import UNBOUNDED, Budget, is_rendered_within
from ctwm_gym.memory.pipeline import Pipeline
from ctwm_gym.memory.policy import Policy, get_store
from ctwm_gym.memory.records import NOTHING, STEP, TRANSITION, Recall
from ctwm_gym.memory.shown import find_shown_records
from ctwm_gym.percept import Percept
from ctwm_gym.token_cache import cache_counts
from ctwm_gym.tokens import Tokenizer, count_joined, make_token_counter

DEFAULT_BUDGET = 128


class Driver:
    """Passes each step to a policy, counts the tokens of its text, and verifies which records that text shows.

    With `scope="episode"` the memory is reset at every episode. With `scope="world"` it persists through unseeded
    resets until the world changes. A reset restores the loaded memory, if there is one.
    """

    def __init__(
        self,
        policy: Policy,
        *,
        budget: int | None = None,
        suggested_budget: int = DEFAULT_BUDGET,
        tokenizer: Tokenizer = None,
        scope: str = "episode",
    ) -> None:
        self.policy = policy
        self.scope = check_choice("scope", scope, ("episode", "world"))
        self.count = make_token_counter(tokenizer)
        self._budget = Budget(max(suggested_budget, policy.least_default_budget), cache_counts(self.count))
        if budget is not None:
            self.budget = budget
        self._world: str | None = None
        self._loaded: SavedMemory | None = None
        self._seed = 0
        self._percept: Percept | None = None
        self._loaded_state_differs = False
        policy.reset(self._seed)

    @property
    def budget(self) -> int | None:
        """The maximum number of tokens that a step may add. None is no limit."""
        return None if self._budget.tokens == UNBOUNDED else self._budget.tokens

    @budget.setter
    def budget(self, tokens: int | None) -> None:
        self._budget.tokens = UNBOUNDED if tokens is None else check_count("budget", tokens)

    def start(self, percept: Percept, seed: int | None = None, keep_memory: bool = False) -> Recall:
        """Start an episode. The pinned line is not added, since the first observation contains it."""
        should_keep = keep_memory or (seed is None and self.scope == "world")
        if not should_keep or percept.world != self._world:
            self._check_world(percept.world)
            self._seed = self._seed + 1 if seed is None else seed
            self._world = percept.world
            self._reset_policy()
        self._percept, self._loaded_state_differs = percept, False
        self.policy.observe(None, percept)
        return self._recall(percept, self._budget)

    def step(self, action: str, percept: Percept) -> Recall:
        """Process a step, and return the text to append to its observation."""
        if self._loaded_state_differs and self._percept:
            self.start(self._percept, keep_memory=True)  # Else the transition would start at the saved state.
        follows_aside = self._percept is not None and self._percept.aside
        if follows_aside:
            percept = replace(percept, reward=0.0)  # The reward scores an answer, and would leak the label.
        self._percept, self._loaded_state_differs = percept, False
        if not percept.aside:
            self.policy.observe(None if follows_aside else action, percept)
        elif not follows_aside:  # Advance the store's step, so that the previous step's facts can be recalled.
            self.policy.observe(action, Percept(percept.state, None, time=percept.time, world=percept.world))
        budget = self._budget
        pinned = percept.pinned and "\n" + rendering.escape_marker(percept.pinned)
        if not pinned or budget.count(pinned) > budget.tokens:
            return self._recall(percept, budget)
        # Counts are not additive, so the policy's budget shrinks until the joined text fits.
        reserved = pinned_tokens = budget.count(pinned)
        while True:
            recall = self._recall(percept, budget if budget.tokens == UNBOUNDED else budget.less(reserved))
            tokens = count_joined(self.count, pinned, pinned_tokens, recall.text, recall.tokens)
            if tokens <= budget.tokens:
                return Recall(pinned + recall.text, tokens, recall.shown)
            reserved += tokens - budget.tokens

    def save(self, path: str | os.PathLike[str]) -> None:
        stored.write_json(
            Path(path), SavedMemory(FORMAT_VERSION, self._get_saved_name(), self._world or "", self.policy.dump())
        )

    def load(self, path: str | os.PathLike[str]) -> None:
        """Load a saved memory now and at every later reset. An episode in another world then raises `InputError`."""
        backup = msgspec.to_builtins(self.policy.dump())
        try:
            loaded = _read_saved_memory(path)
            if self._get_saved_name() not in _SHARED_SAVED_NAMES.get(loaded.policy, (loaded.policy,)):
                raise InputError(f"it holds a memory of {loaded.policy}, but this one is {self._get_saved_name()}.")
            self.policy.reset(self._seed)
            self.policy.restore(loaded.state)
            self._check_capacity()
        except (msgspec.ValidationError, LookupError, TypeError, ValueError, AttributeError) as error:
            self.policy.reset(self._seed)
            self.policy.restore(backup)
            raise InputError(f"Cannot load the memory in {path}: {error}") from error
        self._loaded, self._world = loaded, loaded.world
        store = get_store(self.policy)
        self._loaded_state_differs = store is not None and store.percept not in (None, self._percept)

    def _check_capacity(self) -> None:
        record_count, capacity = len(self.policy.held() or ()), self.policy.capacity
        if capacity is not None and record_count > capacity:
            raise InputError(f"it has {record_count} records, above capacity={capacity}. Raise the capacity.")

    def _check_world(self, world: str) -> None:
        if self._loaded and self._loaded.world != world:
            raise InputError(
                f"The loaded memory is of {self._loaded.world!r}, but this episode is in {world!r}. Reset to the "
                "same world (in Graph World, pin it with world_seed=), or use a memory that was not loaded."
            )

    def _reset_policy(self) -> None:
        self.policy.reset(self._seed)
        if self._loaded:
            self.policy.restore(self._loaded.state)

    def _recall(self, percept: Percept, budget: Budget) -> Recall:
        if percept.cue is None:
            return NOTHING
        recall = self.policy.recall(percept, budget)
        if is_rendered_within(recall, budget) or recall is NOTHING:
            return recall
        if not isinstance(recall, Recall):
            raise CTWMError(
                f"{self._get_saved_name()}.recall must return a ctwm_gym.memory.Recall, not {recall!r:.60}."
            )
        tokens = self.count(recall.text) if recall.text else 0
        if tokens > budget.tokens:
            raise CTWMError(
                f"{self._get_saved_name()} wrote {tokens} tokens into a budget of {budget.tokens}. "
                "Make its text with ctwm_gym.memory.pack, or measure it with budget.count."
            )
        return Recall(recall.text, tokens, find_shown_records(recall.text, recall.shown))

    def _get_saved_name(self) -> str:
        return type(self.policy.retriever if isinstance(self.policy, Pipeline) else self.policy).__name__


FORMAT_VERSION = 3
_SHARED_SAVED_NAMES = {"History": ("History", "FullHistory", "SlidingWindow", "ObservationMasking")}
"""Release 0.2 saved several policies under one name. `History.restore` rejects such a file if it lacks steps."""


class SavedMemory(stored.Versioned, frozen=True):
    """The contents of a saved memory's file."""

    policy: str
    world: str
    state: dict[str, Any]


def _read_saved_memory(path: str | os.PathLike[str]) -> SavedMemory:
    """Read a saved memory, and migrate it to the current format."""
    saved = stored.read_versioned(Path(path), SavedMemory, FORMAT_VERSION)
    if saved.format == FORMAT_VERSION:
        return saved
    state = _migrate_steps(saved.state) if saved.format == 1 else saved.state
    if saved.policy == "DefaultRetriever" and saved.format == 2:
        state["retriever"].pop(STEP, None)  # Statistics of words, which are now rebuilt from the stored steps.
    elif saved.policy == "DefaultRetriever":
        route, rules, *_ = state["retriever"]
        route["unseen_value"] = route.pop("hope")
        scores = {"hits": rules["hits"], "tries": rules["tries"], "margin": rules["lead"]}
        rules = {name: _migrate_rule_names(by_rule) for name, by_rule in scores.items()} | {
            "guesses": {action: _migrate_rule_names(guesses) for action, guesses in rules["guesses"].items()}
        }
        rules["proved"] = ["lead", "way back"]  # Format 1 showed every guess with a sufficient hit rate.
        state["retriever"] = {"route": route, TRANSITION: rules}
    return replace(saved, format=FORMAT_VERSION, state=state)


def _migrate_steps(value: Any) -> Any:
    """Convert format 1's text observations, facts "ID: TEXT" with the relation "seen", to step records."""
    if isinstance(value, list):
        return [_migrate_steps(each) for each in value]
    if not isinstance(value, dict):
        return value
    if value.get("relation") == "seen" and str(value.get("text")).startswith(prefix := f"{value.get('subject')}: "):
        return {"text": value["text"].removeprefix(prefix), "kind": STEP}
    return {key: _migrate_steps(each) for key, each in value.items()}


def _migrate_rule_names(by_rule: dict[str, Any]) -> dict[str, Any]:
    return {rule.replace("cue", "lead"): value for rule, value in by_rule.items()}
