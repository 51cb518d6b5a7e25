"""The pattern of `tokens.estimate_tokens` as a compiled loop, which is about 20 times as fast on long texts."""

import numpy as np

from ctwm_gym.compilation import Array, compile_function, encode_code_points, inline_function

_OTHER, _LOWER, _UPPER, _DIGIT, _MARK, _NEWLINE, _SPACE = range(7)
_PADDING = 3


def _classify_ascii(character: str) -> int:
    if character.isalnum():
        return _LOWER if character.islower() else _UPPER if character.isupper() else _DIGIT
    return {"\n": _NEWLINE, " ": _SPACE}.get(character, _MARK if character.isprintable() else _OTHER)


_CLASSES = np.array([*(_classify_ascii(chr(code)) for code in range(128)), _OTHER], np.uint8)
_IS_WORD_PREFIX = np.array([chr(code) in "'>#*(-" for code in range(128)])


def count_slices(text: str, ends: list[int]) -> list[int]:
    """Return the estimated tokens of the consecutive slices of `text` that end at the offsets `ends`."""
    codes = encode_code_points(f"{'\0' * _PADDING}{text}{'\0' * _PADDING}")
    counts = np.zeros(len(ends), np.int64)
    _scan(codes, np.empty(len(codes), np.uint8), np.array(ends) + _PADDING, counts)
    return list(counts.tolist())


@inline_function
def _skip_run(classes: Array, start: int, character_class: int, max_length: int) -> int:
    end = start
    while end - start < max_length and classes[end] == character_class:
        end += 1
    return end


@compile_function
def _scan(codes: Array, classes: Array, ends: Array, counts: Array) -> None:
    """Count each token in the slice where it starts. The branches follow the alternatives of the pattern."""
    for position in range(len(codes)):
        classes[position] = _CLASSES[min(codes[position], 128)]
    position, index = _PADDING, 0
    while position < ends[-1]:
        while position >= ends[index]:
            index += 1
        current, previous = classes[position], classes[position - 1]
        follows_alphanumeric = _LOWER <= previous <= _DIGIT
        start = position + (current == _MARK and _IS_WORD_PREFIX[codes[position]])
        is_word = classes[start] == _LOWER or (classes[start] == _UPPER and classes[start + 1] != _UPPER)
        end = position + 1
        if is_word and (start > position or not follows_alphanumeric):
            end = _skip_run(classes, start + 1, _LOWER, 7)
        elif current == _LOWER or current == _UPPER:  # noqa: SIM109
            end = _skip_run(classes, position + 1, _LOWER, 7)
            end -= classes[end] == _DIGIT
            if previous == _DIGIT or end - position < 3:
                end = _skip_run(classes, position, current, 2)
        elif current == _DIGIT:
            if previous != _DIGIT and not (follows_alphanumeric and _LOWER <= classes[position - 2] <= _DIGIT):
                end = _skip_run(classes, position, _DIGIT, 3)
        elif current != _OTHER:
            end = _skip_run(classes, position, current, 3 if current == _MARK else 4 if current == _NEWLINE else 16)
        counts[index] += (current != _SPACE or end - position > 1) + (codes[position] >= 0x2E80)
        position = end
