"""Differential testing of the native engine against the official engine."""

import random

from tests.envs.alfworld.games import make_alfworld


def make_pair(data_dir):
    """Return the native and the official environment, both without a step limit."""
    return [make_alfworld(data_dir, engine=engine, max_episode_steps=-1) for engine in ("native", "textworld")]


def sample_command(rng, admissible, previous_commands):
    """Sample a command: usually an admissible one, uniformly by verb, otherwise a stale or malformed one."""
    verb = rng.choice(sorted({command.split()[0] for command in admissible}))
    command = rng.choice([command for command in admissible if command.split()[0] == verb])
    if rng.random() < 0.85:
        return command
    malformed = [f"  {command}\n", command.upper(), f"{command}.", command.replace(" ", "  "), command[:-1]]
    other_grammar = command.replace("move", "put").replace("in/on", "to")
    return rng.choice([*malformed, other_grammar, "", "help", "{o}", "é\x00", *rng.choices(previous_commands, k=8)])


def compare_game(pair, game, seed, steps):
    """Step randomly, win with the planner, then step past the win. Return the number of states compared."""
    native, official = pair
    rng = random.Random(f"{seed}")
    result = native.reset(options={"game": game})
    _assert_same(result, official.reset(options={"game": game}), game, [])
    commands, previous_commands = [], []

    def step_both(command):
        nonlocal result
        commands.append(command)
        result = native.step(command)
        _assert_same(result, official.step(command), game, commands)

    def step_randomly(count):
        for _ in range(count):
            admissible = result[-1]["admissible_actions"]
            previous_commands.extend(admissible)
            step_both(sample_command(rng, admissible, previous_commands))

    step_randomly(steps // 2)
    for command in native.unwrapped.plan() or ():
        step_both(command)
        step_randomly(rng.random() < 0.3)
    for command in native.unwrapped.plan() or ():
        step_both(command)
    step_randomly(steps - steps // 2)
    return 1 + len(commands)


def _assert_same(actual, expected, game, commands):
    if actual != expected:
        raise AssertionError(f"{game} after {commands}:\nnative:   {actual}\nofficial: {expected}")
