"""The models, spending limit and reply cache that an episode's meter gets."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from typing import Any, Literal

from ctwm_gym.agents import ModelClient
from ctwm_gym.decision import Call
from ctwm_gym.experiments.components import ComponentSpec
from ctwm_gym.experiments.plan import Job
from ctwm_gym.experiments.registry import make_client
from ctwm_gym.llm.spending import UsageTracker
from ctwm_gym.meter import EpisodeMeter, use_model


@dataclass(frozen=True)
class ModelAccess:
    """The tracker, cache settings and clients that the live episodes of a run share."""

    tracker: UsageTracker
    cache_settings: dict[str, Any]
    model: ModelClient | None = None
    agent_clients: dict[str, ModelClient] = field(default_factory=dict)
    """By agent label."""

    def make_meter(self, job: Job, recorded: Iterable[Call]) -> EpisodeMeter:
        return EpisodeMeter(
            model=self.model,
            tracker=self.tracker,
            capped=self.tracker.cap.is_set,
            key=job.cache_key,
            recorded=recorded,
            **self.cache_settings,
        )


@contextmanager
def enter_offline_meter(
    model: ComponentSpec | None, mode: Literal["replay", "dry"], **settings: Any
) -> Iterator[EpisodeMeter]:
    """Enter a meter that sends no request and needs no key. `settings` are its other arguments."""
    with ExitStack() as stack:
        meter = stack.enter_context(EpisodeMeter(mode=mode, **settings))
        if model is not None:
            stack.enter_context(use_model(stack.enter_context(closing(make_client(model)))))
        yield meter
