"""The fixed settings of each suite. No other module of `bench` knows a suite by name."""

from msgspec import Struct
from msgspec.structs import replace

VERSION = 2
"""Increment with any change to this file that can change a result."""
FIRST_SEED = 3000
"""Disjoint from the low seeds used in development."""
FEATURED_MEMORY = "ctwm"
"""It runs in every suite. The other built-in memories of a suite are its simple rivals."""


class Oracle(Struct, frozen=True):
    """The source of a suite's oracle score. By default, it is the score of Full History with no budget."""

    description: str = "Full History with no budget"
    metric: str | None = None
    """The metric that holds the oracle's score, if it is not the suite's own."""
    agent: str | None = None
    """An agent that reads hidden state, and whose score is the oracle's."""


class Setting(Struct, frozen=True, kw_only=True):
    """The configuration of one suite. Its score is the first measured metric of its `Suite`."""

    name: str
    env: str
    rivals: str
    """The built-in memories to compare with, in `--memory` syntax. None is an ablation of another."""
    budgets: tuple[int, ...]
    units: int
    """The number of seeds, or the maximum number of games or questions."""
    quick_units: int
    steps: int | None = None
    """The episode length if the units are seeds. Games and questions define their own."""
    quick_steps: int | None = None
    capacity: int | None = None
    """The maximum number of records that a memory may store."""
    min_difference: float = 0.01
    """The smallest difference in score that counts as a win or a loss."""
    download: str | None = None
    """The name of the required data set in `ctwm-gym data`."""
    has_parsed_facts: bool = False
    """Whether the environment parses its observations for the memories. Such a suite is not in the headline."""
    oracle: Oracle = Oracle()


# Graph Memory is published with k=3. With k=32 it fills each of these budgets, as the other memories do.
_GRAPH_MEMORY = "graph,k=32,encoding=compact,label=graph"
_FACT_RIVALS = "ctwm,last-seen,bm25,graph,encoding=compact,label=graph,sliding-window"
_CONVERSATION_RIVALS = "ctwm,contextual-bm25,bm25,sliding-window"
_GRAPH_WORLD = Setting(
    name="graph-world",
    env="graph-world",
    rivals=f"ctwm,last-seen,last-outcome,{_GRAPH_MEMORY}",
    budgets=(12, 16, 32, 64),
    units=8,
    quick_units=3,
    steps=2000,
    quick_steps=300,
    has_parsed_facts=True,
    oracle=Oracle("the likeliest successor under the true dynamics", metric="tail_error_truth"),
)
_LOGS = Setting(
    name="logs",
    env="logs",
    rivals="ctwm,key-value,clear-tool-results,head-and-tail,bm25,sliding-window",
    budgets=(64, 128, 256, 512),
    units=20,
    quick_units=10,
)
# The shipped weights were fitted on text from the rooms of valid_unseen. The scripted agent's prior was counted on
# valid_seen, without the floor plans of its first 12 houses.
_CHORES = Setting(
    name="alfworld-chores",
    env="alfworld-chores,split=valid_seen,facts=false",
    rivals="ctwm,last-seen,bm25,sliding-window",
    budgets=(64, 128),
    units=12,
    quick_units=2,
    download="alfworld",
)
_FITTED_LOG_BUDGETS = {
    "airline": (256, 512, 1024),
    "retail": (256, 512, 1024),
    "alfworld": (128, 256),
    "textworld": (128, 256),
    "data-analysis": (512, 2048),
    "swe": (512, 2048),
    "swe-long": (2048, 8192),
}
"""The budgets of the logs on whose train and validation tasks the shipped weights were fitted."""


def make_log_setting(name: str, fitted_log: str | None) -> Setting:
    """Return the setting for a log file. Empty `budgets` mean that they depend on the length of its episodes."""
    env = "logs,split=test" if fitted_log else "logs"
    return replace(_LOGS, name=f"logs-{name}", env=env, budgets=_FITTED_LOG_BUDGETS.get(fitted_log or "", ()), units=40)


# These sizes keep a full run within ten minutes on two cores.
SETTINGS = (
    _LOGS,
    *(
        replace(make_log_setting(name, name), env=f"logs,dataset={name},split=test", download="logs")
        for name in ("airline", "retail")
    ),
    _CHORES,
    Setting(
        name="longmemeval",
        env="longmemeval,split=test",
        rivals=_CONVERSATION_RIVALS,
        budgets=(250, 500, 1000, 2000),
        units=60,
        quick_units=6,
        download="longmemeval",
    ),
    Setting(
        name="locomo",
        env="locomo,split=test",
        rivals=_CONVERSATION_RIVALS,
        budgets=(250, 1000, 4000),
        units=5,
        quick_units=1,
        download="locomo",
    ),
    _GRAPH_WORLD,
    replace(
        _GRAPH_WORLD,
        name="graph-world-large",
        env="graph-world-large",
        budgets=(12, 16, 32),
        units=5,
        quick_units=2,
        steps=2500,
        quick_steps=700,
        capacity=500,
    ),
    Setting(
        name="graph-world-goal",
        # With stochastic dynamics, no memory reaches half of the best score within a short episode.
        env="graph-world,task=goal,dynamics=deterministic",
        rivals=f"ctwm,planner,last-outcome,{_GRAPH_MEMORY}",
        budgets=(12, 32),
        units=8,
        quick_units=3,
        steps=500,
        quick_steps=400,
        min_difference=1,
        has_parsed_facts=True,
        oracle=Oracle(
            "an agent that knows the true graph", agent="ctwm_gym.experiments.bench.oracle:ShortestPathOracle"
        ),
    ),
    replace(
        _CHORES,
        name="alfworld-chores-parsed",
        env="alfworld-chores,split=valid_seen",
        rivals=_FACT_RIVALS,
        budgets=(16, 32, 64),
        has_parsed_facts=True,
    ),
    Setting(
        name="alfworld",
        env="alfworld",
        rivals=_FACT_RIVALS,
        budgets=(32, 64),
        units=60,
        quick_units=12,
        download="alfworld",
        has_parsed_facts=True,
    ),
)
UNSCORED_ENVIRONMENTS = {
    "textworld": "It needs a model to play it. Pass the logs of a model's games with `--logs FILE`."
}
"""The built-in environments that have no setting, each with the reason."""
