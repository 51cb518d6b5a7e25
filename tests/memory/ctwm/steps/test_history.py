"""The reusable parts: the history, its features, the selections and the renderer."""

import gc
import json
import pickle
import random
import re
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ctwm_gym.memory.ctwm.steps.features import SEGMENT_FEATURE_NAMES, compute_features
from ctwm_gym.memory.ctwm.steps.history import StepHistory
from ctwm_gym.memory.ctwm.steps.pool import POOL_SIZE, CandidatePool
from ctwm_gym.memory.ctwm.steps.segmentation import split_text
from ctwm_gym.memory.ctwm.steps.selection import select_in_order, select_segments
from ctwm_gym.memory.ctwm.steps.utility import compute_utilities
from ctwm_gym.tokens import estimate_tokens
from ctwm_gym.wrappers import CTWMMemory, MemoryWrapper
from tests.memory.ctwm.steps.episodes import PlaybackEnv, get_context, make_call, make_steps

FRAGMENTS = [
    '{"a":',
    "[",
    "]",
    "}",
    '"',
    "'",
    ",",
    ", ",
    "\n",
    "\r\n",
    ". A",
    "\\n",
    "\\",
    "x" * 50,
    "1,000",
    "。",
    "(",
    "\n  - ",
]


def make_history(steps):
    history = StepHistory()
    history.append(None, "Fix the parser.")
    for action, observation in steps:
        history.append(action, observation)
    return history, np.arange(len(history.segments), dtype=np.int32)


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.lists(st.sampled_from(FRAGMENTS), max_size=60).map("".join), st.sampled_from([1, 12]))
def test_spans_cover_any_text_and_parents_precede_them(fragment, repeat_count):
    text = fragment * repeat_count
    spans = split_text(text)
    ends = [span.end for span in spans]
    assert ends == sorted(set(ends))
    assert ends[-1] == len(text)
    assert all(span.parent < index for index, span in enumerate(spans))


@pytest.mark.parametrize("seed", range(6))
def test_any_set_of_segments_is_rendered_with_its_calls(seed):
    history, indices = make_history(make_steps(seed))
    chosen = random.Random(seed).sample(indices[1:].tolist(), 8)
    texts = history.render_steps(chosen, is_last_current=False)
    for index in chosen:
        step_index = history.segments["step"][index]
        assert history.get_text(index).rstrip("\n") in texts[step_index]
        assert texts[step_index].startswith(f'> read({{"key":"t{step_index - 1}"}})\n')


@pytest.mark.parametrize("seed", range(6))
def test_selections_are_closed_and_close_to_the_budget(seed):
    history, indices = make_history(make_steps(seed, 10))
    by_utility = select_segments(history, compute_utilities(history, indices, long_horizon=True), 600)
    for selected in (by_utility, select_in_order(history, indices[::-1], 600)):
        assert history.add_parents(selected).tolist() == sorted(selected)
        assert 480 < estimate_tokens(history.render(selected, is_last_current=False)) < 660


def test_features_are_finite_named_and_survive_pickling():
    history, indices = make_history([*make_steps(0), ("", "")])
    features = compute_features(history, indices)
    assert features.shape == (len(indices), len(SEGMENT_FEATURE_NAMES))
    assert np.isfinite(features).all()
    assert np.array_equal(features, compute_features(pickle.loads(pickle.dumps(history)), indices))


def test_pool_is_bounded_and_retrieves_what_a_step_mentions():
    history, _ = make_history([])
    pool = CandidatePool(history)
    pool.update()
    for page in range(12):
        history.append(
            f"read {page}", "\n".join(f"Row r{page}x{row} {'is shipped and paid ' * 5}" for row in range(400))
        )
        pool.update()
    candidates = pool.get_candidates(100)
    assert len(candidates) < 2 * POOL_SIZE
    pruned = np.setdiff1d(np.arange(100, 2000), candidates)[0]
    history.append("look", f"See {history.get_text(pruned).split()[1]}.")
    pool.update()
    assert pruned in pool.get_candidates(100)


def test_higher_tau_shows_fewer_steps():
    steps = [(f"ask {index}", f"Ticket Q{index}71 is open.") for index in range(80)]
    counts = [get_context(steps, 400, tau=tau).count("\n> ") for tau in (0.5, 2, 4)]
    assert counts[0] > counts[1] > counts[2]


def test_one_off_code_outlasts_routine_steps():
    routine = [(f"walk {index}", f"You are in corridor {index % 50}. All is quiet.") for index in range(150)]
    assert "7Q41" in get_context([("read note", "The gate code is 7Q41."), *routine], 128)


@pytest.mark.parametrize("memory", ["ctwm", "sliding-window", "bm25", "graph"])
def test_closed_environment_frees_its_text(memory):
    def play(tag):
        pages = [" ".join(f"Order {tag}{page}x{row} is late." for row in range(1500)) for page in range(6)]
        with MemoryWrapper(PlaybackEnv(["Hello.", *pages]), memory, budget=128) as env:
            env.reset(seed=0)
            for page in range(6):
                env.step(f"read {page}")

    play("a")  # Loads the compiled kernels.
    tracemalloc.start()
    play("b")
    gc.collect()
    retained_bytes = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert retained_bytes < 50_000


def test_saved_memory_continues_with_the_same_text(tmp_path):
    steps = make_steps(1, 8)
    contexts = []
    for reloads in (False, True):
        env = CTWMMemory(PlaybackEnv(["Fix the parser.", *(result for _, result in steps)]), budget=300, capacity=5)
        env.reset(seed=0)
        for index, (action, _) in enumerate(steps):
            if reloads and index == 6:
                env.save(tmp_path / "memory.json")
                env.load(tmp_path / "memory.json")
            context = env.step(action)[4]["memory_context"]
        contexts.append(context)
    assert contexts[0] == contexts[1]
    assert "t0x" not in contexts[0]


def test_command_without_its_result_is_named_in_the_summary():
    filler = "The corridor is long and quiet, and nothing of any interest has happened here for a great many years now"
    keys = [f"key{index}9" for index in range(12)]
    steps = [("look", " ".join(f"{filler} but for {key}." for key in keys))]
    steps += [(f"take {key}", f"{filler} {'indeed ' * index}") for index, key in enumerate(keys)]
    transcript, _, summary = get_context(steps, 100).rpartition("\n+")
    assert "take key" in summary
    assert not re.search(r"> take key\d+\n…", transcript)
    assert re.search(r"> take key\d+\n…", get_context(steps, 100, summary_tokens=0))


def test_needed_id_is_shown_in_the_object_that_describes_it():
    names = ["Desk Lamp", "Water Bottle", "Yoga Mat", "Tea Kettle"]
    items = [
        {"name": name, "item_id": f"8384507{index}44", "price": 137.94, "options": {"color": "white", "size": "small"}}
        for index, name in enumerate(names)
    ]
    order = {"order_id": "#W6390527", "items": items, "status": "sent", "item_ids": [item["item_id"] for item in items]}
    steps = [
        (make_call("get_order", order_id="#W6390527"), json.dumps(order)),
        ("Which item do you want to return?", "I want to return the desk lamp."),
    ]
    context = get_context(steps, 170)
    assert '"name":"Desk Lamp","item_id":"8384507044"' in context
    assert '"item_ids"' not in context


def test_nested_list_item_is_shown_under_its_own_headings():
    history = StepHistory()
    history.append(None, "1. crm\n  - users\n    - name\n2. shop\n  - carts\n  - orders\n    - id\n    - total\nDone.")
    total = next(index for index in range(len(history.segments)) if "total" in history.get_text(index))
    assert history.render([total], is_last_current=False) == "…\n2. shop\n…\n  - orders\n…\n    - total\n…"


def test_call_of_the_current_observation_is_shown():
    call = make_call("update", id="1N99U6", cabin="economy", payment="credit_card_5634230")
    for seed in range(6):
        steps = [*make_steps(seed, 8), (call, "Error: payment method not found")]
        env = CTWMMemory(PlaybackEnv(["Fix the order.", *(result for _, result in steps)]), budget=128)
        env.reset(seed=0)
        assert call in [env.step(action)[4] for action, _ in steps][-1]["memory_context"]


def test_long_result_retrieves_a_bounded_number_of_segments():
    history, _ = make_history([])
    pool, rows = CandidatePool(history), [f"Row r{row}x {'is shipped and paid ' * 5}" for row in range(3000)]
    pool.update()
    for observation in ("\n".join(rows), "Done.", " ".join(row.split()[1] for row in rows)):
        history.append("read", observation)
        pool.update()
    assert POOL_SIZE <= np.count_nonzero(pool.get_candidates(100) < history.step_starts[-2]) < 1.5 * POOL_SIZE
