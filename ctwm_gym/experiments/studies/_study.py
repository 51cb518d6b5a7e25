"""The definition of a study, and its user settings."""

import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from ctwm_gym.experiments.components import Components
from ctwm_gym.experiments.config import Spec
from ctwm_gym.experiments.episode import Episode
from ctwm_gym.experiments.plan import Job
from ctwm_gym.experiments.results import Run
from ctwm_gym.experiments.runner import Execution
from ctwm_gym.experiments.studies._findings import MAIN, Claim, Ruling, Table
from ctwm_gym.experiments.studies.rules import PairedMetric
from ctwm_gym.llm.spending import UsageTracker


@dataclass(frozen=True, kw_only=True)
class Settings:
    """By default a study runs at the paper's size, with scripted agents. The fields are as in `Spec`."""

    quick: bool = False
    """A small size, which takes seconds with scripted agents."""
    model: str | None = None
    base_url: str | None = field(default=None, repr=False)
    steps: int | None = None
    seeds: int | str | Iterable[int] | None = None
    episodes: int | None = None
    data: str | os.PathLike[str] | None = None
    tokenizer: str | None = None
    judge: str | None = None
    """The model, on the same server, that grades LongMemEval's answers. By default, `model` itself."""

    @property
    def paper_size(self) -> bool:
        return not self.quick and self.steps is None and self.seeds is None and self.episodes is None

    def spec(self, envs: Components, memories: Components, **defaults: Any) -> Spec:
        """Build a study's `Spec`. Fields that the user set override `defaults`."""
        names = ("model", "base_url", "steps", "seeds", "episodes", "data", "tokenizer")
        overrides = {name: value for name in names if (value := getattr(self, name)) is not None}
        return Spec(envs=envs, memories=memories, **defaults | overrides)


@dataclass(frozen=True)
class StudyRuns:
    """A study's finished runs."""

    settings: Settings
    runs: dict[str, Run]
    execution: Execution
    tracker: UsageTracker
    """Enforces the remaining cap on the model calls of the analysis."""

    @property
    def run(self) -> Run:
        return self.runs[MAIN]

    @property
    def scripted(self) -> bool:
        return self.settings.model is None

    @property
    def prompt_column(self) -> dict[str, str]:
        """The header and the metric of the prompt tokens."""
        if self.scripted:
            return {"prompt tokens (estimate)": "prompt_tokens_estimated"}
        return {"prompt tokens (API)": "prompt_tokens_api"}

    def select(self, memory: str, agent: str | None = None) -> list[Episode]:
        """Return the episodes of `memory`, from the run of that name or else from the main run."""
        return self.runs.get(memory, self.run).select(memory=memory, agent=agent)

    def pair_memories(self, treatment: str, baseline: str, metric: str, agent: str | None = None) -> PairedMetric:
        return PairedMetric(self.select(treatment, agent), self.select(baseline, agent), metric)

    def make_token_claim(
        self, claim: str, paper: str, reduction: float, treatment: str, baseline: str, agent: str | None = None
    ) -> Claim:
        """The paper's savings are of whole prompts as an API counts them, so an estimate never decides one."""
        (metric,) = self.prompt_column.values()
        pair = self.pair_memories(treatment, baseline, metric, agent)
        ours = f"{'estimated' if self.scripted else 'API'}: {pair.format_with_reduction()}"
        rule = f"The API's mean prompt tokens a call are at least {100 * reduction:g}% lower, on paired episodes."
        return self.make_model_claim(claim, paper, ours, rule, pair.has_reduction(reduction))

    def make_model_claim(self, claim: str, paper: str, ours: str, rule: str, held: bool | None) -> Claim:
        """Build a claim that only a run with a model can decide."""
        return Claim(claim, paper, ours, rule, Ruling.of(held, lacks_model=self.scripted))


@dataclass(frozen=True)
class Analysis:
    claims: list[Claim]
    tables: list[Table]
    notes: list[str]


@dataclass(frozen=True)
class Study:
    """The specs of a study, by run directory name, and their analysis."""

    title: str
    sweep: Callable[[Settings], dict[str, Spec]]
    analyse: Callable[[StudyRuns], Analysis]
    accepted_options: tuple[str, ...] = ("steps",)
    """Which of `steps`, `episodes`, `data` and `judge` the study accepts."""
    measure_scripted: Callable[[Job], Episode] | None = None
    """Replaces the runner's episode loop when there is no model."""


def get_held_out_seeds(count: int) -> range:
    """Seeds on which no rule or constant of our CTWM was tuned."""
    return range(2000, 2000 + count)


def make_world_spec(family: str = "scale_free", n_states: int = 100, **options: Any) -> dict[str, Any]:
    """Return the component spec of a Graph World."""
    return {"name": "graph-world", "label": f"{family} {n_states}", "family": family, "n_states": n_states} | options
