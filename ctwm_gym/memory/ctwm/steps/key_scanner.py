"""Find the keys in a text: the words, identifiers and compounds, such as paths, that a later action may need."""

import numpy as np

from ctwm_gym.compilation import Array, compile_function, encode_code_points, inline_function

SHAPE_NAMES = (
    "is_compound", "is_path", "is_numbered", "is_number", "has_digits", "has_separator", "is_camel_case",
    "is_uppercase", "in_compound", "is_failure_word",
)  # fmt: skip
"""How a key has been written, in any of its occurrences. Each name is one bit of its `shape`.

Its punctuation and initial capital are not among them, since a model that reads those transfers poorly to
another kind of log.
"""
(
    COMPOUND, PATH, NUMBERED, NUMBER, DIGITS, SEPARATOR, CAMEL_CASE, UPPERCASE, IN_COMPOUND, FAILURE_WORD,
) = (1 << index for index in range(len(SHAPE_NAMES)))  # fmt: skip
IDENTIFIER_SHAPES = DIGITS | SEPARATOR | CAMEL_CASE
SPECIFIC_SHAPES = IDENTIFIER_SHAPES | NUMBERED | COMPOUND

_MAX_KEY_LENGTH = 200
_MIN_COMPONENT_LENGTH = 4
_HASH_MULTIPLIER, _HASH_MASK = 0x100000001B3, 2**63 - 1
_FAILURE_SUFFIXES = (b"error", b"xception", b"fail", b"failed", b"failure", b"fatal", b"denied", b"panic", b"raceback")
_FAILURE_MASKS = np.array([(int.from_bytes(each), 256 ** len(each) - 1 & _HASH_MASK) for each in _FAILURE_SUFFIXES])
"""Each suffix of at most eight letters as an integer, with the mask of its bytes."""

# The first four character classes form words. A hyphen joins words to a term, and a joiner terms to a compound.
_LOWER, _UPPER, _DIGIT, _UNDERSCORE, _HYPHEN, _JOINER, _UNSPACED, _OTHER = range(8)
_TABLE_SIZE = 2**16
_SPACE, _SLASH, _COLON = b" /:"


def _build_tables() -> tuple[Array, Array]:
    """Return each code point's class, and the code point that stands for it in a key."""
    codes = np.arange(_TABLE_SIZE, dtype=np.uint32)
    characters, classes = codes.view("U1"), np.full(_TABLE_SIZE, _OTHER, np.uint8)
    classes[np.strings.isalnum(characters)] = _LOWER
    classes[np.strings.isupper(characters)] = _UPPER
    classes[np.strings.isdecimal(characters)] = _DIGIT
    for start, end in ((0x0E00, 0x0E80), (0x3040, 0x3100), (0x3400, 0xA000)):  # Thai, kana and CJK ideographs.
        classes[start:end] = _UNSPACED
    classes[list(b"_-./@")] = _UNDERSCORE, _HYPHEN, _JOINER, _JOINER, _JOINER
    codes[classes == _UPPER] = [ord(character.lower()[0]) for character in characters[classes == _UPPER]]
    codes[classes == _JOINER] = _SPACE
    return classes, codes


_CLASSES, _FOLDED_CODES = _build_tables()


def hash_key(key: str) -> int:
    """Return the hash that `scan_keys` gives a key, which is its lower-cased terms joined by spaces."""
    value = 0
    for character in key:
        value = (value ^ ord(character)) * _HASH_MULTIPLIER & _HASH_MASK
    return value


def scan_keys(text: str, ends: Array) -> Array:
    """Return a row for each occurrence of a key: its hash, shape, length and slice. The slices end at `ends`."""
    codes = np.minimum(encode_code_points(f"{text}\0\0\0\0\0"), _TABLE_SIZE - 1)
    output = np.empty((len(codes), 4), np.int64)
    return output[: _scan(codes, _CLASSES.take(codes), _FOLDED_CODES.take(codes), ends, output)]


@compile_function
def _scan(codes: Array, classes: Array, folded: Array, ends: Array, output: Array) -> int:
    count = start = index = 0
    while start < ends[-1]:
        while start >= ends[index]:
            index += 1
        end = start + 1
        if classes[start] == _UNSPACED and classes[end] == _UNSPACED:  # Such a script's keys are pairs of characters.
            count = _add_key(folded, start, end + 1, 0, index, output, count)
        elif classes[start] <= _UNDERSCORE:
            end = _find_end(classes, start, _JOINER)
            if end - start <= _MAX_KEY_LENGTH:
                count = _add_compound(codes, classes, folded, start, end, index, output, count)
        start = end
    return count


@inline_function
def _add_compound(
    codes: Array, classes: Array, folded: Array, start: int, end: int, index: int, output: Array, count: int
) -> int:
    """Add each term between `start` and `end`, and then the compound or the numbered name that they form."""
    term_start, compound_shape, shape = start, 0, 0
    while term_start < end:
        term_end = _find_end(classes, term_start, _HYPHEN)
        if term_end < end:
            compound_shape |= COMPOUND | PATH * (codes[term_end] == _SLASH)
        shape = _get_shape(classes, folded, term_start, term_end) | IN_COMPOUND * (compound_shape != 0)
        min_length = 4 if shape & NUMBER else 2 if shape & UPPERCASE or codes[term_start] > 127 else 3
        if term_end - term_start >= min_length:
            count = _add_key(folded, term_start, term_end, shape, index, output, count)
        # The words of "credit_card_17" are keys too, so that it overlaps with prose about a credit card.
        word_start = term_start
        for position in range(term_start, term_end + 1 if shape & SEPARATOR else 0):
            if classes[position] > _UPPER:
                if position - word_start >= _MIN_COMPONENT_LENGTH:
                    count = _add_key(folded, word_start, position, 0, index, output, count)
                word_start = position + 1
        term_start = term_end + 1
    if compound_shape:
        return _add_key(folded, start, end, compound_shape, index, output, count)
    if end - start > 2 and codes[end] == _SPACE and classes[end + 1] == _DIGIT and not shape & (DIGITS | SEPARATOR):
        number_end = end + 2 + (classes[end + 2] == _DIGIT)
        is_joined = classes[number_end] <= _JOINER or codes[number_end] == _COLON
        if classes[number_end] > _UNDERSCORE and not (is_joined and classes[number_end + 1] == _DIGIT):
            return _add_key(folded, start, number_end, NUMBERED, index, output, count)
    return count


@inline_function
def _find_end(classes: Array, start: int, max_joining_class: int) -> int:
    end = start
    while classes[end] <= _UNDERSCORE or (classes[end] <= max_joining_class and classes[end + 1] <= _UNDERSCORE):
        end += 1
    return end


@inline_function
def _get_shape(classes: Array, folded: Array, start: int, end: int) -> int:
    shape = digit_count = class_bits = suffix = 0
    previous = _OTHER
    for position in range(start, end):
        current = classes[position]
        class_bits |= 1 << current
        digit_count += current == _DIGIT
        shape |= CAMEL_CASE * ((previous == _LOWER) & (current == _UPPER))
        suffix, previous = suffix << 8 | folded[position] & 255, current
    for row in range(len(_FAILURE_MASKS)):
        shape |= FAILURE_WORD * (suffix & _FAILURE_MASKS[row, 1] == _FAILURE_MASKS[row, 0])
    shape |= UPPERCASE * (class_bits & (1 << _LOWER | 1 << _UPPER) == 1 << _UPPER)
    shape |= SEPARATOR * (class_bits >= 1 << _UNDERSCORE)
    return shape | DIGITS * (digit_count > 1) | NUMBER * (digit_count == end - start)


@compile_function
def _add_key(folded: Array, start: int, end: int, shape: int, index: int, output: Array, count: int) -> int:
    value = np.uint64(0)  # The compiler assumes that a signed product does not overflow.
    for position in range(start, end):
        value = (value ^ folded[position]) * np.uint64(_HASH_MULTIPLIER)
    output[count, 0] = value & np.uint64(_HASH_MASK)
    output[count, 1], output[count, 2], output[count, 3] = shape, end - start, index
    return count + 1
