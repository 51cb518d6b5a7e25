"""`ChatMemory` and its peers on real logs: needed recall, input cost in GPT-2 tokens, and CPU time per call.

python -m benchmarks.chat --headroom-python PATH [--split test] [curve] [default]

PATH is the Python of a virtual environment with headroom-ai. `curve` compares the methods on the two coding logs, and
`default` runs `ChatMemory()` on every log.
"""

import argparse
import json
import lzma
import os
import re
import subprocess
import time
from functools import lru_cache, partial
from pathlib import Path
from statistics import fmean, median

os.environ["LANGSMITH_TRACING"] = "false"

from langchain.agents.middleware import ClearToolUsesEdit
from langchain_core.messages import convert_to_messages, convert_to_openai_messages, trim_messages
from langchain_core.messages.utils import count_tokens_approximately

from benchmarks.common import get_data_path, print_table
from ctwm_gym.chat import ChatMemory
from ctwm_gym.chat.messages import make_tool_call
from ctwm_gym.envs.logs import LogsEnv
from ctwm_gym.input_cost import InputCostMeter
from ctwm_gym.needs import NeedChecker
from ctwm_gym.tokens import make_token_counter

TARGET_BUDGETS = {"swe": 2048, "swe-long": 8192}
LOGS = (*TARGET_BUDGETS, "data-analysis", "retail", "airline", "textworld", "alfworld")
count_gpt2 = lru_cache(maxsize=2**14)(make_token_counter("gpt2"))
format_call = lru_cache(maxsize=2**12)(lambda name, arguments: str(make_tool_call(name, arguments)))


def time_call(function, messages):
    start = time.process_time()
    return function(messages), time.process_time() - start


def make_chat_memory(**options):
    return lambda: partial(time_call, ChatMemory(**options).compact)


def clear_tool_uses(messages, keep):
    converted = convert_to_messages(messages)
    ClearToolUsesEdit(trigger=0, keep=keep).apply(converted, count_tokens=count_tokens_approximately)
    return convert_to_openai_messages(converted)


def trim(messages, max_tokens):
    options = {"token_counter": count_tokens_approximately, "include_system": True, "start_on": ("human", "ai")}
    return convert_to_openai_messages(trim_messages(messages, max_tokens=max_tokens, **options))


def make_stateless(function, **options):
    return lambda: partial(time_call, partial(function, **options))


def call_headroom(process, messages):
    print(json.dumps(messages), file=process.stdin, flush=True)
    return json.loads(process.stdout.readline())


def read_episodes(log, split):
    """Yield the messages of each episode, and its steps with their needs."""
    path = get_data_path("logs", f"{log}.jsonl.xz")
    env = LogsEnv(path, split, task_pattern=r"^\w+-\d+" if log == "airline" else None)
    with lzma.open(path) as lines:
        for record in map(json.loads, lines):
            if record["id"] in env.log.names:
                yield record["messages"], env.read_episode(record["id"])


def serialize_message(message):
    """Return the text of a message and its calls, and the role and call ids that a chat template adds to it."""
    calls = message.get("tool_calls") or ()
    lines = [format_call(call["function"]["name"], call["function"]["arguments"]) for call in calls]
    ids = "".join([message.get("tool_call_id", ""), *(call["id"] for call in calls)])
    return "\n".join(filter(None, [message.get("content"), *lines])), f"\n<|{message['role']}|>{ids}\n"


def run_episode(compact, messages, episode):
    """Return whether each step's needs were shown, the cost, and the seconds of each call."""
    checker, meter, outcomes, durations = NeedChecker(), InputCostMeter(count_gpt2), [], []
    ends = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    observation_parts = episode.first_observation_parts
    for end, step in zip(ends, episode.steps, strict=True):
        output, seconds = compact(messages[:end]) if end else ([], 0.0)
        request = list(map(serialize_message, output))
        meter.add_request("".join(header + text for text, header in request))
        durations.append(seconds)
        memory = "".join(f"\n{text}" for text, header in request if "<|system|>" not in header)
        observation = "\n".join(text for _, _, text in observation_parts)
        if evidence := checker.check(observation + memory, memory, step.action, [need.text for need in step.needs]):
            outcomes.append(all(need.shown for need in evidence))
        observation_parts = step.next_observation_parts
    return outcomes, meter.total_cost, durations


def measure_methods(log, split, methods):
    """Return, by method, its recall, relative cost, highest cost of an episode, and mean and median milliseconds."""
    methods = {"full history": make_stateless(list)} | methods
    results = {name: [] for name in methods}
    for index, (messages, episode) in enumerate(read_episodes(log, split)):
        for name, make_method in methods.items():
            if index == 0:  # Imports and compilation are not timed.
                make_method()(messages)
            results[name].append(run_episode(make_method(), messages, episode))
    full_costs = [cost for _, cost, _ in results["full history"]]
    summaries = {}
    for name, episodes in results.items():
        outcomes, costs, durations = zip(*episodes, strict=True)
        milliseconds = [1000 * seconds for each in durations for seconds in each]
        summaries[name] = (
            100 * fmean(outcome for each in outcomes for outcome in each),
            sum(costs) / sum(full_costs),
            max(cost / full_cost for cost, full_cost in zip(costs, full_costs, strict=True)),
            fmean(milliseconds),
            median(milliseconds),
        )
    print(f"\n{log}: {len(full_costs)} episodes, {sum(map(len, outcomes))} steps with a need")
    return summaries


def print_summaries(summaries, reference):
    reference_time = summaries[reference][3] if reference in summaries else float("nan")
    print_table(
        ["method", "needed recall", "cost", "worst episode", "mean ms", "median ms", f"mean time / {reference}"],
        (
            [name, f"{recall:.1f}", *(f"{value:.2f}" for value in (*others, others[2] / reference_time))]
            for name, (recall, *others) in summaries.items()
        ),
    )


def print_curve(split, headroom_python, pattern):
    # -P keeps this directory's modules from shadowing those that Headroom imports.
    command = [headroom_python, "-P", Path(__file__).with_name("chat_headroom.py")]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        for log, target in TARGET_BUDGETS.items():
            methods = {f"ChatMemory {2**power}": make_chat_memory(budget=2**power) for power in range(10, 15)}
            methods |= {
                f"ChatMemory {target}, gpt2": make_chat_memory(budget=target, tokenizer="gpt2"),
                f"ChatMemory {target}, no stable prefix": make_chat_memory(budget=target, stable_prefix=False),
                **{f"ClearToolUsesEdit {keep}": make_stateless(clear_tool_uses, keep=keep) for keep in (3, 10)},
                **{f"trim_messages {size}": make_stateless(trim, max_tokens=size) for size in (2048, 8192)},
                "Headroom": lambda: partial(call_headroom, process),
            }
            methods = {name: method for name, method in methods.items() if re.search(pattern, name)}
            print_summaries(measure_methods(log, split, methods), f"ChatMemory {target}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", choices=("curve", "default"))
    parser.add_argument("--split", default="test")
    parser.add_argument("--headroom-python")
    parser.add_argument("--methods", default="", help="a regular expression that selects the rows of the curve")
    arguments = parser.parse_args()
    tables = arguments.tables or ("curve", "default")
    if "curve" in tables:
        headroom_python = arguments.headroom_python or parser.error("curve requires --headroom-python")
        print_curve(arguments.split, headroom_python, arguments.methods)
    for log in LOGS if "default" in tables else ():
        print_summaries(measure_methods(log, arguments.split, {"ChatMemory": make_chat_memory()}), "ChatMemory")


if __name__ == "__main__":
    main()
