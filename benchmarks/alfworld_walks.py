"""Fresh random walks on both engines, over every real game in both grammars. It stops at the first difference.

python -m benchmarks.alfworld_walks

The official engine makes this take about half an hour.
"""

from collections.abc import Iterator
from pathlib import Path

from rich.progress import track

from benchmarks.alfworld import GRAMMARS
from benchmarks.common import extract_games, print_table
from tests.envs.alfworld.differential import compare_game, make_pair

RANDOM_STEPS = 24


def compare_engines(directory: Path) -> Iterator[list[object]]:
    for grammar in GRAMMARS:
        pair = make_pair(directory / grammar)
        games = sorted((directory / grammar).rglob("game.tw-pddl"))
        states = sum(
            compare_game(pair, game, game.relative_to(directory).as_posix(), RANDOM_STEPS)
            for game in track(games, grammar, transient=True)
        )
        yield [grammar, len(games), f"{states:,}"]


if __name__ == "__main__":
    with extract_games() as games_directory:
        print_table(["grammar", "games", "states, all equal"], list(compare_engines(games_directory)))
