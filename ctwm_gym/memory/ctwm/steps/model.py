"""Two small networks that predict what the agent's next actions will need. `benchmarks.logs_fit` fits them."""

from functools import cache
from importlib.resources import files

import msgspec
import numpy as np

from ctwm_gym.memory.ctwm.steps.features import Floats

LONG_HORIZON = 8
"""The number of actions that the second prediction of each network looks ahead."""
_MIN_LOGIT = -30.0
_BLOCK_SIZE = 64
"""Rows are multiplied in blocks, since BLAS starts threads for a larger product, which costs more than it saves."""


class Network:
    """A multilayer perceptron with ReLU units and logistic outputs.

    Args:
        layers: For each layer, a row of weights for each of its units, with the bias last.
    """

    def __init__(self, layers: list[list[list[float]]]) -> None:
        self.layers = [np.array(layer, np.float32) for layer in layers]
        # An extra unit passes on the constant input, so that each bias is part of a product.
        self._hidden_weights = [
            np.vstack([layer, np.eye(layer.shape[1], dtype=np.float32)[-1]]).T.copy() for layer in self.layers[:-1]
        ]

    def predict_probabilities(self, features: Floats) -> Floats:
        """Return a column for each output, given a column for each feature."""
        row_count = len(features)
        values = np.ones((-(-row_count // _BLOCK_SIZE) * _BLOCK_SIZE, features.shape[1] + 1), np.float32)
        values[:row_count, :-1] = features
        values = values.reshape(-1, _BLOCK_SIZE, values.shape[1])
        for weights in self._hidden_weights:
            values = values @ weights
            np.maximum(values, np.zeros(values.shape[1:], np.float32), out=values)  # A scalar is not vectorized.
        logits = (values @ self.layers[-1].T).reshape(-1, len(self.layers[-1]))[:row_count]
        return np.asarray(1 / (1 + np.exp(-np.maximum(logits, _MIN_LOGIT))))


class NeedModel(msgspec.Struct):
    """The networks. Their first output is for the next action, and their second for `LONG_HORIZON` actions.

    Attributes:
        segments: Predicts that a segment is part of a passage that is copied. Its third output, that the segment
            holds a needed key, is a feature of the other network.
        keys: Predicts that a key is needed.
    """

    segments: Network
    keys: Network


@cache
def load_default_model() -> NeedModel:
    """Return the model whose weights ship with the package."""
    weights = msgspec.json.decode(files(__package__).joinpath("weights.json").read_bytes())
    return NeedModel(Network(weights["segments"]), Network(weights["keys"]))
