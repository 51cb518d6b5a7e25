"""The table of studies, and the functions that run or forecast one."""

import os
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from ctwm_gym.errors import InputError, check_choice
from ctwm_gym.experiments.comparison import compare
from ctwm_gym.experiments.components import normalize_builtin_name
from ctwm_gym.experiments.forecast import Forecast, dry_run
from ctwm_gym.experiments.results import Run
from ctwm_gym.experiments.runner import Execution, RunStoppedError, run_jobs
from ctwm_gym.experiments.storage import RunDirectory
from ctwm_gym.experiments.studies import _comparisons, _concentration, _model_traces
from ctwm_gym.experiments.studies._findings import FILE, FORMAT, Findings, is_study_folder
from ctwm_gym.experiments.studies._study import Settings, Study, StudyRuns
from ctwm_gym.experiments.studies.accesses import measure_walk
from ctwm_gym.experiments.studies.rules import SOURCES_NOTE
from ctwm_gym.experiments.tables import format_block_warnings
from ctwm_gym.io import stored
from ctwm_gym.llm.spending import Cap, Spent, UsageTracker, read_spending

STUDIES: dict[str, Study] = {
    "random-walk": Study(
        "The tail of memory accesses under a random walk",
        partial(_concentration.make_walk_specs, memories="reservoir"),
        _concentration.analyse_random_walk,
        measure_scripted=partial(measure_walk, audit=True),
    ),
    "retriever-ladder": Study(
        "What each part of a retriever adds to the concentration of accesses",
        partial(_concentration.make_walk_specs, memories=_concentration.RETRIEVER_MEMORIES),
        _concentration.analyse_retriever_ladder,
        measure_scripted=partial(measure_walk, audit=False),
    ),
    "topology": Study(
        "The tail of memory accesses under a policy, by topology",
        _concentration.make_topology_specs,
        _concentration.analyse_topology,
    ),
    "memory-comparison": Study(
        "Memories compared on a scale-free world",
        _comparisons.make_memory_comparison_specs,
        _comparisons.analyse_memory_comparison,
    ),
    "ablation": Study("Allocation against encoding", _comparisons.make_ablation_specs, _comparisons.analyse_ablation),
    "tau-sweep": Study(
        "The concentration of accesses against tau",
        _concentration.make_tau_sweep_specs,
        _concentration.analyse_tau_sweep,
    ),
    "alfworld": Study(
        "Tokens and success on ALFWorld",
        _comparisons.make_alfworld_specs,
        _comparisons.analyse_alfworld,
        accepted_options=("steps", "episodes", "data"),
    ),
    "longmemeval": Study(
        "Tokens and accuracy on LongMemEval",
        _comparisons.make_longmemeval_specs,
        _comparisons.analyse_longmemeval,
        accepted_options=("episodes", "data", "judge"),
    ),
    "model-traces": Study(
        "The concentration of memory accesses in models' logs",
        _model_traces.make_model_traces_specs,
        _model_traces.analyse_model_traces,
        accepted_options=("episodes", "data"),
    ),
}


def run_study(
    name: str,
    settings: Settings | None = None,
    out: str | os.PathLike[str] | None = None,
    execution: Execution | None = None,
) -> Findings:
    """Run a study and judge its claims. `out` stores its runs and its findings, and the same call resumes it.

    The cap covers all of the study's calls. A stop raises `RunStoppedError`, and no claim is judged.
    """
    name, settings, execution = normalize_builtin_name(name), settings or Settings(), execution or Execution()
    study = _validate_study(name, settings, out)
    runs: dict[str, Run] = {}
    # Some analyses read the journal, so there is always an output directory.
    with TemporaryDirectory() if out is None else nullcontext(out) as output_directory:
        directory = Path(output_directory).expanduser()
        measure = study.measure_scripted if settings.model is None else None
        specs = study.sweep(settings)
        analysis_log = directory / "spending.jsonl"
        usage_logs = {analysis_log, *(RunDirectory(directory / key).spending_file for key in specs)}
        for key, spec in specs.items():
            cap = _subtract_spending(execution.cap, usage_logs - {RunDirectory(directory / key).spending_file})
            try:
                runs[key] = run_jobs(spec, directory / key, replace(execution, cap=cap), measure)
            except RunStoppedError as stop:
                if out is None and isinstance(cause := stop.__cause__, Exception):
                    unsaved_run = Run(stop.run.plan, stop.run.episodes, None, stop.run.spent)
                    raise RunStoppedError(cause, unsaved_run) from cause
                raise
            runs[key].check_errors()
        tracker = UsageTracker(_subtract_spending(execution.cap, usage_logs - {analysis_log}), analysis_log)
        analysis = study.analyse(StudyRuns(settings, runs, execution, tracker))
        findings = Findings(
            format=FORMAT,
            study=name,
            title=study.title,
            setup=[_describe_run(run) for run in runs.values()],
            model=settings.model,
            paper_size=settings.paper_size,
            claims=analysis.claims,
            tables=analysis.tables,
            notes=[*analysis.notes, SOURCES_NOTE, *_iter_warnings(runs.values())],
            runs=list(runs),
            spent=sum((run.spent for run in runs.values()), Spent()) + tracker.spent,
        )
        stored.write_json(directory / FILE, findings)
    return findings


def forecast_study(
    name: str,
    settings: Settings | None = None,
    out: str | os.PathLike[str] | None = None,
    price: tuple[float, ...] | None = None,
) -> list[Forecast]:
    """`dry_run` for each of a study's runs. Judge calls, one per answer, are excluded."""
    settings = settings or Settings()
    specs = _validate_study(normalize_builtin_name(name), settings, out).sweep(settings)
    return [each for key, spec in specs.items() for each in dry_run(spec, Path(out, key) if out else None, price)]


def _validate_study(name: str, settings: Settings, out: str | os.PathLike[str] | None) -> Study:
    study = STUDIES[check_choice("study", name, STUDIES)]
    for option in ("steps", "episodes", "data", "judge"):
        if getattr(settings, option) is not None and option not in study.accepted_options:
            raise InputError(f"The {name} study does not accept {option}={getattr(settings, option)!r}. Omit it.")
    if settings.model is None and (settings.base_url or settings.judge):
        raise InputError("base_url and judge require a model. Pass --model NAME, or omit them.")
    if out is not None and any(Path(out).expanduser().glob("[!.]*")) and not is_study_folder(out):
        raise InputError(f"Output directory {out} is not empty and contains no study. Choose another.")
    return study


def _subtract_spending(cap: Cap, usage_logs: set[Path]) -> Cap:
    """Return `cap` minus the usage in `usage_logs`, which includes that of earlier invocations."""
    spent = sum(map(read_spending, usage_logs), Spent())
    tokens = None if cap.tokens is None else max(cap.tokens - sum(spent.charged), 0)
    cost = None if cap.cost is None else max(cap.cost - (cap.compute_cost(spent) or 0), 0)
    return Cap(tokens, cost, cap.price)


def _describe_run(run: Run) -> str:
    cells = run.plan.cells
    envs, memories = (list(dict.fromkeys(cell.labels[axis] for cell in cells)) for axis in range(2))
    models = {cell.agent.label: cell.agent.options.get("model") for cell in cells}
    agents = [f"{label} ({f'model {model}' if model else 'scripted, no model'})" for label, model in models.items()]
    cases = run.plan.cases[envs[0]]
    limit = cells[0].env.options.get("max_episode_steps")
    return (
        f"{envs[0] if len(envs) == 1 else f'{len(envs)} worlds'} x "
        f"{memories[0] if len(memories) == 1 else f'{len(memories)} memories'} x "
        f"{len(cases)} {'episode' if cases[0].options else 'seed'}{'s' * (len(cases) > 1)}"
        f"{f', up to {limit:,} steps' if limit else ''}. Agent{'s' * (len(agents) > 1)}: {', '.join(agents)}."
    )


def _iter_warnings(runs: Iterable[Run]) -> Iterator[str]:
    for block in (block for run in runs for block in compare(run, tested=()).blocks):
        yield from (f"{block.env}, {block.agent}, {problem}." for problem in format_block_warnings(block))
