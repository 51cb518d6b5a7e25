"""Train what a memory keeps, with DAgger in NumPy, and plot the learning curve.

Each iteration plays the train tasks with the current network, asks the oracle what it would have kept, and fits the
network to all answers so far. The oracle's priority is a candidate's future reward per token, so the network learns
to predict that from features of the past alone. The best iteration on the validation tasks is saved.

    python train_retention.py --path my_logs.jsonl --budget 1024

With no path it trains on the sample log. It writes policy.json and learning_curve.png to --output-directory.
"""

from itertools import pairwise
from pathlib import Path

import gymnasium as gym
import numpy as np
import typer
from matplotlib.figure import Figure

from ctwm_gym.retention import FEATURE_NAMES, PriorityNetwork, evaluate_policy, make_reference_policy

HIDDEN_SIZE = 32
ENSEMBLE_SIZE = 3
TARGET_EXPONENT = 0.3
UPDATES_PER_ITERATION = 1200
BATCH_SIZE = 512
LEARNING_RATE = 0.005
WEIGHT_DECAY = 0.3
MAX_LOG_RATE = 7


def collect_rollouts(env, policy, oracle):
    """Play each episode with `policy`. Return its needed recall, and each candidate's features and oracle priority."""
    features, targets = [], []

    def record_step(observation):
        mask = observation["mask"] == 1
        features.append(observation["features"][mask])
        token_counts = np.exp(features[-1][:, FEATURE_NAMES.index("tokens")])
        # The exponent keeps a few cheap, imminent needs from dominating the fit. The divisor favours short segments.
        targets.append(oracle(observation)[mask] ** TARGET_EXPONENT / token_counts)
        return policy(observation)

    return evaluate_policy(env, record_step), np.concatenate(features), np.concatenate(targets)


def compute_gradients(layers, inputs, targets, sample_weights):
    """Return the gradients of the Poisson loss, whose minimum is at output = log(mean target)."""
    activations = [inputs]
    for weights, biases in layers[:-1]:
        activations.append(np.maximum(activations[-1] @ weights + biases, 0))
    log_rates = activations[-1] @ layers[-1][0] + layers[-1][1]
    errors = (np.exp(np.minimum(log_rates, MAX_LOG_RATE)) - targets[:, None]) * sample_weights[:, None]
    gradients = []
    for (weights, _), activation in zip(reversed(layers), reversed(activations), strict=True):
        gradients = [activation.T @ errors, errors.sum(axis=0), *gradients]
        errors = errors @ weights.T * (activation > 0)
    return gradients


def fit_network(features, targets, feature_names, rng):
    """Fit a new network with AdamW."""
    features = features[:, [FEATURE_NAMES.index(name) for name in feature_names]]
    mean, scale = features.mean(axis=0), features.std(axis=0) + 0.05
    inputs, targets = (features - mean) / scale, targets / max(targets.mean(), 1e-9)
    # Few candidates are ever needed, so those are sampled more often and weighted less.
    probabilities = (1 + targets.astype(float)) / (1 + targets.astype(float)).sum()
    sample_weights = (1 / (probabilities * len(targets) * BATCH_SIZE)).astype(np.float32)
    batches = rng.choice(len(targets), (UPDATES_PER_ITERATION, BATCH_SIZE), p=probabilities)

    layers = [
        (rng.standard_normal(shape, np.float32) * shape[0] ** -0.5 * (shape[1] > 1), np.zeros(shape[1], np.float32))
        for shape in pairwise([len(feature_names), HIDDEN_SIZE, 1])
    ]
    parameters = [parameter for layer in layers for parameter in layer]
    moments = [(np.zeros_like(parameter), np.zeros_like(parameter)) for parameter in parameters]
    for update, batch in enumerate(batches, 1):
        gradients = compute_gradients(layers, inputs[batch], targets[batch], sample_weights[batch])
        learning_rate = LEARNING_RATE * (1 - update / UPDATES_PER_ITERATION)
        for parameter, gradient, (first, second) in zip(parameters, gradients, moments, strict=True):
            first += 0.1 * (gradient - first)
            second += 0.01 * (gradient**2 - second)
            decay = WEIGHT_DECAY * parameter * (parameter.ndim > 1)
            parameter -= learning_rate * (first / (np.sqrt(second / (1 - 0.99**update)) + 1e-8) + decay)

    weights, biases = layers[0]  # Fold the normalization into the first layer.
    return PriorityNetwork([(weights / scale[:, None], biases - mean / scale @ weights), *layers[1:]], feature_names)


def average_networks(networks):
    """Return one wider network whose output is the mean of theirs. That lowers the variance of a fit to a small log."""
    hidden, output = zip(*(network.layers for network in networks), strict=True)
    hidden_layer = np.hstack([weights for weights, _ in hidden]), np.hstack([biases for _, biases in hidden])
    output_layer = np.vstack([weights for weights, _ in output]) / len(networks), np.zeros(1)
    return PriorityNetwork([hidden_layer, output_layer], networks[0].feature_names)


def train_network(train_env, validation_env, seed=0, iteration_count=5, feature_names=FEATURE_NAMES):
    """Return the best network on validation, and a list of `(iteration, validation recall)`."""
    rng, oracle = np.random.default_rng(seed), make_reference_policy("oracle", train_env)
    policy = make_reference_policy("random", train_env, seed)
    curve = [(0, evaluate_policy(validation_env, policy))]
    fits, networks, all_features, all_targets = [], [], [], []
    for iteration in range(1, iteration_count + 1):
        train_recall, features, targets = collect_rollouts(train_env, policy, oracle)
        all_features.append(features)
        all_targets.append(targets)
        fits.append(fit_network(np.concatenate(all_features), np.concatenate(all_targets), feature_names, rng))
        policy = average_networks(fits[-ENSEMBLE_SIZE:])
        networks.append(policy)
        curve.append((iteration, evaluate_policy(validation_env, policy)))
        print(f"iteration {iteration}: rollouts {train_recall:.1%}, validation {curve[-1][1]:.1%}", flush=True)
    return networks[np.argmax([recall for _, recall in curve[1:]])], curve


def plot_curve(curve, references, path):
    figure = Figure(figsize=(6, 4), layout="constrained")
    axes = figure.subplots()
    axes.plot(*zip(*curve, strict=True), marker="o", label="trained")
    for index, (name, recall) in enumerate(references.items(), 1):
        axes.axhline(recall, color=f"C{index}", linestyle="--", label=name)
    axes.set(xlabel="passes over the train tasks", ylabel="needed recall on validation tasks", ylim=(0, 1.02))
    axes.legend()
    figure.savefig(path)


def main(
    path: Path | None = None,
    budget: int = 256,
    seed: int = 0,
    iteration_count: int = 5,
    task_pattern: str | None = None,
    output_directory: Path = Path("runs/retention"),
):
    train_env, validation_env, test_env = (
        gym.make("CTWM-Retention-v0", path=path, budget=budget, split=split, task_pattern=task_pattern)
        for split in ("train", "validation", "test")
    )
    output_directory.mkdir(parents=True, exist_ok=True)
    network, curve = train_network(train_env, validation_env, seed, iteration_count)
    network.save(output_directory / "policy.json")
    references = {name: evaluate_policy(validation_env, name) for name in ("fifo", "ctwm", "oracle")}
    plot_curve(curve, references, output_directory / "learning_curve.png")
    for name, policy in {"trained": network, **{name: name for name in references}}.items():
        print(f"{name}: needed recall {evaluate_policy(test_env, policy):.1%} on test tasks")


if __name__ == "__main__":
    typer.run(main)
