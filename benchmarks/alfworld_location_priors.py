"""Count where each kind of object starts in the games of valid_seen. This is `Housekeeper`'s search prior.

python -m benchmarks.alfworld_location_priors > agents/scripted/location_priors.json

The floor plans of the bench's houses are held out. A count of 0 means that the receptacle can hold the object, though
no game starts with it there.
"""

import json
from collections import Counter, defaultdict
from itertools import product

from benchmarks.common import extract_games
from ctwm_gym.envs.alfworld import ALFWorldChoresEnv
from ctwm_gym.envs.alfworld.games import read_game
from ctwm_gym.envs.alfworld.scene import parse_scene

HELD_OUT_HOUSE_COUNT = 12

if __name__ == "__main__":
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    with extract_games() as directory:
        env = ALFWorldChoresEnv(data_dir=directory / "move", split="valid_seen")
        floor_plans = {
            directory / "move" / options["game"]: env.suite.get_cluster(env, options) for options in env.episodes()
        }
        held_out = list(floor_plans.values())[:HELD_OUT_HOUSE_COUNT]
        for path in (path for path, floor_plan in floor_plans.items() if floor_plan not in held_out):
            scene = parse_scene(read_game(path).pddl_problem)
            for item, receptacle in product(scene.type_by_name.keys() - scene.location.keys(), scene.location):
                is_present = item in scene.contents.get(receptacle, ())
                if is_present or scene.accepts(receptacle, item):
                    counts[item.split()[0]][receptacle.split()[0]] += is_present
    rows = [f'"{kind}": {json.dumps(receptacles, sort_keys=True)}' for kind, receptacles in sorted(counts.items())]
    print("{", ",\n".join(rows), "}", sep="\n")
