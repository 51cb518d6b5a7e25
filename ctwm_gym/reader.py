"""Reader accuracy: a model fills the needed spans, which are masked in an action, from a memory's text."""

import re
from collections.abc import Iterable

from ctwm_gym.decision import Role
from ctwm_gym.llm.client import ModelClient
from ctwm_gym.llm.errors import RequestError
from ctwm_gym.llm.thinking import strip_thinking
from ctwm_gym.spans import decode_escapes, split_terms
from ctwm_gym.suite import Metric
from ctwm_gym.tokens import estimate_tokens

READER_ACCURACY = Metric(
    "reader_accuracy",
    "reader accuracy",
    "The share of the steps with a need at which a model, given the memory's text, restored every needed span that "
    "was masked in the action. The row floor has no memory, and ceiling has the full history.",
)
READER_FAILURES = "reader_failures"
"""The name of the share of those steps at which the server rejected the request, for example as too long."""
FLOOR, CEILING = "floor", "ceiling"
"""The labels of the rows that bound reader accuracy."""

_INSTRUCTIONS = (
    "You get an agent's memory, its latest observation and its next action. Parts of the action are replaced by "
    "numbered blanks. Work out the original text of each blank from the memory. Reply with one line for each blank, "
    "which has its number, a colon and the text. If you are unsure, give your best guess."
)
_EXAMPLE = (
    '\nThe blue van has the plate KX-204, and the red van has TR-871.\ndepots() returned {"north": "Leeds"}',
    "Send the red van to the northern depot.",
    'dispatch({"plate":"<blank 1>","city":"<blank 2>"})',
)
_ANSWER_LINE = re.compile(r"^\W*(?:blank )?(\d{1,6})[>*]*[:.)](?!\d)(.*)", re.I | re.M)
_TOKENS_PER_ANSWER = 16
"""The allowance for a line's number, punctuation and a wrong answer, beside twice the tokens of the right one."""


def mask_needs(action: str, needed: Iterable[str]) -> tuple[str, list[str]]:
    """Replace every occurrence of each needed span by a numbered blank. Return the text and the masked spans."""
    # An argument's value is decoded once as JSON, and once more when it is split into terms.
    action = decode_escapes(decode_escapes(action))
    spans = sorted({tuple(split_terms(text)) for text in needed} - {()}, key=lambda terms: (-len(terms), terms))
    alternatives = "|".join(r"[^\w\n]+".join(map(re.escape, terms)) for terms in spans)
    numbers: dict[str, int] = {}

    def make_blank(match: re.Match[str]) -> str:
        return f"<blank {numbers.setdefault(' '.join(split_terms(match[0])), len(numbers) + 1)}>"

    if spans:
        action = re.sub(rf"(?<!\w)(?<!\w-)(?:{alternatives})(?!-?\w)", make_blank, action, flags=re.I)
    return action, list(numbers)


def score_reader(
    client: ModelClient, observation: str, memory: str, action: str, needed: Iterable[str]
) -> dict[str, float]:
    """Return the result of `check_reader` as a step's metrics. A rejected request scores 0, and counts as a failure."""
    try:
        is_correct = check_reader(client, observation, memory, action, needed)
    except RequestError:
        return {READER_ACCURACY.name: 0.0, READER_FAILURES: 1.0}
    return {} if is_correct is None else {READER_ACCURACY.name: float(is_correct), READER_FAILURES: 0.0}


def check_reader(client: ModelClient, observation: str, memory: str, action: str, needed: Iterable[str]) -> bool | None:
    """Return whether `client` restores all the `needed` spans of `action`, or None if `action` contains none."""
    masked_action, answers = mask_needs(action, needed)
    if not answers:
        return None
    messages = [
        {"role": "system", "content": _INSTRUCTIONS},
        {"role": "user", "content": _format_prompt(*_EXAMPLE)},
        {"role": "assistant", "content": "1: TR-871\n2: Leeds"},
        {"role": "user", "content": _format_prompt(memory, observation, masked_action)},
    ]

    def is_complete(text: str) -> bool:
        """Whether every answer has ended, so that a cut-off reply needs no higher limit."""
        return _parse_answers(text.rpartition("\n")[0]).keys() >= set(range(1, len(answers) + 1))

    max_tokens = sum(_TOKENS_PER_ANSWER + 2 * estimate_tokens(answer) for answer in answers)
    reply = client.bind_scope(Role.JUDGE).complete(messages, max_tokens=max_tokens, usable=is_complete)
    predictions = _parse_answers(reply.text)
    return all(predictions.get(number) == answer for number, answer in enumerate(answers, 1))


def _format_prompt(memory: str, observation: str, masked_action: str) -> str:
    return f"Memory:{memory}\n\nLatest observation:\n{observation}\n\nNext action:\n{masked_action}"


def _parse_answers(reply: str) -> dict[int, str]:
    """Return the terms of the first answer for each blank. A reply without numbers is the answer for the first."""
    text = strip_thinking(reply)
    lines = _ANSWER_LINE.findall(text) or [("1", text)]
    return {int(number): " ".join(split_terms(answer)) for number, answer in reversed(lines) if answer}
