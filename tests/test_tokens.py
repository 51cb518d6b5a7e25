import pickle

import gymnasium as gym
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, models, pre_tokenizers

from ctwm_gym.errors import InputError
from ctwm_gym.spaces import AnyText
from ctwm_gym.tokens import estimate_slices, estimate_tokens, make_token_counter


@pytest.mark.parametrize(
    ("text", "tokens"),
    [("", 0), ("go to cabinet 1", 4), ("s12 a0>s45", 6), ("x" * 800, 100), ("1" * 9, 7), ("記憶" * 5, 20)],
)
def test_estimate_of_known_texts(text, tokens):
    assert estimate_tokens(text) == tokens


def test_tokenizer_directory_counts_exactly_and_pickles(tmp_path):
    tokenizer = Tokenizer(models.WordLevel({"?": 0}, unk_token="?"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    count = pickle.loads(pickle.dumps(make_token_counter(str(tmp_path))))
    assert count("one <|endoftext|> \ud800 " * 300) == 900


@pytest.mark.parametrize("tokenizer", ["no-such-encoding", 3])
def test_an_unknown_tokenizer_is_named(tokenizer):
    with pytest.raises(InputError, match=str(tokenizer)):
        make_token_counter(tokenizer)


class Echo(gym.Env):
    observation_space = action_space = AnyText()

    def reset(self, *, seed=None, options=None):
        return "", {}

    def step(self, action):
        return action, 0.0, False, False, {}


def test_async_vector_env_preserves_any_text():
    vector = gym.vector.AsyncVectorEnv([Echo, Echo])
    vector.reset()
    for texts in [("long " * 9999, "a\0b\n記憶 \ud800"), ("", "short")]:
        assert vector.step(texts)[0] == texts
    vector.close()


@settings(derandomize=True, max_examples=400, deadline=None)
@given(st.text(st.sampled_from("aaabzABZ0019 \n\t_'>#*(-.\"é記😀\ud800\x00"), min_size=1, max_size=40))
def test_compiled_estimate_equals_pattern(text):
    assert estimate_slices(text, [len(text)]) == [estimate_tokens(text)]


def test_long_text_is_estimated_as_the_sum_of_its_lines():
    lines = [f'    if item_{index}.getPrice() > {index * 37}: print("aaaaaaaaaaaaaaaaaaa1")' for index in range(200)]
    assert estimate_tokens("\n".join(lines)) == sum(map(estimate_tokens, lines)) + len(lines) - 1
