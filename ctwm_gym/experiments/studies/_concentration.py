"""The studies of access concentration in Graph World: by walk, retriever, topology and tau."""

import math
from collections import Counter
from itertools import pairwise
from statistics import fmean

import numpy as np

from ctwm_gym.audit import Model, TailVerdict
from ctwm_gym.envs.graph_world import FAMILIES
from ctwm_gym.experiments.components import Components
from ctwm_gym.experiments.config import Spec
from ctwm_gym.experiments.episode import Episode
from ctwm_gym.experiments.registry import MODEL_AGENT
from ctwm_gym.experiments.results import Run
from ctwm_gym.experiments.studies import _rungs, accesses
from ctwm_gym.experiments.studies._findings import MAIN, Cell, Claim, Ruling, Table
from ctwm_gym.experiments.studies._study import Analysis, Settings, StudyRuns, get_held_out_seeds, make_world_spec
from ctwm_gym.experiments.studies.rules import compute_mean, format_range, is_increasing, require_all

MODEL_NOTE = "The model walks here, in place of the paper's random agent, so the verdicts are about its walks."
_DEFINITIONS = (
    "Sigma is the standard deviation of the log counts of the most accessed 10% of records, as in the authors' code "
    "at 92f7541. The spectrum is of the audit's series, the log of each accessed record's total count, which is not "
    "that code's series."
)


def make_walk_specs(settings: Settings, memories: Components) -> dict[str, Spec]:
    """6 families x 3 sizes x 3 seeds, of 100,000 steps."""
    sizes, seeds, steps = ((50, 100), 1, 3000) if settings.quick else ((100, 500, 1000), 3, 100_000)
    worlds = [make_world_spec(family, size) for family in FAMILIES for size in sizes]
    stepwise = {"journal": False} if settings.model is None else {"budget": accesses.NONBINDING_BUDGET}
    return {MAIN: settings.spec(worlds, memories, seeds=seeds, steps=steps, **stepwise)}


def analyse_random_walk(study_runs: StudyRuns) -> Analysis:
    """Does a random walk alone give memory a power-law tail?"""
    run = accesses.measure_accesses(study_runs, audit=True)
    cells = run.episodes
    is_fitted = all(accesses.get_fit_metric(Model.POWER_LAW) in cell.metrics for cell in cells) and bool(cells)
    pass_count, log_normal_count = (_count_passes(cells, model) for model in (Model.POWER_LAW, Model.LOG_NORMAL))
    exponents = require_all(cell.metrics.get(accesses.SPECTRUM) for cell in cells)
    sigmas = [require_all(_compute_sigma(run.select(env)) for env in _list_worlds(run, family)) for family in FAMILIES]
    growth = [each[0] < each[-1] if each else None for each in sigmas]
    monotonic = [is_increasing(each) for each in sigmas]
    claims = [
        Claim(
            "A pure power law does not fit the access counts",
            "passes in 0 of 54 [1]",
            f"passes in {pass_count} of {len(cells)}" if is_fitted else "not every cell could be fitted",
            "It passes in no cell. A pass is a tail of at least 100 records with a bootstrap p of at least 0.10.",
            Ruling.of(pass_count == 0 if is_fitted else None),
        ),
        Claim(
            "The access counts are log-normal-compatible",
            "log-normal-compatible",
            _format_verdicts(cells) + f"; the log-normal's own test passes in {log_normal_count}" * is_fitted,
            "The audit says log-normal-compatible in more than half of the cells.",
            Ruling.of(_count_verdicts(cells)[TailVerdict.LOG_NORMAL] > len(cells) / 2 if is_fitted else None),
        ),
        Claim(
            "The access series is not 1/f noise",
            "spectral exponents 0.048 to 0.176 [1]",
            format_range(exponents),
            "Every exponent is below 0.5, so nearer to white noise than to 1/f.",
            Ruling.of(max(exponents) < 0.5 if exponents else None),
        ),
        Claim(
            "The top 10%'s concentration of accesses (sigma) grows with size",
            "in 5 of 6 families [1]",
            f"in {growth.count(True)} of {len(growth)} families; from each size to the next in {monotonic.count(True)}",
            "Mean sigma is higher at the largest size than at the smallest in at least 5 families.",
            Ruling.of(None if None in growth else growth.count(True) >= 5),
        ),
    ]
    header = ["world", "Gini", "sigma", "spectral exponent", "power law passes", "verdicts"]
    table = Table(
        "Accesses (writes plus reads), by world", header, [_make_world_row(run, env) for env in run.plan.cases]
    )
    return Analysis(claims, [table], [accesses.UNIT_NOTE, _DEFINITIONS, *[MODEL_NOTE] * (not study_runs.scripted)])


def _compute_sigma(episodes: list[Episode]) -> float | None:
    """The sigma of the authors' code at 92f7541, which is not the audit's. Counts come largest first."""
    counted = [counts for episode in episodes if (counts := episode.counts[accesses.UNIT])]
    return fmean(np.log(counts[: math.ceil(len(counts) / 10)]).std() for counts in counted) if counted else None


def _list_worlds(run: Run, family: str) -> list[str]:
    """Return the labels of the worlds of `family`, the smallest first."""
    return list(dict.fromkeys(cell.env.label for cell in run.plan.cells if cell.env.options["family"] == family))


def _compute_family_gini(run: Run, family: str, memory: str | None = None, agent: str | None = None) -> float | None:
    episodes = (episode for env in _list_worlds(run, family) for episode in run.select(env, memory, agent))
    return compute_mean(episodes, accesses.GINI)


def _count_passes(episodes: list[Episode], model: Model) -> int:
    return sum(bool(episode.metrics.get(accesses.get_fit_metric(model))) for episode in episodes)


def _count_verdicts(episodes: list[Episode]) -> Counter[TailVerdict]:
    return Counter(
        each for episode in episodes for each in TailVerdict if accesses.get_verdict_metric(each) in episode.metrics
    )


def _format_verdicts(episodes: list[Episode]) -> str:
    counts = _count_verdicts(episodes).most_common()
    return ", ".join(f"{count} {verdict}" for verdict, count in counts) or "no episode finished"


def _make_world_row(run: Run, env: str) -> list[Cell]:
    cells = run.select(env)
    means = [compute_mean(cells, accesses.GINI), _compute_sigma(cells), compute_mean(cells, accesses.SPECTRUM)]
    return [env, *means, f"{_count_passes(cells, Model.POWER_LAW)} of {len(cells)}", _format_verdicts(cells)]


RETRIEVER_MEMORIES = [
    {"name": "topk", "label": "no retrieval", "retriever": f"{_rungs.__name__}:NoRetrieval"},
    {"name": "topk", "label": "non-preferential", "retriever": f"{_rungs.__name__}:NonPreferential"},
    {"name": "reservoir", "label": "state-aware top-k"},
    {"name": "topk", "label": "frequency alone", "retriever": f"{_rungs.__name__}:FrequencyAlone"},
]
RETRIEVERS = [memory["label"] for memory in RETRIEVER_MEMORIES]


def analyse_retriever_ladder(study_runs: StudyRuns) -> Analysis:
    """How much of the concentration is made by the retriever, and how much by the graph?"""
    run = accesses.measure_accesses(study_runs, audit=False)
    means = require_all(_compute_family_gini(run, family, retriever) for retriever in RETRIEVERS for family in FAMILIES)
    rows: list[list[Cell]] = [
        [env, *(compute_mean(run.select(env, retriever), accesses.GINI) for retriever in RETRIEVERS)]
        for env in run.plan.cases
    ]
    notes = [
        accesses.UNIT_NOTE,
        "The rules use each family's mean over its sizes and seeds. Each rung but the first holds 200 records and "
        "reads 3. State-aware top-k evicts the least frequent, and the two controls evict at random.",
        *[MODEL_NOTE] * (not study_runs.scripted),
    ]
    table = Table("Gini of accesses (writes plus reads)", ["world", *RETRIEVERS], rows)
    return Analysis(_make_retriever_claims(means), [table], notes)


def _make_retriever_claims(means: list[float]) -> list[Claim]:
    """`means` is ordered by retriever, then by family. It is empty if any value is missing."""
    count = len(FAMILIES)
    none, uniform, top_k, frequency = (means[index * count : (index + 1) * count] for index in range(len(RETRIEVERS)))
    scale_free, symmetric = map(list(FAMILIES).index, ("scale_free", "symmetric"))

    def judge_greater(upper: list[float], lower: list[float]) -> Ruling:
        return Ruling.of(all(left > right for left, right in zip(upper, lower, strict=True)) if means else None)

    retained_ratio = uniform[scale_free] / top_k[scale_free] if means and top_k[scale_free] else None
    return [
        Claim(
            "Sorting by frequency alone concentrates accesses the most",
            "Gini 0.698 [1]",
            f"{format_range(frequency)}, mean {fmean(frequency):.3f}" if means else "not measured",
            "In every family its Gini is above that of state-aware top-k.",
            judge_greater(frequency, top_k),
        ),
        Claim(
            "Retrieval adds concentration to that of the walk",
            "state-aware top-k 0.44 to 0.63 [2]; no retrieval 0.29 to 0.35 [1]",
            f"state-aware top-k {format_range(top_k)}; no retrieval {format_range(none)}",
            "In every family the Gini of state-aware top-k is above that of no retrieval.",
            judge_greater(top_k, none),
        ),
        Claim(
            "Non-preferential retrieval keeps most of the scale-free Gini",
            "92 to 94% [1]",
            "not measured" if retained_ratio is None else f"{retained_ratio:.0%}",
            "It keeps at least 90% of the Gini of state-aware top-k.",
            Ruling.of(None if retained_ratio is None else retained_ratio >= 0.9),
        ),
        Claim(
            "Accesses concentrate even on the symmetric graph",
            "Gini 0.638 [1]",
            f"{top_k[symmetric]:.3f}" if means else "not measured",
            "The Gini of state-aware top-k there is at least 0.44, the lowest that the paper gives for that retriever.",
            Ruling.of(top_k[symmetric] >= 0.44 if means else None),
        ),
    ]


_TOPOLOGY_FAMILIES = [family for family in FAMILIES if family != "symmetric"]
_CONTROL, _SCRIPTED = "random", "goal-seeker"


def make_topology_specs(settings: Settings) -> dict[str, Spec]:
    """Every agent has the reservoir of the authors' code at 92f7541, which has no tau."""
    task, agent = ("goal", _SCRIPTED) if settings.model is None else ("explore", MODEL_AGENT)
    seeds, steps = (1, 400) if settings.quick else (3, 5000)
    worlds = [make_world_spec(family, task=task) for family in _TOPOLOGY_FAMILIES]
    grid = {"agents": [_CONTROL, agent], "budget": accesses.NONBINDING_BUDGET, "seeds": seeds, "steps": steps}
    return {MAIN: settings.spec(worlds, "reservoir", **grid)}


def analyse_topology(study_runs: StudyRuns) -> Analysis:
    """Does a model's policy give memory a truncated power law, where a random walk on the same worlds does not?"""
    run = accesses.measure_accesses(study_runs, audit=True)
    agent = _SCRIPTED if study_runs.scripted else MODEL_AGENT
    agent_description = "the scripted goal seeker" if study_runs.scripted else "the model"
    treatment, control = run.select(agent=agent), run.select(agent=_CONTROL)
    fitted = sum(accesses.get_fit_metric(Model.TRUNCATED) in each.metrics for each in treatment) > len(treatment) / 2
    truncated, control_truncated = (
        _count_verdicts(each)[TailVerdict.TRUNCATED_POWER_LAW] for each in (treatment, control)
    )
    ginis = require_all(_compute_family_gini(run, family, agent=agent) for family in _TOPOLOGY_FAMILIES)
    order = sorted(zip(ginis, _TOPOLOGY_FAMILIES, strict=False), reverse=True)
    claims = [
        study_runs.make_model_claim(
            "Under a model's policy the access counts are truncated-power-law-compatible",
            "truncated-power-law-compatible",
            f"{agent_description}: {_format_verdicts(treatment)}; the random agent: {_format_verdicts(control)}",
            "The audit says so of more than half of the model's episodes, and of more than of the random agent's.",
            truncated > max(len(treatment) / 2, control_truncated) if fitted else None,
        ),
        study_runs.make_model_claim(
            "A model's tail is strongest on scale-free graphs and weakest on uniform degree",
            "scale-free first, uniform degree last",
            f"{agent_description}: {', '.join(f'{family} {gini:.3f}' for gini, family in order) or 'not measured'}",
            "The mean Gini of the model's accesses is highest on scale_free and lowest on uniform_degree.",
            (order[0][1], order[-1][1]) == ("scale_free", "uniform_degree") if order and fitted else None,
        ),
    ]
    rows: list[list[Cell]] = []
    for cell in run.plan.cells:
        episodes = run.select(*cell.labels)
        means = [compute_mean(episodes, metric) for metric in (accesses.GINI, accesses.MAX_OVER_MEDIAN)]
        rows.append([cell.env.label, cell.agent.label, *means, _format_verdicts(episodes)])
    notes = [
        accesses.UNIT_NOTE,
        "Both agents have the same worlds, and the reservoir of the authors' code at 92f7541, so a difference is due "
        "to the policy.",
        *["The goal seeker is a script on the goal task, and says nothing of a model's policy."] * study_runs.scripted,
    ]
    header = ["world", "agent", "Gini", "max over median", "verdicts"]
    return Analysis(claims, [Table("Accesses (writes plus reads), by agent", header, rows)], notes)


_MECHANISMS = {
    "the authors' draw (92f7541)": f"reservoir,budget={accesses.NONBINDING_BUDGET},draw_tau=",
    "the authors' ctmc (39c0b80)": "ctmc,tau=",
    "our ctwm": "ctwm,tau=",
}
_DIAGNOSTICS = {"Gini": accesses.GINI, "skew": accesses.SKEW, "max over median": accesses.MAX_OVER_MEDIAN}
_EPISODE_METRICS = {"memory tokens": "memory_tokens", "tail error": "tail_error"}


def make_tau_sweep_specs(settings: Settings) -> dict[str, Spec]:
    seeds, steps = (1, 1000) if settings.quick else (3, 5000)
    memories = [f"{memory}{tau}" for memory in _MECHANISMS.values() for tau in _get_taus(settings)]
    return {MAIN: settings.spec(make_world_spec(), memories, seeds=get_held_out_seeds(seeds), steps=steps)}


def analyse_tau_sweep(study_runs: StudyRuns) -> Analysis:
    """Does tau control how concentrated the accesses are? In the code at 92f7541 and 39c0b80, and in ours."""
    audited, taus = accesses.measure_accesses(study_runs, audit=True), _get_taus(study_runs.settings)
    claims, tables = [], []
    for mechanism, memory in _MECHANISMS.items():
        curves = {
            name: [compute_mean(run.select(memory=f"{memory}{tau}"), metric) for tau in taus]
            for run, metrics in [
                (audited, _DIAGNOSTICS | {"fitted exponent": accesses.ALPHA}),
                (study_runs.run, _EPISODE_METRICS),
            ]
            for name, metric in metrics.items()
        }
        for name in _DIAGNOSTICS:
            values = require_all(curves[name])
            claims.append(
                Claim(
                    f"Under {mechanism}, the {name} of accesses rises with tau",
                    "rises monotonically",
                    _format_values(values) + _format_changes(values),
                    "The mean over seeds rises from each tau to the next.",
                    Ruling.of(is_increasing(values)),
                )
            )
        exponents = require_all(curves["fitted exponent"])
        claims.append(
            Claim(
                f"Under {mechanism}, the fitted exponent does not follow tau",
                "not monotonic",
                _format_values(exponents),
                "The mean over seeds neither rises at every step nor falls at every step.",
                Ruling.of(not (is_increasing(exponents) or is_increasing(exponents[::-1])) if exponents else None),
            )
        )
        rows: list[list[Cell]] = [list(row) for row in zip(taus, *curves.values(), strict=True)]
        tables.append(Table(f"Accesses (writes plus reads) under {mechanism}", ["tau", *curves], rows, curve=True))
    mechanisms = (
        "The authors' code at 92f7541 draws 3 of a reservoir's top 10 with weight rank^-tau. At 39c0b80 a higher tau "
        "moves tokens from the tail to the first 3 ranks. In our ctwm it lets fewer ranks into the core. A transition "
        "is shown whole or not at all, so in those two tau acts in whole ranks, and two values can give the same text."
    )
    return Analysis(claims, tables, [accesses.UNIT_NOTE, mechanisms])


def _get_taus(settings: Settings) -> tuple[float, ...]:
    return (0.25, 1.0, 2.0) if settings.quick else (0.25, 0.5, 0.75, 1.0, 1.25, 1.5, 2.0)


def _format_changes(values: list[float]) -> str:
    """Count the increases, ties and decreases between consecutive `values`."""
    changes = [after - before for before, after in pairwise(values)]
    counts = sum(each > 0 for each in changes), changes.count(0), sum(each < 0 for each in changes)
    return " (steps up {}, level {}, down {})".format(*counts) if changes else ""


def _format_values(values: list[float]) -> str:
    return ", ".join(f"{value:#.3g}".rstrip(".") for value in values) or "not measured"
