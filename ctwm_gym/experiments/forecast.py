"""Estimate a grid's cost without a model, a key or a write to its run directory."""

import os
from statistics import fmean

from msgspec import Struct

from ctwm_gym.agents import RandomAgent
from ctwm_gym.errors import CTWMError
from ctwm_gym.experiments.config import Spec
from ctwm_gym.experiments.job import open_collector
from ctwm_gym.experiments.model_access import enter_offline_meter
from ctwm_gym.experiments.plan import Job, RunPlan
from ctwm_gym.experiments.planner import make_plan
from ctwm_gym.experiments.registry import get_prompt_setting, make_agent
from ctwm_gym.experiments.storage import Manifest, RunDirectory
from ctwm_gym.llm.spending import Cap, Spent
from ctwm_gym.meter import enter_run

_SAMPLE_COUNT = 3
"""Episodes to sample per cell. More would add little to an estimate from a random agent's paths."""
_READER_SAMPLE_COUNT = 20
"""A reader is called only at steps with a need, and many episodes have none."""


class Forecast(Struct, frozen=True):
    """The estimated usage of one cell's pending episodes. It ignores retries and cached replies."""

    env: str
    memory: str
    agent: str
    episodes: int
    calls: int
    """Those of the agent and of the memory."""
    prompt_tokens_estimated: int
    completion_tokens_most: int
    """If every reply reached `max_tokens`. A reasoning model's thinking is additional."""
    cost: float | None


@enter_run()
def dry_run(
    spec: Spec, out: str | os.PathLike[str] | None = None, price: tuple[float, ...] | None = None
) -> list[Forecast]:
    """Estimate what each cell would spend, from a few episodes with filler text as every reply.

    Args:
        spec: The grid. A random agent replaces a ReAct agent.
        out: A run directory, whose finished episodes are excluded.
        price: Of a million prompt tokens and a million completion tokens.

    Returns:
        A forecast for each cell.
    """
    plan, prices = make_plan(spec), Cap(price=price)
    jobs = list(plan.jobs())
    if out is not None and (directory := RunDirectory(out)).has_progress():
        stored_jobs = directory.merge_manifest(Manifest.from_plan(plan, directory.path)).plan.jobs()
        jobs = [jobs[job.index] for job in stored_jobs if not directory.load_final_episode(job)]
    forecasts = []
    for cell in plan.cells:
        pending_jobs = [job for job in jobs if job.cell is cell]
        samples = [_sample_usage(plan, job) for job in pending_jobs[:1]] or [(0, 0, 0)]
        if any(samples[0]) or cell.declares_model:
            sample_count = _READER_SAMPLE_COUNT if plan.reader else _SAMPLE_COUNT
            samples += [_sample_usage(plan, job) for job in pending_jobs[1:sample_count]]
        calls, prompt, completion = (round(len(pending_jobs) * fmean(each)) for each in zip(*samples, strict=True))
        cost = prices.compute_cost(Spent(calls, prompt, completion))
        forecasts.append(Forecast(*cell.labels, len(pending_jobs), calls, prompt, completion, cost))
    return forecasts


def _sample_usage(plan: RunPlan, job: Job) -> tuple[int, int, int]:
    """Return the call count, prompt tokens and maximum completion tokens of one episode."""
    agent, uses_model = job.cell.agent, job.cell.uses_model
    shots = get_prompt_setting(agent, "shots") if uses_model else None
    sizes: list[tuple[int, int]] = []
    with enter_offline_meter(plan.model, "dry") as meter, open_collector(job, shots) as collector:
        try:
            for _ in collector.iter_steps(RandomAgent() if uses_model else make_agent(agent)):
                meter.raise_recorded_error()
                sizes += (Spent.from_call(call).charged for call in meter.pop_calls())
        except CTWMError:
            raise
        except Exception as error:
            raise CTWMError(
                f"A dry run cannot run {job.cell.memory.label} with {agent.label}, which raised {error!r}. Every "
                "reply is filler text in a dry run, so the code must allow for a reply that it cannot parse."
            ) from error
        sizes += (Spent.from_call(call).charged for call in meter.pop_calls())
        sizes += [(tokens, get_prompt_setting(agent, "max_tokens")) for tokens in collector.prompt_estimates]
    return len(sizes), sum(prompt for prompt, _ in sizes), sum(completion for _, completion in sizes)
