"""Replay recorded trajectories under other memories, with the same metric collector as a live run."""

from collections.abc import Iterator
from contextlib import closing
from functools import partial
from itertools import batched
from pathlib import Path
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from ctwm_gym.agents.episode import RecordedAgent
from ctwm_gym.decision import Call, Decision
from ctwm_gym.errors import CTWMError, InputError
from ctwm_gym.experiments.comparison import compare, get_default_baseline, list_baseline_names
from ctwm_gym.experiments.components import Components, ComponentSpec, normalize_builtin_name
from ctwm_gym.experiments.episode import ERROR, Episode
from ctwm_gym.experiments.job import open_collector, pop_other_calls
from ctwm_gym.experiments.journal import read_decisions, read_journal, strip_memory
from ctwm_gym.experiments.model_access import enter_offline_meter
from ctwm_gym.experiments.plan import Cell, Job, SuiteSummary
from ctwm_gym.experiments.planner import parse_memories, resolve_budgets
from ctwm_gym.experiments.registry import add_import_path, get_prompt_setting, make_env
from ctwm_gym.experiments.results import Run
from ctwm_gym.experiments.runner import Execution, execute
from ctwm_gym.experiments.statistics import Difference, adjust_p_values, estimate_difference
from ctwm_gym.llm.errors import NotRecordedError, RequestError
from ctwm_gym.llm.spending import Spent
from ctwm_gym.meter import enter_run
from ctwm_gym.suite import suite_of

_NOT_RECORDED = "the run has no recorded reply to one of its requests, and a replay calls no model"


class Gap(Struct, frozen=True):
    """A memory's live difference from the baseline. Its mean is that of `retrieval` plus that of `path`."""

    env: str
    agent: str
    memory: str
    metric: str
    live: Difference
    retrieval: Difference
    """This memory minus the baseline, both on the baseline's paths."""
    path: Difference
    """This memory on its own paths, minus on the baseline's."""


class Replay(Struct, frozen=True):
    """The results of every memory on one memory's recorded trajectories."""

    run: Run
    """The replayed episodes. Rewards are those of the recorded path."""
    baseline: str
    """The label, in `run`, of the memory whose paths these are."""
    equals_live: bool
    """Whether that memory's replay gave every metric of its live run, exactly."""
    left_out: int
    """The baseline's episodes that did not finish, and so were not replayed."""
    gaps: list[Gap]
    """For each memory that also ran live."""


@enter_run()
def replay(
    run: Run,
    memories: Components | None = None,
    *,
    baseline: str | None = None,
    budget: int | None = None,
    execution: Execution | None = None,
) -> Replay:
    """Replay one memory's recorded actions under other memories. No model is called.

    A memory that calls a model gets the replies that the run or the cache holds. Its episode fails where there is none.

    Args:
        run: A run with a journal.
        memories: By default, the run's own.
        baseline: The label of the memory whose paths are taken. By default "graph", or else the first.
        budget: For every replayed memory, instead of its own.
        execution: Workers and the cache.

    Returns:
        The replayed episodes, and the gaps of the memories that also ran live.
    """
    add_import_path(str(Path.cwd()))
    execution = execution or Execution()
    baseline = get_default_baseline(list_baseline_names(run.plan.cells), baseline)
    baseline = next(cell.memory.label for cell in run.plan.cells if baseline in (cell.memory.label, cell.swept))
    paths = {_get_case_key(each): each for each in run.select(memory=baseline) if each.finished}
    if not paths:
        raise InputError(f"No episode of {baseline} has finished. Resume the run, or choose another baseline.")
    run.check_data()
    sources = [cell for cell in run.plan.cells if cell.memory.label == baseline]
    others = [_resolve_other_memories(run, source, memories, budget) for source in sources]
    is_renamed = any(memory.label == baseline for each in others for memory in each)
    baseline_label = f"{baseline} (recorded)" if is_renamed else baseline
    cells = []
    with enter_offline_meter(run.plan.model, "dry"):
        for source, each in zip(sources, others, strict=True):
            components = [replace(source.memory, label=baseline_label), *each]
            limits = resolve_budgets(components, source.env, run.plan.tokenizer)
            cells += [
                replace(source, memory=memory, budget=limit, swept=None)
                for memory, limit in zip(components, limits, strict=True)
            ]
        suites, outdated = _update_suites(run)
    plan = replace(run.plan, cells=tuple(cells), suites=suites, file_numbers=())
    live = {(each.memory, *_get_case_key(each)): each for each in run.episodes}
    cache = execution.cache_settings(run.manifest.run_id if run.path else "", run.path)
    tasks = []
    for job in plan.jobs():
        case_key = job.cell.env.label, job.cell.agent.label, job.case.unit, job.case.seed
        if path := paths.get(case_key):
            live_episode = live.get((job.cell.memory.label, *case_key), path)
            # The path has a judge's calls on these actions.
            call_sources = [path] if live_episode is path else [live_episode, path]
            calls = [replace(call, messages=()) for each in call_sources for _, call in run.other_calls(each)]
            is_baseline = job.cell.memory.label == baseline_label
            tasks.append(
                partial(_replay_episode, job, run.get_journal_path(path), is_baseline, plan.model, calls, cache)
            )
    episodes: list[Episode] = []
    execute(plan, tasks, execution, episodes)
    replayed = Run(plan, episodes, None, Spent(), is_replay=True)
    equals_live = all(
        name in outdated or each.metrics.get(name) == value
        for each in replayed.select(memory=baseline_label)
        for name, value in paths[_get_case_key(each)].metrics.items()
    )
    unfinished_count = sum(job.cell.memory.label == baseline for job in run.jobs) - len(paths)
    gaps = _compute_gaps(run, replayed, baseline, outdated)
    return Replay(replayed, baseline_label, equals_live, unfinished_count, gaps)


def _update_suites(run: Run) -> tuple[dict[str, SuiteSummary], set[str]]:
    """Return the suites with the metrics that a replay computes, and the names that `run` has in another version."""
    suites, outdated = dict(run.plan.suites), set()
    for label, spec in {cell.env.label: cell.env for cell in run.plan.cells}.items():
        with closing(make_env(spec)) as env:
            metrics = tuple(suite_of(env).metrics)
        versions = {metric.name: metric.version for metric in suites[label].metrics}
        if names := {metric.name for metric in metrics if versions.get(metric.name, metric.version) != metric.version}:
            suites[label] = replace(suites[label], metrics=metrics)
            outdated |= names
    return suites, outdated


def _resolve_other_memories(
    run: Run, source: Cell, requested: Components | None, budget: int | None
) -> list[ComponentSpec]:
    """A recorded label means that memory as it ran. Any other gets the run's budget, unless `budget` is set."""
    recorded = {cell.memory.label: cell.memory for cell in run.plan.cells if cell.env == source.env}
    selected = (
        parse_memories(requested, run.plan.budget if budget is None else budget) if requested else recorded.values()
    )
    overrides = {} if budget is None else {"budget": budget}
    memories = [
        replace(recorded_memory, options=recorded_memory.options | overrides)
        if (recorded_memory := recorded.get(each.label))
        and (each is recorded_memory or normalize_builtin_name(each.label) == each.name)
        else each
        for each in selected
    ]
    return [memory for memory in memories if not _is_same_component(memory, source.memory)]


def _replay_episode(
    job: Job, journal: Path, is_baseline: bool, model: ComponentSpec | None, calls: list[Call], cache: dict[str, Any]
) -> Episode:
    shots = get_prompt_setting(job.cell.agent, "shots") if job.cell.uses_model else 0
    try:
        with (
            enter_offline_meter(model, "replay", key=job.cache_key, recorded=calls, **cache) as meter,
            open_collector(job, shots) as collector,
        ):
            decisions = read_decisions(journal, collector.env.action_space)
            if not is_baseline:  # A model's predictions and tokens are valid only for its recorded prompts.
                decisions = (Decision(decision.action, failure=decision.failure) for decision in decisions)
            recorded = (step for step in read_journal(journal, with_memory=False) if step.decision)
            for (step, _), expected in zip(collector.iter_steps(RecordedAgent(), decisions), recorded, strict=False):
                text = strip_memory(step.observation, step.info)
                if step.reward != expected.reward or expected.observation not in (None, text):
                    raise CTWMError(
                        f"{job.cell.env.label} does not repeat step {step.index} of {journal}: it has changed."
                    )
            collector.add_calls(pop_other_calls(meter))
            return collector.build_episode()
    except NotRecordedError:
        return Episode.from_job(job, ERROR, error=_NOT_RECORDED)
    except RequestError as error:
        return Episode.from_job(job, error.reason)


def _compute_gaps(run: Run, replayed: Run, baseline: str, outdated: set[str]) -> list[Gap]:
    """Decompose the difference in each block's first agent-independent score."""
    primary_metrics = {(block.env, block.agent): block.scores[:1] for block in compare(replayed, tested=()).blocks}
    differences, keys = [], []
    for cell in replayed.plan.cells:
        env, memory, agent = cell.labels
        matches = (each.memory for each in run.plan.cells if each.env == cell.env)
        live = next((each.label for each in matches if _is_same_component(each, cell.memory)), baseline)
        for metric in primary_metrics[env, agent]:
            if live == baseline or metric.name in outdated:
                continue
            sides = run.select(env, live, agent), replayed.select(*cell.labels), run.select(env, baseline, agent)
            live_episodes, replayed_episodes, base = _filter_shared_cases(sides, metric.name)
            pairs = (live_episodes, base), (replayed_episodes, base), (live_episodes, replayed_episodes)
            differences += [estimate_difference(*pair, metric.name, successes=metric.binary) for pair in pairs]
            keys += [(env, agent, memory, metric.name)] if live_episodes else []
    adjusted = batched(adjust_p_values(list(filter(None, differences))), 3, strict=True)
    return [Gap(*key, *triple) for key, triple in zip(keys, adjusted, strict=True)]


def _filter_shared_cases(sides: tuple[list[Episode], ...], metric: str) -> Iterator[list[Episode]]:
    """Keep the cases that all sides finished, since the decomposition holds only over the same cases."""
    keys = ({_get_case_key(each) for each in side if each.finished and metric in each.metrics} for side in sides)
    shared = set.intersection(*keys)
    return ([each for each in side if _get_case_key(each) in shared] for side in sides)


def _get_case_key(episode: Episode) -> tuple[str, str, str, int]:
    return episode.env, episode.agent, episode.unit, episode.seed


def _is_same_component(first: ComponentSpec, second: ComponentSpec) -> bool:
    return (first.name, first.options) == (second.name, second.options)
