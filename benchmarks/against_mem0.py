"""CTWM against mem0 with infer=False and the same embedder, on LoCoMo's test split.

python -m benchmarks.against_mem0
"""

import tempfile
import time
from pathlib import Path
from statistics import fmean

from bm25s.stopwords import STOPWORDS_EN_PLUS

from benchmarks.common import print_table
from benchmarks.conversation_fit import EMBEDDER
from benchmarks.conversation_recall import EVIDENCE_RECALL, evaluate_memory, format_difference, format_percent
from benchmarks.conversation_sets import list_episodes, open_conversation_sets
from ctwm_gym.envs.locomo import LoCoMoEnv
from ctwm_gym.memory import make_policy
from ctwm_gym.memory.embeddings.onnx import OnnxEmbedder
from ctwm_gym.tokens import make_token_counter

BUDGETS = (1000, 250)
"""The first is timed, with no vector known beforehand."""
CTWM_LABEL, MEM0_LABEL = "CTWM, same embedder", "mem0"
ANSWER_SHOWN = "answer_shown"


class AnswerShownSuite(type(LoCoMoEnv.suite)):
    """Evidence recall credits only whole turns. This also credits a part of a turn that holds the answer."""

    def score_memory(self, question, info):
        scores, answer = super().score_memory(question, info), question.answer.lower()
        if answer_turns := {turn for turn in question.evidence if answer in turn.text.lower()}:
            shown = (each.excerpt or each.fact.text for each in info["memory_shown"] if each.fact in answer_turns)
            scores[ANSWER_SHOWN] = float(any(answer in text.lower() for text in shown))
        return scores


def memoize_embedder(embedder):
    """Wrap `embedder` in an initially empty in-memory cache."""
    cache = {}

    def embed(texts):
        uncached = [text for text in texts if text not in cache]
        cache.update(zip(uncached, embedder(uncached), strict=True))
        return [cache[text] for text in texts]

    return embed


def make_memories(directory):
    embedder = OnnxEmbedder(EMBEDDER)
    Path(directory, "english.txt").write_text("\n".join(STOPWORDS_EN_PLUS))  # All that fastembed's BM25 reads.
    mem0 = {"policy": "mem0", "infer": False}
    return {
        CTWM_LABEL: {"policy": "ctwm", "embedder": memoize_embedder(embedder)},
        "TopK, same embedder": {"policy": "topk", "embedder": memoize_embedder(embedder)},
        "CTWM, no embedder": {"policy": "ctwm"},
        MEM0_LABEL: mem0 | {"embedder": memoize_embedder(embedder)},
        "mem0 with keywords": mem0 | {"embedder": memoize_embedder(embedder), "keywords": directory},
    }


def main():
    results, seconds = {}, {}
    make_token_counter("gpt2")
    with open_conversation_sets() as sets, tempfile.TemporaryDirectory() as directory:
        locomo = sets["LoCoMo"]
        episodes = list_episodes(locomo, is_test=True)
        locomo.suite = AnswerShownSuite()
        for name, memory in make_memories(directory).items():
            make_policy(**memory).close()  # Imports are not timed.
            start = time.process_time()
            first = evaluate_memory(locomo, episodes, memory, BUDGETS[0])
            seconds[name] = time.process_time() - start
            results[name] = [first, *(evaluate_memory(locomo, episodes, memory, each) for each in BUDGETS[1:])]

    budgets = [f"{budget:,} tokens" for budget in BUDGETS]
    for metric in (EVIDENCE_RECALL, ANSWER_SHOWN):
        values = {name: [each[metric] for each in by_budget] for name, by_budget in results.items()}
        title = f"{metric}, n = {len(values[CTWM_LABEL][0])}"
        print_table([title, *budgets], ([name, *map(format_percent, row)] for name, row in values.items()))
        differences = (
            [name, *map(format_difference, values[CTWM_LABEL], row)]
            for name, row in values.items()
            if name != CTWM_LABEL
        )
        print_table([f"{CTWM_LABEL} minus", *budgets], differences)
    tokens_used = ([name, *(f"{fmean(each['tokens'].values()):,.0f}" for each in row)] for name, row in results.items())
    print_table(["tokens used", *budgets], tokens_used)
    print_table(
        ["CPU time", f"over {MEM0_LABEL}'s"],
        ([name, f"{seconds[name] / seconds[MEM0_LABEL]:.2f}"] for name in seconds),
    )


if __name__ == "__main__":
    main()
