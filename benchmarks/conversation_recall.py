"""Recall against tokens on LongMemEval, LoCoMo and BEAM, in GPT-2 tokens. Nothing here is timed.

python -m benchmarks.conversation_recall [sentences] [locomo] [allocations] [ranking] [transfer] [--dense] [--folds]

The test split is scored with the shipped weights. With --folds, every question is scored by cross-validation.
"""

import argparse
from collections import defaultdict
from statistics import fmean
from unittest.mock import patch

from benchmarks.common import print_table
from benchmarks.conversation_fit import (
    EMBEDDER,
    add_similarity,
    fit_contextual_bm25,
    fit_models,
    fit_turns,
    read_examples,
)
from benchmarks.conversation_sets import list_episodes, open_conversation_sets
from ctwm_gym.agents import iter_steps
from ctwm_gym.envs.conversation import Listener
from ctwm_gym.experiments.statistics import estimate, paired_difference
from ctwm_gym.memory.baselines import contextual
from ctwm_gym.memory.ctwm.conversation.ranking import WEIGHTS
from ctwm_gym.wrappers import MemoryWrapper

BUDGETS = (125, 250, 500, 1000)
FOLDS = 5
KEY_SENTENCE_RECALL, EVIDENCE_RECALL = "key_sentence_recall", "evidence_recall"


CTWM = {"CTWM": {"policy": "ctwm"}}
TOP_K = {"TopK": {"policy": "topk"}}
DENSE = {
    "CTWM, dense": {"policy": "ctwm", "embedder": EMBEDDER},
    "TopK, dense": {"policy": "topk", "embedder": EMBEDDER},
}
RIVAL = "Contextual BM25"
BASELINES = {RIVAL: {"policy": "contextual-bm25"}, "BM25": {"policy": "bm25"}}
ALLOCATIONS = {
    "rank shares (CTWM)": {"policy": "ctwm"},
    "equal shares": {"policy": "ctwm", "allocation": "equal"},
    "pieces on their own": {"policy": "ctwm", "allocation": "pieces"},
    "greedy with a cut": {"policy": "ctwm", "allocation": "cut"},
}


def evaluate_memory(env, episodes, memory, budget):
    """Return each metric's values, keyed by question type and id."""
    wrapped = MemoryWrapper(env, budget=budget, tokenizer="gpt2", **memory)
    metrics = defaultdict(dict)
    for episode in episodes:
        for step in iter_steps(wrapped, Listener(), options={env.episode_option: episode}):
            if scores := env.suite.score_step(env, step):
                question = env.question_at(step.index)
                for metric, value in (scores | {"tokens": step.info["memory_tokens"]}).items():
                    metrics[metric][question.type, question.id] = value
    return metrics


class Evaluation:
    """Folds of conversations, each with weights that were fitted without it. By default, only the test split."""

    def __init__(self, envs, dense, is_cross_validated):
        self.envs = envs
        self.folds = [({name: list_episodes(env, is_test=True) for name, env in envs.items()}, {}, {})]
        if is_cross_validated:
            examples = [*read_examples(envs), *read_examples(envs, is_test=True)]
            examples = add_similarity(examples) if dense else examples
            self.folds = []
            for fold in range(FOLDS):
                episodes = {name: list(env.episode_ids())[fold::FOLDS] for name, env in envs.items()}
                others = [each for each in examples if each.episode not in episodes[each.set_name]]
                self.folds.append((episodes, fit_models(others), fit_contextual_bm25(others)))

    def evaluate(self, set_name, memory, budget):
        metrics = defaultdict(dict)
        for episodes, weights, rival_weights in self.folds:
            with patch.dict(WEIGHTS, weights), patch.dict(contextual.WEIGHTS, rival_weights):
                for metric, values in evaluate_memory(self.envs[set_name], episodes[set_name], memory, budget).items():
                    metrics[metric].update(values)
        return metrics

    def evaluate_budgets(self, memories, set_name="LongMemEval"):
        return {name: [self.evaluate(set_name, each, budget) for budget in BUDGETS] for name, each in memories.items()}


def format_percent(values):
    result = estimate(values.values(), successes=True)
    return f"{100 * result.mean:.1f} ({100 * result.low:.0f}-{100 * result.high:.0f})"


def format_difference(treatment, baseline):
    result = paired_difference(treatment, baseline)
    return f"{100 * result.mean:+.1f} ({100 * result.low:+.1f} to {100 * result.high:+.1f})"


def print_curves(title, results, format_cell):
    header = [title, *(f"{budget:,}" for budget in BUDGETS)]
    print_table(header, ([name, *map(format_cell, by_budget)] for name, by_budget in results.items()))


def print_differences(results, treatment, others, metric=KEY_SENTENCE_RECALL):
    pairs = {name: zip(results[treatment], results[name], strict=True) for name in others}
    print_curves(f"{treatment} minus", pairs, lambda pair: format_difference(pair[0][metric], pair[1][metric]))


def print_by_type(title, metrics):
    """`metrics` holds each memory's values."""
    kinds = sorted({kind for kind, _ in next(iter(metrics.values()))})
    rows = []
    for kind in kinds:
        parts = [[value for key, value in values.items() if key[0] == kind] for values in metrics.values()]
        rows.append([kind, len(parts[0]), *(f"{100 * fmean(part):.0f}" for part in parts)])
    print_table([title, "n", *metrics], rows)


def print_sentence_recall(folds, dense):
    results = folds.evaluate_budgets(CTWM | TOP_K | dense | BASELINES)
    print_curves(
        f"key-sentence recall, n = {len(results['CTWM'][0][KEY_SENTENCE_RECALL])}",
        results,
        lambda each: format_percent(each[KEY_SENTENCE_RECALL]),
    )
    print_differences(results, "CTWM", ["TopK", RIVAL])
    if dense:
        print_differences(results, "CTWM, dense", ["TopK, dense", "CTWM"])
    print_curves("evidence recall", results, lambda each: f"{100 * fmean(each[EVIDENCE_RECALL].values()):.1f}")
    print_by_type(
        f"at {BUDGETS[1]} tokens", {name: by_budget[1][KEY_SENTENCE_RECALL] for name, by_budget in results.items()}
    )


def print_locomo(folds, dense):
    results = folds.evaluate_budgets(CTWM | TOP_K | BASELINES, "LoCoMo")
    title = f"evidence recall, n = {len(results['CTWM'][0][EVIDENCE_RECALL])}"
    print_curves(title, results, lambda each: format_percent(each[EVIDENCE_RECALL]))
    print_differences(results, "CTWM", ["TopK", RIVAL], EVIDENCE_RECALL)


def print_allocations(folds, dense):
    results = folds.evaluate_budgets(ALLOCATIONS)
    print_differences(results, next(iter(results)), list(results)[1:])


def print_ranking(folds, dense):
    memories = TOP_K | {name: each for name, each in dense.items() if each["policy"] == "topk"} | BASELINES | CTWM
    sets = list(folds.envs)
    results = {
        name: [folds.evaluate(each, memory, 1000)[EVIDENCE_RECALL] for each in sets]
        for name, memory in memories.items()
    }
    header = [f"{name}, n = {len(values)}" for name, values in zip(sets, results["TopK"], strict=True)]
    print_table(
        ["evidence recall at 1,000", *header], ([name, *map(format_percent, row)] for name, row in results.items())
    )
    print_table(
        ["TopK minus", *sets],
        ([name, *map(format_difference, results["TopK"], results[name])] for name in BASELINES),
    )


def print_transfer(folds, dense):
    """Print TopK at 1,000 tokens on each test split, with weights that were fitted on the other two."""
    row = ["TopK, fitted on the other two sets"]
    examples = list(read_examples(folds.envs))
    for name, env in folds.envs.items():
        others = [each for each in examples if each.set_name != name]
        with patch.dict(WEIGHTS, turn=fit_turns(others, [each.features for each in others])):
            row.append(
                format_percent(
                    evaluate_memory(env, list_episodes(env, is_test=True), TOP_K["TopK"], 1000)[EVIDENCE_RECALL]
                )
            )
    print_table(["evidence recall at 1,000", *folds.envs], [row])


def main():
    tables = {
        "sentences": print_sentence_recall,
        "locomo": print_locomo,
        "allocations": print_allocations,
        "ranking": print_ranking,
        "transfer": print_transfer,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", help=f"any of {', '.join(tables)}; all by default")
    parser.add_argument("--dense", action="store_true", help=f"also rank with {EMBEDDER}")
    parser.add_argument("--folds", action="store_true", help="cross-validate on all questions")
    options = parser.parse_args()
    with open_conversation_sets() as sets:
        folds = Evaluation(sets, options.dense, options.folds)
        for name in options.tables or tables:
            print(f"\n## {name}")
            tables[name](folds, DENSE if options.dense else {})


if __name__ == "__main__":
    main()
