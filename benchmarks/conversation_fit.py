"""Fit the weights by which turns and their sentences are ranked, on the three sets without their test splits.

python -m benchmarks.conversation_fit [--write]
"""

import argparse
import json
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit

from benchmarks.conversation_sets import has_recall, list_episodes, open_conversation_sets
from ctwm_gym.envs.longmemeval.key_sentences import get_key_sentences
from ctwm_gym.memory.baselines.contextual import compute_signals
from ctwm_gym.memory.ctwm.conversation import ranking
from ctwm_gym.memory.ctwm.conversation.features import SentenceBatch, TermMatches, compute_turn_features
from ctwm_gym.memory.ctwm.conversation.history import TurnHistory, parse_date
from ctwm_gym.memory.ctwm.conversation.query import parse_query
from ctwm_gym.memory.embeddings.cache import CachedEmbedder
from ctwm_gym.memory.store import Store
from ctwm_gym.percept import Percept

EMBEDDER = "Xenova/all-MiniLM-L6-v2"
# Ridge penalties, which bound the weight of a feature that few questions have.
TURN_PENALTY, SENTENCE_PENALTY = 0.002, 0.0005


class Example(NamedTuple):
    set_name: str
    episode: str
    matches: TermMatches
    features: dict
    signals: dict
    """Contextual BM25's features."""
    is_evidence: np.ndarray
    batch: SentenceBatch | None
    """The evidence turns' sentences, where key sentences are labelled."""
    is_key: list[bool]
    similarity: dict | None = None


def read_examples(sets, *, is_test=False) -> Iterator[Example]:
    for name, env in sets.items():
        for episode in list_episodes(env, is_test=is_test):
            questions = env.load(episode)
            history = TurnHistory()
            sessions = questions[0].sessions
            store = Store()
            for number, session in enumerate(sessions):
                store.observe(None, Percept(str(number), None, facts=session.turns))
            history.extend([record.fact for record in store.entries], [record.state for record in store.entries])
            for question in filter(has_recall, questions):
                today = parse_date(question.time or sessions[-1].time)
                matches = TermMatches(history, parse_query(question.text, today, history.speakers))
                is_evidence = np.array([turn in question.evidence for turn in history.turns])
                keys = {history.turns.index(turn): parts for turn, parts in get_key_sentences(question)}
                is_key = [
                    flag
                    for index, parts in keys.items()
                    for flag in label_key_sentences(history.get_sentences(index), parts)
                ]
                batch = SentenceBatch(matches, list(keys)) if keys else None
                signals = compute_signals(store, list(store.entries.values()), question.text)
                features = compute_turn_features(matches)
                yield Example(name, episode, matches, features, signals, is_evidence, batch, is_key)


def label_key_sentences(sentences, parts):
    """Whether each of a turn's sentences overlaps a labelled part."""
    text = "".join(sentences)
    spans = [(text.index(part), text.index(part) + len(part)) for part in parts]
    starts = np.cumsum([0, *map(len, sentences)])
    return [
        any(first < start + len(sentence.rstrip()) and start < last for first, last in spans)
        for start, sentence in zip(starts, sentences, strict=False)
    ]


def stack_features(features, names):
    return np.concatenate([np.column_stack([each[name] for name in names]) for each in features])


def minimize_loss(compute_loss, names, penalty):
    def compute_penalized_loss(weights):
        value, gradient = compute_loss(weights)
        return value + penalty * weights @ weights / 2, gradient + penalty * weights

    result = minimize(compute_penalized_loss, np.zeros(len(names)), jac=True, method="L-BFGS-B", tol=1e-6)
    return dict(zip(names, result.x.round(2).tolist(), strict=True))


def fit_turns(examples, features):
    """Maximize each evidence turn's softmax probability against the non-evidence turns. Sets have equal weight.

    A question needs all of its evidence, so evidence turns do not compete with one another.
    """
    names = list(features[0])
    values, is_evidence = stack_features(features, names), np.concatenate([each.is_evidence for each in examples])
    sizes = [len(each.is_evidence) for each in examples]
    starts, example_indexes = np.cumsum([0, *sizes[:-1]]), np.repeat(np.arange(len(sizes)), sizes)
    sets, evidence_examples = Counter(each.set_name for each in examples), example_indexes[is_evidence]
    sample_weights = np.array([1 / len(sets) / sets[each.set_name] / each.is_evidence.sum() for each in examples])[
        evidence_examples
    ]

    def compute_loss(weights):
        scores = values @ weights
        odds = np.exp(scores) * ~is_evidence
        negative_totals = np.add.reduceat(odds, starts)
        deficit = np.log(negative_totals)[evidence_examples] - scores[is_evidence]
        gradient_scale = sample_weights * expit(deficit)
        gradients = odds * (np.bincount(evidence_examples, gradient_scale) / negative_totals)[example_indexes]
        gradients[is_evidence] = -gradient_scale
        return sample_weights @ np.logaddexp(0, deficit), gradients @ values

    return minimize_loss(compute_loss, names, TURN_PENALTY)


def fit_sentences(examples, features):
    """Fit a logistic model of which sentences of an evidence turn are key sentences."""
    names = list(features[0])
    values, is_key = stack_features(features, names), np.concatenate([each.is_key for each in examples])

    def compute_loss(weights):
        odds = values @ weights
        return np.mean(np.logaddexp(0, odds) - is_key * odds), (expit(odds) - is_key) @ values / len(odds)

    return minimize_loss(compute_loss, names, SENTENCE_PENALTY)


def add_similarity(examples):
    """Add the sentences' embedding similarity to each example. The current weights select what is embedded."""
    embedder = CachedEmbedder(EMBEDDER)
    return [
        each._replace(
            similarity=ranking.compute_similarity(each.matches, ranking.score_features("turn", each.features), embedder)
        )
        for each in examples
    ]


def fit_models(examples):
    """Fit the turn and sentence models, and their dense variants if the examples have similarities."""
    labelled = [each for each in examples if each.batch]
    sentence_features = [each.batch.compute_features() for each in labelled]
    weights = {
        "turn": fit_turns(examples, [each.features for each in examples]),
        "sentence": fit_sentences(labelled, sentence_features),
    }
    if examples[0].similarity:
        turn_features = [
            each.features | ranking.compute_dense_turn_features(each.matches, each.similarity) for each in examples
        ]
        with patch.dict(ranking.WEIGHTS, weights):
            sentence_features = [
                ranking.compute_dense_sentence_features(
                    each.batch, ranking.score_features("sentence", features), each.similarity
                )
                for each, features in zip(labelled, sentence_features, strict=True)
            ]
        weights["dense_turn"] = fit_turns(examples, turn_features)
        weights["dense_sentence"] = fit_sentences(labelled, sentence_features)
    return weights


def fit_contextual_bm25(examples):
    return fit_turns(examples, [each.signals for each in examples])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--write", action="store_true", help="also fit the dense models, and write weights.json")
    write = parser.parse_args().write
    with open_conversation_sets() as sets:
        examples = list(read_examples(sets))
    weights = fit_models(examples)
    if write:
        ranking.WEIGHTS.update(weights)
        weights = fit_models(add_similarity(examples))
        Path(str(ranking.WEIGHTS_FILE)).write_text(json.dumps(weights, indent=2) + "\n")
    print(json.dumps(weights, indent=2))
    print("WEIGHTS of baselines/contextual.py:", fit_contextual_bm25(examples))


if __name__ == "__main__":
    main()
