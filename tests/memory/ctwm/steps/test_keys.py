"""The keys of a history, and their statistics."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ctwm_gym.memory.ctwm.steps.history import StepHistory
from ctwm_gym.memory.ctwm.steps.key_scanner import SHAPE_NAMES
from ctwm_gym.memory.ctwm.steps.keys import CALL, RESULT


def index_text(text):
    history = StepHistory()
    history.append(None, text)
    return history.keys


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("The Parser is in it, at 12.", ["parser"]),
        ("src/net.c", ["src", "net", "src net c"]),
        ("credit_card_17 x-ray", ["credit_card_17", "credit", "card", "x-ray"]),
        ("mug 2, the 3, line 4:5, rate 1.5", ["mug", "mug 2", "line", "rate", "1 5"]),
        ("JFK to LA in 2024, 999", ["jfk", "la", "2024"]),
        ("Éclair 订单号", ["éclair", "订单", "单号"]),
        (r'"first\nsecond \u8ba2\u5355"', ["first", "second", "订单"]),
        ("x" * 201, []),
    ],
)
def test_keys_of_a_text(text, expected):
    keys = index_text(text)
    assert [keys.get_id(key) for key in expected] == np.flatnonzero(keys.table["segment_count"]).tolist()


@pytest.mark.parametrize(
    ("text", "key", "expected"),
    [
        ("ValueError", "valueerror", {"is_camel_case", "is_failure_word"}),
        ("Traceback", "traceback", {"is_failure_word"}),
        ("#W4471", "w4471", {"has_digits", "is_uppercase"}),
        ("a/b.py", "a b py", {"is_compound", "is_path"}),
        ("self.max_size", "max_size", {"has_separator", "in_compound"}),
        ("7285", "7285", {"has_digits", "is_number"}),
    ],
)
def test_shape_of_a_key(text, key, expected):
    keys = index_text(text)
    shape = keys.table["shape"][keys.get_id(key)]
    assert {name for bit, name in enumerate(SHAPE_NAMES) if shape >> bit & 1} == expected


def test_statistics_count_steps_and_distinct_segments():
    history = StepHistory()
    for action, observation in [("list", "W100 W100 and W200\nW100 is late"), ("get W100", "W100 is late")]:
        history.append(action, observation)
    key = history.keys.table.rows[history.keys.get_id("w100")]
    assert (key["first_segment"], key["previous_segment"], key["last_segment"]) == (1, 2, 4)
    assert (key["step_count"][CALL], key["step_count"][RESULT]) == (1, 2)
    assert (key["segment_count"], key["peer_count"]) == (3, 2)


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.lists(st.text(st.sampled_from("aZ1_-./ \n\\u订\ud800😀\0İ"), max_size=40), min_size=2, max_size=2))
def test_each_segment_has_distinct_keys_in_any_text(texts):
    history = StepHistory()
    history.append(*texts)
    key_lists = [history.get_keys(index, index + 1).tolist() for index in range(len(history.segments))]
    assert all(len(keys) == len(set(keys)) for keys in key_lists)
    assert {key for keys in key_lists for key in keys} <= set(range(len(history.keys.table)))
    assert sum(map(len, key_lists)) == len(history.segment_keys)
