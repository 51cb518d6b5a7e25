"""Ranking a history's turns for a question: a linear model, then corrections first, then duplicates merged."""

import json
from collections.abc import Hashable
from importlib.resources import files
from itertools import islice
from typing import NamedTuple

import numpy as np

from ctwm_gym.memory.ctwm.conversation import english
from ctwm_gym.memory.ctwm.conversation.features import SentenceBatch, TermMatches, compute_turn_features
from ctwm_gym.memory.ctwm.conversation.history import Features, Indexes, Mask, Scores, compute_group_max
from ctwm_gym.memory.embeddings.cache import CachedEmbedder
from ctwm_gym.memory.terms import get_terms

WEIGHTS_FILE = files(__package__) / "weights.json"
WEIGHTS: dict[str, dict[str, float]] = json.loads(WEIGHTS_FILE.read_bytes())
"""The feature weights of the four linear models, in log-odds. benchmarks/conversation_fit.py writes them."""

_LENGTH_PENALTY = 0.5  # Of two equally likely turns, the shorter ranks first.
_EXACT_RANKS = (2, 4)  # The worst ranks, from 0, of the two best exact matches. Better ranks lower recall.
_WORDS_PER_TOKEN = 0.8  # A little more than English has, so that the list is long enough.
_MIN_CANDIDATES = 24  # So that a small budget still finds turns that fit.
_MAX_WORDS_PER_TURN = 30  # A turn counts for at most about one sentence in sizing the candidate list.
_MAX_EMBEDDED_TURNS = 160  # The embedded sentences are selected from this many turns.
_MAX_EMBEDDED_SENTENCES = 200  # Embedding takes nearly all of a first question's time.
_MIN_DEVIATION = 0.05  # The minimum standard deviation of cosines. Smaller differences are noise.


class RankedTurn(NamedTuple):
    """A candidate turn."""

    turn_index: int
    score: float
    probability: float
    """The probability that this is the relevant turn. It sums to 1 over the history."""
    sentence_probabilities: list[float]
    """For each sentence, the probability that it is relevant, given that the turn is."""
    is_duplicate: bool
    """Whether it duplicates a higher-ranked turn."""


def rank_turns(matches: TermMatches, tokens: int, embedder: CachedEmbedder | None) -> list[RankedTurn]:
    """The best turns, best first: more than enough to fill `tokens`."""
    features = compute_turn_features(matches)
    scores = score_features("turn", features)
    similarity = compute_similarity(matches, scores, embedder) if embedder else None
    if similarity is not None:
        scores = score_features("dense_turn", features | compute_dense_turn_features(matches, similarity))
    values = scores - _LENGTH_PENALTY * np.log(matches.history.size)
    # The features do not describe pasted documents, so one that matches better than every other turn ranks first.
    documents = matches.history.is_document
    values[documents & (matches.passage > matches.passage[~documents].max(initial=0))] = values.max() + 1
    order, corrections = _promote_corrections(
        matches, _promote_exact_matches(matches, _argsort_descending(values).tolist())
    )

    words = np.cumsum(matches.history.words.lengths[order].clip(1, _MAX_WORDS_PER_TURN))
    candidate_count = max(int(words.searchsorted(tokens * _WORDS_PER_TOKEN)) + 1, _MIN_CANDIDATES)
    batch, merged = _merge_duplicates(matches, order, candidate_count)
    logits = score_features("sentence", batch.compute_features())
    if similarity is not None:
        logits = score_features("dense_sentence", compute_dense_sentence_features(batch, logits, similarity))
    probabilities = np.exp(-np.logaddexp(0, -logits)).tolist()
    probabilities_by_turn = {index: probabilities[span] for index, span in zip(batch.indexes, batch.spans, strict=True)}
    for index in corrections.intersection(probabilities_by_turn):
        for sentence_index in _find_revisions(matches.history.get_sentences(index)):
            probabilities_by_turn[index][sentence_index] = 1.0

    # A reordered turn takes the score of its new rank, so that scores stay in descending order.
    descending_scores, turn_probabilities = np.sort(values)[::-1].tolist(), np.sort(_softmax(scores))[::-1].tolist()
    return [
        RankedTurn(index, descending_scores[rank], turn_probabilities[rank], probabilities_by_turn[index], is_duplicate)
        for rank, (index, is_duplicate) in enumerate(merged)
    ]


def score_features(model: str, features: Features) -> Scores:
    """Return the weighted sum of `features` under one of the models in `WEIGHTS`."""
    return np.asarray(sum(WEIGHTS[model][name] * values for name, values in features.items()))


def compute_similarity(matches: TermMatches, scores: Scores, embedder: CachedEmbedder) -> dict[int, Scores]:
    """Return, for the top turns, each sentence's embedding similarity to the question.

    Only the most likely sentences are embedded, and the others get 0. Models differ in their range of cosines, so
    similarity is the z-score plus 1, clipped at 0.
    """
    batch = SentenceBatch(matches, _argsort_descending(scores)[:_MAX_EMBEDDED_TURNS].tolist())
    joint = scores[batch.indexes][batch.turn] - np.logaddexp(0, -score_features("sentence", batch.compute_features()))
    chosen = _argsort_descending(joint)[:_MAX_EMBEDDED_SENTENCES]
    cosines = embedder.compute_cosines(matches.query.text, [batch.sentences[index].strip() for index in chosen])
    similarity = np.zeros(len(joint))
    similarity[chosen] = (1 + (cosines - cosines.mean()) / max(float(cosines.std()), _MIN_DEVIATION)).clip(min=0)
    return {index: similarity[span] for index, span in zip(batch.indexes, batch.spans, strict=True)}


def compute_dense_turn_features(matches: TermMatches, similarity: dict[int, Scores]) -> Features:
    """A turn's similarity is its sentences' maximum, since a fact is often a side remark."""
    max_similarity = np.zeros(len(matches.history.turns))
    max_similarity[list(similarity)] = np.log1p([each.max() for each in similarity.values()])
    return {
        "closeness": max_similarity,
        "session_closeness": compute_group_max(max_similarity, matches.history.session),
    }


def compute_dense_sentence_features(batch: SentenceBatch, logits: Scores, similarity: dict[int, Scores]) -> Features:
    """A sentence's similarity is measured relative to the maximum in its turn."""
    own = np.zeros(len(logits))
    for index, span in zip(batch.indexes, batch.spans, strict=True):
        own[span] = similarity.get(index, 0)
    return {"constant": np.ones(len(logits)), "lexical": logits, "closeness": own - compute_group_max(own, batch.turn)}


def _promote_exact_matches(matches: TermMatches, order: list[int]) -> list[int]:
    """Promote the turns that have all of the question's subject terms in one passage, whatever their scores."""
    exact = np.flatnonzero(matches.has_whole_subject & (matches.is_target_speaker | ~matches.is_target_speaker.any()))
    for index, rank in zip(exact[_argsort_descending(matches.bm25[exact])].tolist(), _EXACT_RANKS, strict=False):
        if order.index(index) > rank:
            order.remove(index)
            order.insert(rank, index)
    return order


def _argsort_descending(scores: Scores) -> Indexes:
    """Return indexes by descending score. The later index wins a tie."""
    return np.argsort(scores, kind="stable")[::-1]


def _softmax(scores: Scores) -> Scores:
    weights = np.exp(scores - scores.max())
    return np.asarray(weights / weights.sum())


_CORRECTED_TURNS = 2  # Corrections are searched for this many top turns. A small budget shows no more.
_MAX_UPDATE_WORDS = 100  # A longer turn matches by chance, and would displace several others.
_MAX_UPDATE_CANDIDATES = 10  # Updates are searched among this many of the speaker's last turns on the subject.
_MAX_TOPIC_SENTENCES = 2  # Rare terms are taken from this many of a top turn's sentences on the subject.
_MAX_RARE_COUNT = 4  # A term with at most this many occurrences identifies a subject, like a name.


def _promote_corrections(matches: TermMatches, order: list[int]) -> tuple[list[int], set[int]]:
    """Move each turn that corrects one of the leading turns to just before it. Both stay.

    Returns:
        The new order, and the corrections.
    """
    order, corrections = order.copy(), set()
    for earlier in sorted(index for index in order[:_CORRECTED_TURNS] if matches.on_subject[index]):
        for later in sorted({*_find_retractions(matches, earlier), *_find_updates(matches, earlier)}):
            corrections.add(later)
            if order.index(later) > (rank := order.index(earlier)):
                order.remove(later)
                order.insert(rank, later)
    return order, corrections


def _find_revisions(sentences: list[str]) -> list[int]:
    """Return the indexes of the sentences that retract a statement, and of the sentences that follow them."""
    retractions = [index for index, sentence in enumerate(sentences) if english.RETRACTION.search(sentence)]
    return [each for index in retractions for each in (index, index + 1) if each < len(sentences)]


def _find_retractions(matches: TermMatches, earlier: int) -> list[int]:
    """Return the speaker's retractions that directly follow the turn `earlier` or share a rare term with it.

    They need not share a term with the question: "Scratch that, it's Thursday."
    """
    history = matches.history
    own = _get_later_turns_of_speaker(matches, earlier) & (
        history.is_concise | (history.words.lengths <= _MAX_UPDATE_WORDS)
    )
    topic_sentences = (
        each for each in history.get_sentences(earlier) if not get_terms(each).isdisjoint(matches.query.weights)
    )
    rare = {
        term
        for term in get_terms(" ".join(islice(topic_sentences, _MAX_TOPIC_SENTENCES)))
        if len(history.words.find_positions(term)) <= _MAX_RARE_COUNT
    }
    following = np.flatnonzero(own & (history.session == history.session[earlier]))[:1].tolist()
    sharing_rare_term = np.flatnonzero(own & (history.words.count_terms(rare) > 0)).tolist()

    def is_retraction(later: int) -> bool:
        turn_sentences = history.get_sentences(later)
        return any(
            later in following or rare & get_terms(turn_sentences[index]) for index in _find_revisions(turn_sentences)
        )

    return list(filter(is_retraction, {*following, *sharing_rare_term}))


def _find_updates(matches: TermMatches, earlier: int) -> list[int]:
    """Return the speaker's last turn on the subject that reports a change or matches as well in a later session."""
    history = matches.history
    if matches.query.periods:  # The question specifies a time.
        return []
    subject = set(matches.query.weights).union(*(english.HYPONYMS.get(term, ()) for term in matches.query.weights))

    # A later statement on the subject replaces a present state, but not a past event.
    is_about_present = not english.ASKS_ABOUT_THE_PAST.search(matches.query.text)

    def is_update(later: int) -> bool:
        is_later_session = history.session[later] != history.session[earlier]
        if is_about_present and is_later_session and matches.passage[later] >= matches.passage[earlier]:
            return True
        return any(
            not get_terms(sentence).isdisjoint(subject)
            and (english.CHANGE.search(sentence) or english.RETRACTION.search(sentence))
            for sentence in history.get_sentences(later)
        )

    possible = (
        _get_later_turns_of_speaker(matches, earlier)
        & matches.on_subject
        & (history.words.lengths <= _MAX_UPDATE_WORDS)
    )
    return list(islice(filter(is_update, np.flatnonzero(possible)[::-1][:_MAX_UPDATE_CANDIDATES].tolist()), 1))


def _get_later_turns_of_speaker(matches: TermMatches, earlier: int) -> Mask:
    speaker = matches.history.speaker
    return np.asarray((speaker == speaker[earlier]) & (np.arange(len(speaker)) > earlier))


_MIN_STATEMENT_BYTES = 12  # A shorter sentence, such as "Yes, I did.", depends on its context.


def get_statement_key(speaker: str | None, sentence: str, index: int) -> Hashable:
    """Return a key that is equal wherever `speaker` says `sentence`, ignoring case and whitespace."""
    words = " ".join(sentence.casefold().split()).rstrip(".!")
    return (speaker, words) if len(words.encode(errors="replace")) >= _MIN_STATEMENT_BYTES else (index, words)


def _merge_duplicates(
    matches: TermMatches, order: list[int], target_count: int
) -> tuple[SentenceBatch, list[tuple[int, bool]]]:
    """Segment turns from the front of `order` until about `target_count` are distinct.

    Two turns are duplicates if their sentences with query terms are equal. The most recent duplicate takes the best
    one's rank, unless the question names a date. The others go last or, if the question asks for a number, after
    the last turn with a query term.

    Returns:
        The segmented turns, and their indexes in the new order, each with whether it is a demoted duplicate.
    """
    size = target_count
    while True:
        batch = SentenceBatch(matches, order[:size])
        groups = _group_duplicates(matches, batch)
        if 2 * len(groups) > target_count or size >= len(order):
            break
        size *= 2
    if not matches.query.periods:
        groups = [sorted(copies, reverse=True) for copies in groups]
    distinct = [(copies[0], False) for copies in groups]
    repeats = [(index, True) for copies in groups for index in copies[1:]]
    split_index = len(distinct)
    if matches.query.answer_class == english.NUMBER:  # Each duplicate may be an occurrence to count.
        split_index = max(
            (rank for rank, (index, _) in enumerate(distinct, 1) if matches.subject_score[index]), default=split_index
        )
    return batch, distinct[:split_index] + repeats + distinct[split_index:]


def _group_duplicates(matches: TermMatches, batch: SentenceBatch) -> list[list[int]]:
    """Group the segmented turns by their sentences on the question's subject."""
    groups: dict[Hashable, list[int]] = {}
    term_scores = batch.term_scores.tolist()
    for index, span in zip(batch.indexes, batch.spans, strict=True):
        turn = matches.history.turns[index]
        on_subject = [
            sentence for sentence, score in zip(batch.sentences[span], term_scores[span], strict=True) if score
        ]
        groups.setdefault(get_statement_key(turn.speaker, " ".join(on_subject) or turn.text, index), []).append(index)
    return list(groups.values())
