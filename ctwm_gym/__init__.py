"""Compare the memory policies of language agents. Importing this registers the environments."""

from pathlib import Path

from gymnasium import register

# In a checkout, envs, wrappers and agents are links to the top-level directories. Git without symlinks, the default
# on Windows, checks them out as plain files, so the repository root is then added to the package path.
if Path(__file__).with_name("envs").is_file():
    __path__.append(str(Path(__file__).parents[1]))

ENVIRONMENTS: dict[str, str] = {}
"""The Gymnasium id of each built-in environment, by the short name that `--env` takes."""

# The tests run check_env. Gymnasium's passive checker is disabled: it stays broken after a first reset raises.
for _short_name, _name, _entry, _steps in (
    ("graph-world", "GraphWorld", "graph_world:GraphWorldEnv", 2000),
    ("graph-world-large", "GraphWorldLarge", "graph_world:LargeGraphWorldEnv", 10_000),
    ("alfworld", "ALFWorld", "alfworld:ALFWorldEnv", 50),
    ("alfworld-chores", "ALFWorldChores", "alfworld:ALFWorldChoresEnv", None),
    ("longmemeval", "LongMemEval", "longmemeval:LongMemEvalEnv", None),
    ("locomo", "LoCoMo", "locomo:LoCoMoEnv", None),
    ("textworld", "TextWorld", "textworld:TextWorldEnv", 100),
    ("logs", "Logs", "logs:LogsEnv", None),
):
    ENVIRONMENTS[_short_name] = _id = f"CTWM-{_name}-v0"
    register(_id, f"ctwm_gym.envs.{_entry}", max_episode_steps=_steps, disable_env_checker=True)

# Their action is the memory edit, so they take no memory wrapper and `--env` does not list them.
register("CTWM-Retention-v0", "ctwm_gym.retention:RetentionEnv", disable_env_checker=True)
register("CTWM-RetentionText-v0", "ctwm_gym.retention:RetentionTextEnv", disable_env_checker=True)
