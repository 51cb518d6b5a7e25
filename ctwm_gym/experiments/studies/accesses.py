"""Access metrics (writes plus reads), computed from a random walk or from a journal."""

from collections import Counter
from collections.abc import Hashable, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path

from ctwm_gym.agents import Outcome, RandomAgent, iter_steps
from ctwm_gym.audit import Model, TailVerdict, audit_trace, concentration
from ctwm_gym.experiments.episode import Episode
from ctwm_gym.experiments.journal import read_journal
from ctwm_gym.experiments.plan import Job
from ctwm_gym.experiments.registry import make_env
from ctwm_gym.experiments.results import Run
from ctwm_gym.experiments.runner import execute
from ctwm_gym.experiments.studies._study import StudyRuns
from ctwm_gym.io.files import RUN_TOKEN
from ctwm_gym.memory import Budget, Pipeline, Record, make_policy
from ctwm_gym.token_cache import cache_counts
from ctwm_gym.tokens import estimate_tokens

UNIT = "accesses"
UNIT_NOTE = "The unit is a record's accesses, which are its writes plus its reads, as in the authors' code at 92f7541."
GINI, SKEW, MAX_OVER_MEDIAN = f"{UNIT}_gini", f"{UNIT}_skew", f"{UNIT}_max_over_median"
ALPHA, SPECTRUM = f"{UNIT}_alpha", f"{UNIT}_spectral_exponent"
NONBINDING_BUDGET = 64
"""Three hints always fit, so the prompt shows all that a retriever ranks."""


def get_fit_metric(model: Model) -> str:
    """The name of the metric that is 1 where this model passes its bootstrap test. Absent with too little data."""
    return f"{UNIT}_{model}_passes"


def get_verdict_metric(verdict: TailVerdict) -> str:
    """The name of the metric that is 1 where the audit gave this verdict."""
    return f"{UNIT}_{verdict}"


def trace_walk(job: Job) -> list[Record]:
    """Return the records that the job's episode would write and read, in order, without rendering."""
    policy = make_policy(job.cell.memory.name, **job.cell.memory.options)
    assert isinstance(policy, Pipeline)
    budget, seed = Budget(NONBINDING_BUDGET, cache_counts(estimate_tokens)), job.case.reset_seed
    policy.reset(seed)
    observe, rank, store = policy.observe, policy.retriever.rank, policy.store
    trace: list[Record] = []
    with RUN_TOKEN.set(job.run_token), closing(make_env(job.cell.env)) as env:
        for step in iter_steps(env, RandomAgent(), seed=seed):
            if step.index == 0:
                observe(None, step.info["percept"])
            percept = step.next_info["percept"]
            observe(step.decision.action, percept)
            trace += store.written
            trace += [candidate.record for candidate in rank(store, percept, budget)]
    return trace


def measure_accesses(study_runs: StudyRuns, *, audit: bool) -> Run:
    """Return the main run's finished episodes, with access metrics."""
    run = study_runs.run
    if not run.plan.journal:
        return run
    finished = [episode for episode in run.episodes if episode.finished]
    completed: list[Episode] = []
    tasks = [
        partial(_measure_journal, run.jobs[episode.index], run.get_journal_path(episode), audit) for episode in finished
    ]
    execute(run.plan, tasks, study_runs.execution, completed)
    return Run(run.plan, completed, None, run.spent)


def measure_walk(job: Job, audit: bool) -> Episode:
    return _measure_trace(job, trace_walk(job), audit)


def _measure_journal(job: Job, journal: Path, audit: bool) -> Episode:
    trace = [record.key for step in read_journal(journal) for record in (*step.written, *step.shown)]
    return _measure_trace(job, trace, audit)


def _measure_trace(job: Job, trace: Sequence[Hashable], audit: bool) -> Episode:
    counts = sorted(Counter(trace).values(), reverse=True)
    metrics: dict[str, float | None] = {}
    if counts:
        measured = concentration(counts)
        metrics = {GINI: measured.gini, SKEW: measured.skew, MAX_OVER_MEDIAN: measured.max_over_median}
    if audit:
        result = audit_trace(trace, unit="records")
        metrics[get_verdict_metric(result.verdict)] = 1
        metrics[SPECTRUM] = result.spectrum.exponent if result.spectrum else None
        metrics[ALPHA] = result.fits[Model.POWER_LAW].alpha if result.fits else None
        metrics |= {get_fit_metric(model): fit.passes for model, fit in result.fits.items()}
    return Episode.from_job(
        job,
        Outcome.TRUNCATED.value,
        metrics={name: float(value) for name, value in metrics.items() if value is not None},
        counts={UNIT: counts},
    )
