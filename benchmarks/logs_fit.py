"""Fit the model that ranks segments, on the train and validation tasks of the real logs.

python -m benchmarks.logs_fit    rewrites ctwm_gym/memory/ctwm/steps/weights.json
"""

import json
from collections import Counter, defaultdict
from functools import cache
from importlib.resources import files

import numpy as np

from benchmarks.logs_playback import read_episodes
from ctwm_gym.memory.ctwm.steps.features import FeatureExtractor
from ctwm_gym.memory.ctwm.steps.history import StepHistory
from ctwm_gym.memory.ctwm.steps.model import LONG_HORIZON, NeedModel, Network
from ctwm_gym.spans import join_units, split_units

LOG_WEIGHTS = {
    "retail": 1,
    "airline": 1,
    "textworld": 1,
    "alfworld": 0.3,
    "swe": 1.5,
    "swe-long": 1.5,
    "data-analysis": 1,
}
NEGATIVE_COUNT = 120
HIDDEN_SIZE = 48
NEED_EXPONENT = 0.7
"""A step is met only if all of its n needs are shown, so each has the label n ** -NEED_EXPONENT."""
PASSAGE_RADIUS = 12
WEIGHT_DECAY = 0.3
UPDATE_COUNT = 4000
BATCH_SIZE = 1024


class Labeller:
    """Finds the keys and segments of a history that hold an action's needs."""

    def __init__(self, history):
        self.history = history
        self.units = []
        self.holders = defaultdict(list)

    def index_new_segments(self):
        for index in range(len(self.units), len(self.history.segments)):
            self.units.append(join_units(split_units(self.history.get_text(index))))
            for term in set(self.units[-1].split()):
                self.holders[term].append(index)

    def find_holders(self, span):
        candidates = min((self.holders.get(term, ()) for term in span.split()), key=len)
        return [index for index in candidates if f" {span} " in self.units[index]]

    def label_needs(self, needs):
        """Return the labels of the keys, of the segments in copied passages, and of the segments that hold a key."""
        key_ids = {need: key_id for need in needs if (key_id := self.history.keys.get_id(need)) >= 0}
        keys = [need for need in needs if need in key_ids]
        # A copied line is credited to the copy that is nearest to the other needed lines, and then to the latest.
        holder_lists = [holders for need in needs if need not in key_ids and (holders := self.find_holders(need))]
        density = Counter()
        for holders in holder_lists:
            density.update(
                {index + shift for index in holders[-20:] for shift in range(-PASSAGE_RADIUS, PASSAGE_RADIUS)}
            )
        passage = {max(holders, key=lambda index: (density[index], index)) for holders in holder_lists}
        label = max(len(keys) + len(passage), 1) ** -NEED_EXPONENT
        key_holders = {}
        for holders in map(self.find_holders, keys):
            key_holders |= {index: max(label / len(holders) ** 0.5, key_holders.get(index, 0)) for index in holders}
        return {key_ids[key]: label for key in keys}, dict.fromkeys(passage, label), key_holders


def iter_examples(episode):
    """Yield, before each action with a need, the history and the labels of keys and of segments."""
    history = StepHistory()
    labeller = Labeller(history)
    observation, steps = episode
    history.append(None, observation)
    for index, (action, needs, observation) in enumerate(steps):
        if needs:
            labeller.index_new_segments()
            key_labels, segment_labels = np.zeros((len(history.keys.table), 2)), np.zeros((len(history.segments), 3))
            for offset, (_, later_needs, _) in enumerate(steps[index : index + LONG_HORIZON]):
                keys, passage, key_holders = labeller.label_needs(later_needs)
                columns = [(key_labels, 1, keys), (segment_labels, 1, passage)]
                if offset == 0:
                    columns += [(key_labels, 0, keys), (segment_labels, 0, passage), (segment_labels, 2, key_holders)]
                for labels, column, values in columns:
                    labels[list(values), column] = np.maximum(labels[list(values), column], list(values.values()))
            yield history, key_labels, segment_labels
        history.append(action, observation)


def collect_samples(episodes, segment_network=None):
    """Return features, labels and weights: of segments, or of keys if the segments' network is given."""
    generator, samples = np.random.default_rng(0), []
    for episode in episodes:
        for history, key_labels, labels in iter_examples(episode):
            extractor = FeatureExtractor(history, np.arange(len(history.segments), dtype=np.int32))
            features = extractor.segment_features
            if segment_network:
                features = extractor.compute_key_features(segment_network.predict_probabilities(features)[:, 2])
                labels = key_labels[extractor.keys]
            # Rows with no label for the next action are subsampled, and weighted to make up for it.
            rates = np.full(len(labels), min(1, NEGATIVE_COUNT / max(len(labels), 1)))
            for is_labelled, count in ((labels.any(axis=1), NEGATIVE_COUNT // 3), (labels[:, 0] > 0, NEGATIVE_COUNT)):
                rates[is_labelled] = np.maximum(rates[is_labelled], min(1, count / max(is_labelled.sum(), 1)))
            rows = generator.random(len(labels)) < rates
            samples.append((features[rows], labels[rows].astype(np.float32), 1 / rates[rows]))
    features, labels, weights = map(np.concatenate, zip(*samples, strict=True))
    return features, labels, weights / len(samples)


def fit_network(samples_by_log, seed=0):
    """Minimize the weighted cross-entropy with AdamW. A log's weight does not depend on its size."""
    features, labels, _ = map(np.concatenate, zip(*samples_by_log.values(), strict=True))
    weights = np.concatenate([LOG_WEIGHTS[log] * samples[2] for log, samples in samples_by_log.items()])
    generator = np.random.default_rng(seed)
    # Batches oversample the labelled rows, which carry most of the gradient.
    rates = weights * (0.01 + labels.max(axis=1) ** 0.5 + (labels[:, 0] > 0))
    batches = generator.choice(len(rates), (UPDATE_COUNT, BATCH_SIZE), p=rates / rates.sum())
    weights = (weights / rates).astype(np.float32)
    mean, scale = features.mean(axis=0), np.maximum(features.std(axis=0), 0.3)
    features = (features - mean) / scale
    hidden = generator.normal(0, features.shape[1] ** -0.5, (features.shape[1], HIDDEN_SIZE))
    output = generator.normal(0, 0.1, (HIDDEN_SIZE, labels.shape[1]))
    parameters = [
        array.astype(np.float32) for array in (hidden, np.zeros(HIDDEN_SIZE), output, np.full(labels.shape[1], -6))
    ]
    moments = [(np.zeros_like(array), np.zeros_like(array)) for array in parameters]
    for update, rows in enumerate(batches, 1):
        inputs = features[rows]
        activations = np.maximum(inputs @ parameters[0] + parameters[1], 0)
        logits = np.clip(activations @ parameters[2] + parameters[3], -30, 30)
        errors = (1 / (1 + np.exp(-logits)) - labels[rows]) * weights[rows, None]
        hidden_errors = (errors @ parameters[2].T) * (activations > 0)
        gradients = (inputs.T @ hidden_errors, hidden_errors.sum(axis=0), activations.T @ errors, errors.sum(axis=0))
        rate = 0.01 * (1 - update / UPDATE_COUNT) * min(1, update / 100)
        for array, gradient, (first, second) in zip(parameters, gradients, moments, strict=True):
            first += 0.1 * (gradient - first)
            second += 0.01 * (gradient**2 - second)
            array -= rate * (first / (np.sqrt(second) + 1e-8) + WEIGHT_DECAY * array * (array.ndim == 2))
    hidden = parameters[0] / scale[:, None]
    layers = [np.vstack([hidden, parameters[1] - mean @ hidden]), np.vstack(parameters[2:])]
    return Network([layer.T.round(4).tolist() for layer in layers])


def read_training_episodes(log):
    return read_episodes(log, "train") + read_episodes(log, "validation")


@cache
def collect_segment_samples(log):
    return collect_samples(read_training_episodes(log))


def fit_model(logs):
    """Return a model that is fitted on the train and validation tasks of `logs`."""
    segments = fit_network({log: collect_segment_samples(log) for log in logs})
    return NeedModel(
        segments, fit_network({log: collect_samples(read_training_episodes(log), segments) for log in logs})
    )


def write_weights():
    model = fit_model(LOG_WEIGHTS)
    networks = {"segments": model.segments, "keys": model.keys}
    weights = {
        name: [layer.astype(float).round(4).tolist() for layer in each.layers] for name, each in networks.items()
    }
    files("ctwm_gym.memory.ctwm.steps").joinpath("weights.json").write_text(
        json.dumps(weights).replace("], ", "],\n") + "\n"
    )


if __name__ == "__main__":
    write_weights()
