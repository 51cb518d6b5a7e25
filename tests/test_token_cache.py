"""A memoized counter gives the counts of the counter itself."""

import pickle

from hypothesis import given, settings
from hypothesis import strategies as st

from ctwm_gym.token_cache import cache_counts, get_uncached_counter
from ctwm_gym.tokens import estimate_tokens

FRAGMENTS = ["s57304", " ", "  ", "\n", "\n\n\n", "a1>", "(", "Word", "订单", "...", "12345", "x" * 700]
TEXTS = st.lists(st.sampled_from(FRAGMENTS), max_size=30).map("".join)


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.lists(TEXTS, max_size=4))
def test_counts_of_a_growing_text_are_exact(additions):
    count, text = cache_counts(estimate_tokens), ""
    for added in additions:
        text += added
        assert [count(added), count(text), count(text)] == list(map(estimate_tokens, [added, text, text]))


def test_user_counter_always_gets_the_whole_text():
    count = cache_counts(lambda text: len(text) // 7)
    assert [count("a" * 2004), count("a" * 2004 + "\nbbbbb")] == [286, 287]


def test_pickled_counter_has_no_texts():
    count = cache_counts(estimate_tokens)
    count("secret")
    assert b"secret" not in pickle.dumps(count)
    assert get_uncached_counter(pickle.loads(pickle.dumps(count))) is estimate_tokens
