"""The studies that compare CTWM with baselines: in Graph World, ALFWorld and LongMemEval."""

from contextlib import closing
from dataclasses import replace
from functools import partial

from ctwm_gym.agents import Judge, ModelClient
from ctwm_gym.errors import check_count
from ctwm_gym.experiments.components import Components
from ctwm_gym.experiments.config import Spec
from ctwm_gym.experiments.episode import Episode
from ctwm_gym.experiments.frozen_replay import replay
from ctwm_gym.experiments.judging import JUDGED_ACCURACY, judge_run
from ctwm_gym.experiments.registry import MODEL_AGENT
from ctwm_gym.experiments.results import Run
from ctwm_gym.experiments.studies._findings import MAIN, Cell, Claim, Ruling
from ctwm_gym.experiments.studies._study import Analysis, Settings, StudyRuns, get_held_out_seeds, make_world_spec
from ctwm_gym.experiments.studies.rules import (
    PairedMetric,
    compute_mean,
    estimate_metric,
    make_metric_table,
    make_reduction_claim,
    require_all,
)
from ctwm_gym.meter import EpisodeMeter

LANDING_TAIL, LANDING_HEAD = "landing_tail_error_top1", "landing_head_error_top1"
LANDING_NOTE = (
    "Landing-tail and landing-head error are the measure of the authors' code at 92f7541: how often the first hint "
    "shown, whatever the action, misses on steps that land in a rare or a common state. Tail and head error are ours: "
    "how often the first hint for the action taken misses, from a rare or a common state. Their code at 39c0b80 "
    "counts from rare states too, but scores the model's own prediction."
)
_LANDING_COLUMNS = {"landing-tail error": LANDING_TAIL, "landing-head error": LANDING_HEAD}
_ERROR_COLUMNS = {"tail error": "tail_error", "head error": "head_error"}
CTWMS = ("ctwm-published", "ctmc", "ctwm")
CTWMS_NOTE = (
    "ctwm-published is the method of the authors' code at 92f7541, and ctmc that at 39c0b80, both rebuilt. ctwm is "
    "ours. All three are held to the paper's figures for CTWM. In the table, 0.932 and 0.931 are from [1], and the "
    "paper's other figures from [2]."
)
_HISTORY, _HISTORY_STEPS = "full-history", 500
_PAPER = {_HISTORY: (3601.0, 1.0), "flat": (159.9, 0.994), "graph": (170.7, 0.932)}
_PAPER |= dict.fromkeys(CTWMS, (160.7, 0.805))


def make_scale_free_spec(settings: Settings, memories: Components, **fields: int) -> Spec:
    """2,000 steps. A model gets 3 seeds, as in the authors' code at 92f7541, and a script gets 10."""
    seeds, steps = (3, 200) if settings.quick else (3 if settings.model else 10, 2000)
    return settings.spec(make_world_spec(), memories, seeds=get_held_out_seeds(seeds), steps=steps, **fields)


def make_memory_comparison_specs(settings: Settings) -> dict[str, Spec]:
    main = make_scale_free_spec(settings, ["flat", "graph", *CTWMS])
    return {
        MAIN: main,
        _HISTORY: replace(main, memories=_HISTORY, steps=min(check_count("steps", main.steps, 1), _HISTORY_STEPS)),
    }


def analyse_memory_comparison(study_runs: StudyRuns) -> Analysis:
    """CTWM against Graph Memory, Flat Retrieval and Full History, on a scale-free world of 100 states."""
    claims = [claim for name in CTWMS for claim in _make_ctwm_claims(name, study_runs)]
    flat = study_runs.pair_memories("graph", "flat", LANDING_TAIL)
    claims += [
        make_reduction_claim("graph has a lower landing-tail error than flat", "0.932 [1] against 0.994 [2]", flat),
        study_runs.make_token_claim(
            "ctwm needs a small part of Full History's prompt",
            "160.7 against 3,601 [2] (95.5% lower)",
            0.9,
            "ctwm",
            _HISTORY,
        ),
    ]
    ((prompt_header, prompt_metric),) = study_runs.prompt_column.items()
    header = ["memory", "paper's tokens", prompt_header, "paper's landing-tail"]
    paper_rows = {
        (name, tokens, compute_mean(study_runs.select(name), prompt_metric), error): study_runs.select(name)
        for name, (tokens, error) in _PAPER.items()
    }
    columns = {"memory tokens": "memory_tokens"} | _ERROR_COLUMNS
    columns |= {} if study_runs.scripted else {"model's tail error": "tail_error_agent"}
    columns |= {"true transition shown": "shown_rate", "transitions held": "transition_coverage"}
    our_rows = {(name,): study_runs.select(name) for name in _PAPER}
    tables = [
        make_metric_table("By the measure of the authors' code at 92f7541", header, paper_rows, _LANDING_COLUMNS),
        make_metric_table("By our measure", ["memory"], our_rows, columns, estimate_metric),
    ]
    budgets = ", ".join(f"{cell.memory.label} {cell.budget}" for cell in study_runs.run.plan.cells)
    return Analysis(claims, tables, [CTWMS_NOTE, LANDING_NOTE, f"Each memory has its default budget: {budgets}."])


def _make_ctwm_claims(name: str, study_runs: StudyRuns) -> list[Claim]:
    landing, head, tail, agent_tail = (
        study_runs.pair_memories(name, "graph", metric)
        for metric in (LANDING_TAIL, LANDING_HEAD, "tail_error", "tail_error_agent")
    )
    coverage = require_all(
        compute_mean(study_runs.select(name), f"{unit}_coverage") for unit in ("state", "transition")
    )
    return [
        make_reduction_claim(
            f"{name} has a lower landing-tail error than graph",
            "0.805 [2] against 0.932 [1]",
            landing,
            suffix=f"; landing-head {head.format_means()}",
        ),
        Claim(
            f"{name} lowers it by the paper's margin",
            "13.6% lower [1]",
            landing.format_with_reduction(digits=3),
            "The mean is at least 13.6% lower.",
            Ruling.of(landing.has_reduction(0.136)),
        ),
        make_reduction_claim(f"{name} has a lower tail error than graph, by our measure", "-", tail),
        make_reduction_claim(
            f"With {name} a model's own tail error, the measure of the authors' code at 39c0b80, is below graph's",
            "-",
            agent_tail,
            lacks_model=study_runs.scripted,
        ),
        study_runs.make_token_claim(
            f"{name} needs fewer prompt tokens than graph",
            "160.7 against 170.7 [2] (5.9% lower [1])",
            0.058,
            name,
            "graph",
        ),
        Claim(
            f"{name} keeps full coverage",
            "1.0 [2]",
            f"states {coverage[0]:.3f}, transitions {coverage[1]:.3f}" if coverage else "not measured",
            "At the end of every episode it holds every state and transition that it saw.",
            Ruling.of(min(coverage) == 1 if coverage else None),
        ),
    ]


_ABLATION_BUDGET = 128
"""Fits Graph Memory's complete verbose encoding."""
_ENCODINGS = ("verbose", "compact")
_PAPER_ABLATION = {"graph": (0.932, 0.931)} | dict.fromkeys(CTWMS, (0.856, 0.805))


def _make_memory_spec(name: str, encoding: str) -> dict[str, str]:
    return {"name": name, "label": f"{name} {encoding}", "encoding": encoding}


def make_ablation_specs(settings: Settings) -> dict[str, Spec]:
    memories = [_make_memory_spec(name, encoding) for name in _PAPER_ABLATION for encoding in _ENCODINGS]
    return {MAIN: make_scale_free_spec(settings, memories, budget=_ABLATION_BUDGET)}


def analyse_ablation(study_runs: StudyRuns) -> Analysis:
    """Is CTWM's gain due to its allocation, or to its compact encoding?"""
    pair = partial(study_runs.pair_memories, metric=LANDING_TAIL)
    graph = pair("graph compact", "graph verbose")
    claims = [
        study_runs.make_model_claim(
            "The encoding does not change graph's landing-tail error",
            "0.931 compact against 0.932 verbose [1]",
            graph.format_with_interval(),
            "On a model's paths, the means differ by at most 0.01.",
            abs(graph.difference.mean) <= 0.01 if graph.difference else None,
        )
    ]
    for name in CTWMS:
        labels = f"{name} compact", f"{name} verbose"
        for encoding, paper in {
            "verbose": "0.856 [2] against 0.932 [1]",
            "compact": "0.805 [2] against 0.931 [1]",
        }.items():
            claim = f"With both {encoding}, {name} has a lower landing-tail error than graph"
            claims.append(make_reduction_claim(claim, paper, pair(f"{name} {encoding}", f"graph {encoding}")))
        claim = f"Compact {name} has a lower landing-tail error than verbose"
        claims += [
            make_reduction_claim(claim, "0.805 against 0.856 [2]", pair(*labels), lacks_model=study_runs.scripted),
            study_runs.make_token_claim(
                f"Compact {name} needs fewer prompt tokens than verbose",
                "160.7 against 200.3 [2] (19.8% lower)",
                0.197,
                *labels,
            ),
            _make_replay_claim(name, study_runs),
        ]
    rows = {
        (f"{name} {encoding}", error): study_runs.select(f"{name} {encoding}")
        for name, errors in _PAPER_ABLATION.items()
        for encoding, error in zip(_ENCODINGS, errors, strict=True)
    }
    columns = study_runs.prompt_column | _LANDING_COLUMNS | _ERROR_COLUMNS
    table = make_metric_table("Allocation by encoding", ["memory", "paper's landing-tail"], rows, columns)
    notes = [CTWMS_NOTE, LANDING_NOTE, f"Every memory has {_ABLATION_BUDGET} tokens, so that verbose hints fit."]
    notes.append("ctmc holds each hint to its rank's share, so its verbose form shows fewer hints even so.")
    notes += ["The random agent reads no prompt, so the encoding cannot change its path."] * study_runs.scripted
    return Analysis(claims, [table], notes)


def _make_replay_claim(name: str, study_runs: StudyRuns) -> Claim:
    live = study_runs.select(f"{name} compact")
    differences = []
    if any(episode.finished for episode in live):
        memories = [_make_memory_spec(name, "verbose")]
        replayed = replay(study_runs.run, memories, baseline=f"{name} compact", execution=study_runs.execution)
        for encoding in _ENCODINGS:
            pair = PairedMetric(replayed.run.select(memory=f"{name} {encoding}"), live, LANDING_TAIL)
            differences += [abs(pair.treatment[seed] - pair.baseline[seed]) for seed in pair.treatment]
    return Claim(
        f"On compact {name}'s recorded paths, replay in either encoding gives the live error",
        "within 0.0004 [1]",
        f"within {max(differences):.4f}" if differences else "not measured",
        "For every seed and both encodings, the landing-tail errors differ by at most 0.0004.",
        Ruling.of(max(differences) <= 0.0004 if differences else None),
    )


_GAMES = 18


def make_alfworld_specs(settings: Settings) -> dict[str, Spec]:
    shots = range(1 if settings.quick else 4) if settings.model else ()
    agents = [{"name": MODEL_AGENT, "label": f"{count}-shot", "shots": count} for count in shots]
    return {MAIN: settings.spec("alfworld", "graph,ctwm", agents=agents, episodes=3 if settings.quick else _GAMES)}


def analyse_alfworld(study_runs: StudyRuns) -> Analysis:
    """CTWM against Graph Memory on the same ALFWorld games, with zero to three worked examples."""
    run, claims = study_runs.run, []
    for agent in dict.fromkeys(cell.agent.label for cell in run.plan.cells):
        wins = study_runs.pair_memories("ctwm", "graph", "success", agent)
        (won, graph_won), games = wins.totals, len(wins.treatment)
        claim = f"ctwm needs fewer prompt tokens than graph ({agent})"
        claims += [
            study_runs.make_token_claim(claim, "4 to 7% lower [1]; 3.9 to 6.6% [2]", 0.039, "ctwm", "graph", agent),
            study_runs.make_model_claim(
                f"A model wins as often with ctwm as with graph ({agent})",
                "0 or 1 of 18 for both [1]",
                f"{'the scripted searcher: ' * study_runs.scripted}{won:g} against {graph_won:g} of {games}",
                "It wins at most 1 game in 18 fewer, as in the paper. If it wins none with either, nothing is shown.",
                (graph_won - won) * _GAMES <= games if won or graph_won else None,
            ),
        ]
    columns = {"memory tokens": "memory_tokens", **study_runs.prompt_column, "steps": "steps", "success": "success"}
    rows = {(cell.memory.label, cell.agent.label, cell.budget): run.select(*cell.labels) for cell in run.plan.cells}
    table = make_metric_table("On the same unseen games", ["memory", "agent", "budget"], rows, columns, estimate_metric)
    return Analysis(claims, [table], [])


_NON_INFERIORITY_MARGIN = 0.05  # The largest loss that still counts as equal.
_LONGMEMEVAL_BUDGETS = {"graph": 2000, "ctwm": 1400, "topk": 1400, "bm25": 1400, "ctmc": 1400}
_NO_WORSE = (
    f"The 95% interval of the paired difference lies above -{_NON_INFERIORITY_MARGIN}; it fails if it lies below 0."
)
_LONGMEMEVAL_NOTES = [
    "Every memory can fill any budget, so ctwm is given 30% less than graph. That makes the saving by itself no "
    "finding: the test is whether recall and accuracy last.",
    "Graph Memory is term overlap here. The stronger baselines, topk and bm25, have ctwm's budget.",
    "ctmc is the method of the authors' code at 39c0b80, at ctwm's budget. With a model, the model summarises its "
    "tail, and those calls are not in the prompt tokens.",
    "Key sentences are model-labelled.",
]
_MULTI_SESSION = "multi-session"
_NO_ANSWERS = "a script answers no question"


def make_longmemeval_specs(settings: Settings) -> dict[str, Spec]:
    memories = [{"name": name, "budget": budget, "label": name} for name, budget in _LONGMEMEVAL_BUDGETS.items()]
    if settings.model:
        memories = [each | {"model_summary": True} if each["name"] == "ctmc" else each for each in memories]
    return {MAIN: settings.spec("longmemeval", memories, episodes=6 if settings.quick else None)}


def analyse_longmemeval(study_runs: StudyRuns) -> Analysis:
    """CTWM against Graph Memory on LongMemEval: fewer tokens at the same accuracy?"""
    run = study_runs.run if study_runs.scripted else _judge_main_run(study_runs)
    graph, ctwm = run.select(memory="graph"), run.select(memory="ctwm")
    accuracy = PairedMetric(ctwm, graph, JUDGED_ACCURACY)
    multi_session = PairedMetric(_select_multi_session(ctwm), graph, JUDGED_ACCURACY)
    correct_count, graph_correct_count = multi_session.totals
    multi_session_text = f"judged: {correct_count:g} against {graph_correct_count:g} of {len(multi_session.treatment)}"
    recalls = {"key-sentence recall": "key_sentence_recall", "evidence recall": "evidence_recall"}
    if not any("key_sentence_recall" in episode.metrics for episode in run.episodes):  # as in a user's own file
        del recalls["key-sentence recall"]
    recall_header, recall_metric = next(iter(recalls.items()))
    recall = PairedMetric(ctwm, graph, recall_metric)
    claims = [
        study_runs.make_token_claim(
            "ctwm needs fewer prompt tokens than graph", "24.48% lower [1]", 0.2448, "ctwm", "graph"
        ),
        study_runs.make_model_claim(
            "With those tokens a model is as accurate",
            "equal accuracy",
            _NO_ANSWERS if study_runs.scripted else f"judged: {accuracy.format_with_interval()}",
            f"{_NO_WORSE} If no answer is right with either, nothing is shown.",
            accuracy.is_non_inferior(_NON_INFERIORITY_MARGIN) if any(accuracy.totals) else None,
        ),
        Claim(
            "With those tokens ctwm shows the evidence as often, by our measure",
            "-",
            f"{recall_header} {recall.format_with_interval()}",
            _NO_WORSE,
            Ruling.of(recall.is_non_inferior(_NON_INFERIORITY_MARGIN)),
        ),
        study_runs.make_model_claim(
            "ctwm loses on multi-session questions",
            "0 against 3 of 77 [1]",
            _NO_ANSWERS if study_runs.scripted else multi_session_text,
            "Fewer of them are judged right with ctwm. If none is with either, nothing is shown.",
            correct_count < graph_correct_count if any(multi_session.totals) else None,
        ),
    ]
    columns = {
        "memory tokens": "memory_tokens",
        **study_runs.prompt_column,
        **recalls,
        "multi-session recall": _MULTI_SESSION,
    }
    notes = [*_LONGMEMEVAL_NOTES, f"Multi-session recall is {recall_header} on the multi-session questions."]
    if not study_runs.scripted:
        columns["judged accuracy"] = JUDGED_ACCURACY
        (suite,) = run.plan.suites.values()
        notes += [metric.note for metric in suite.metrics if metric.name == JUDGED_ACCURACY]
        notes.append("The official figures are judged by gpt-4o-2024-08-06.")

    def summarize(episodes: list[Episode], metric: str) -> Cell:
        if metric == _MULTI_SESSION:
            return estimate_metric(_select_multi_session(episodes), recall_metric)
        return estimate_metric(episodes, metric)

    rows = {(cell.memory.label, cell.budget): run.select(*cell.labels) for cell in run.plan.cells}
    table = make_metric_table("On the same questions", ["memory", "budget"], rows, columns, summarize)
    return Analysis(claims, [table], notes)


def _select_multi_session(episodes: list[Episode]) -> list[Episode]:
    return [episode for episode in episodes if episode.group == _MULTI_SESSION]


def _judge_main_run(study_runs: StudyRuns) -> Run:
    settings, execution = study_runs.settings, study_runs.execution
    cache_settings = execution.cache_settings(str(study_runs.run.path), study_runs.run.path)
    meter = EpisodeMeter(tracker=study_runs.tracker, **cache_settings)
    with meter, closing(ModelClient(settings.judge or settings.model or "", base_url=settings.base_url)) as client:
        return judge_run(study_runs.run, Judge(client), workers=execution.concurrency)
