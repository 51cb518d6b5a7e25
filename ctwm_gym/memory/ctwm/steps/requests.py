"""Recognize the sentences in which a user asks for something, forbids it or corrects a request. For English."""

import re
from collections import deque
from enum import IntEnum

from ctwm_gym.memory.ctwm.steps.parts import Part, Role
from ctwm_gym.memory.ctwm.steps.table import Table
from ctwm_gym.memory.terms import STOP_WORDS

_MAX_OPENING_LENGTH = 80
_MAX_CLASSIFIED_SENTENCES = 200
"""Of a longer message, only this many sentences at each end are classified."""
_MAX_TRACKED_SENTENCES = 32
_SHORT_CORRECTION_LENGTH = 30
"""In characters. A shorter correction, such as "Actually, wait.", continues in the next sentence."""


class Intent(IntEnum):
    """What a user's sentence does, in rising order of priority."""

    NONE = 0
    REQUEST = 1
    PROHIBITION = 2
    CORRECTION = 3


_NEGATION = r"(?:do not|don['’]t|never|must not|mustn['’]t|should not|shouldn['’]t|may not|are not allowed)"  # noqa: RUF001
_PROHIBITION_PATTERN = re.compile(
    rf"(?:^\W*(?:\w+:\W*)?|[,;—] ?|\b(?:please|you|and|but|so|just) )"
    rf"(?:{_NEGATION}|avoid|under no)\b(?! (?:worry|have|know|like|mind|need|see)\b)"
    r"|\bwithout (?:my|asking)\b",
    re.IGNORECASE,
)
_REVISION = (
    r"changed? (?:of |my |our )(?:mind|plans?)|second thoughts?|never ?mind|(?:scratch|forget|ignore|disregard|cancel) "
    r"(?:that|it|what I|my (?:last|earlier|previous))\b(?! \w)"
    r"|(?:I|we) (?:meant|no longer|withdraw|take (?:that|it) back)"
    r"|(?:forget|ignore|disregard) (?:about|the|my|what)\b"
)
_EXPLICIT_CORRECTION_PATTERN = re.compile(
    rf"^\W*(?:(?:oh|sorry|hmm),? )?(?:actually|wait,|no,|correction)|\b(?:{_REVISION})", re.IGNORECASE
)
_CORRECTION_PATTERN = re.compile(
    rf"\b(?:(?:I|we) {_NEGATION} (?:want|need|wish)|actually|instead|rather|after all|"
    r"hold (?:on|off)|wrong|my mistake|make (?:it|that))\b|^\W*(?:wait|stop)\b",
    re.IGNORECASE,
)
_REQUEST_PATTERN = re.compile(
    r"\b(?:(?:I|we)(?:['’]d| would| really| also| only| just)* (?:like|want|need|wish|prefer)"  # noqa: RUF001
    r"|(?:hoping|looking|trying) to|please|(?:can|could|would) you|you (?:must|need to|are to))\b",
    re.IGNORECASE,
)
_PERSONAL_OPENING_PATTERN = re.compile(r"I\b.{0,12}\b(?:like|want|need)\b")
_WORD_PATTERN = re.compile(r"\w+")
_REQUEST_WORD_TEXT = "ahead assist confirm go help hi know let like need please proceed tell thank thanks want yes"
_REQUEST_WORDS = STOP_WORDS | set(_REQUEST_WORD_TEXT.split())
TASK_PATTERN = re.compile(
    r"\b(?:task|goal|mission|objective|quest|instruction|job|aim)s?\W{0,3}(?:is\b|are\b|:)", re.IGNORECASE
)
# An imperative: a capitalized verb in its base form, followed by a determiner, a pronoun or a number.
_IMPERATIVE_PATTERN = re.compile(
    r"(?:^\s*|, |[Ll]et['’]s )([A-Za-z]+)(?<!\w\w\wing)(?<![^e]ed)(?<![^s]s)(?<!\w\w[^p]ly) (?:(?:to|up|out) )?"  # noqa: RUF001
    r"(?:the|an?|all|my|your|me|some|this|\d+(?= [a-z]{3}))\b"
)


def is_imperative(sentence: str) -> bool:
    """Return whether `sentence` contains a command."""
    return any(verb.lower() not in STOP_WORDS for verb in _IMPERATIVE_PATTERN.findall(sentence))


def classify_intent(sentence: str, is_first_message: bool) -> Intent:
    """Classify a sentence that the user wrote. A first message corrects nothing."""
    if not is_first_message and (_EXPLICIT_CORRECTION_PATTERN.search(sentence) or _CORRECTION_PATTERN.search(sentence)):
        return Intent.CORRECTION
    if _PROHIBITION_PATTERN.search(sentence):
        return Intent.PROHIBITION
    is_request = TASK_PATTERN.search(sentence) or _REQUEST_PATTERN.search(sentence)
    return Intent.REQUEST if is_request or is_imperative(sentence) else Intent.NONE


def is_vague(sentence: str) -> bool:
    """Return whether a sentence has fewer than two words beside those with which any request is made."""
    return sum(word not in _REQUEST_WORDS for word in _WORD_PATTERN.findall(sentence.lower())) < 2


def is_from_user(part: Part, has_tools: bool) -> bool:
    """Return whether a part is the user's. The reply to a plain command is only if it opens as a person's would."""
    if part.role != Role.RESULT:
        return part.role >= Role.USER and bool(part.text)
    if has_tools or "\n" in part.text.strip():
        return False
    opening = part.text[:_MAX_OPENING_LENGTH]
    return bool(_EXPLICIT_CORRECTION_PATTERN.search(opening) or _PERSONAL_OPENING_PATTERN.match(opening))


def get_task_form(sentence: str) -> str | None:
    """Return the opening of a sentence up to a label such as "Your task is", or None if it has no such label."""
    match = TASK_PATTERN.search(sentence, 0, _MAX_OPENING_LENGTH)
    return sentence[: match.end()] if match else None


class RequestTracker:
    """Follows the user's messages, and links each sentence to the later correction that must be shown with it."""

    def __init__(self) -> None:
        self.message_count = 0
        self.task_segments = range(0)
        """The first message, if it has a request or a prohibition. Its other sentences then specify the task."""
        self._first_request: list[int] = []
        self._indices_by_intent = {intent: deque[int](maxlen=_MAX_TRACKED_SENTENCES) for intent in Intent}
        self._uncorrected: list[int] = []
        self._prohibited_keys: dict[int, set[int]] = {}

    def add_message(self, start: int, sentences: list[str], key_lists: list[list[int]], segments: Table) -> None:
        """Classify the segments of a message, from index `start`, and update `intent` and `correction`."""
        is_first, continues_correction = self.message_count == 0, False
        self.message_count += 1
        corrections, uncorrected = segments["correction"], []
        indices_by_intent: dict[Intent, list[int]] = {intent: [] for intent in Intent}
        for position, sentence in enumerate(sentences):
            index, keys = start + position, set(key_lists[position])
            is_skipped = _MAX_CLASSIFIED_SENTENCES <= position < len(sentences) - _MAX_CLASSIFIED_SENTENCES
            intent = Intent.NONE if is_skipped else classify_intent(sentence, is_first)
            is_correction = intent >= Intent.PROHIBITION and not is_first
            if continues_correction and not is_correction:
                intent = Intent.CORRECTION
            segments["intent"][index] = intent
            indices_by_intent[intent].append(index)
            if is_correction or continues_correction:
                corrections[self._uncorrected] = index
                self._uncorrected = [index] * (intent != Intent.PROHIBITION or len(sentence) < _SHORT_CORRECTION_LENGTH)
            elif intent != Intent.PROHIBITION:
                uncorrected.append(index)
            continues_correction = is_correction and len(sentence) < _SHORT_CORRECTION_LENGTH
            # A prohibition outlives corrections of other matters, but is not shown without a later request on its own.
            for prohibition in self._indices_by_intent[Intent.PROHIBITION] if intent else ():
                if corrections[prohibition] < 0 and keys & self._prohibited_keys[prohibition]:
                    corrections[prohibition] = index
            if intent == Intent.PROHIBITION:
                self._prohibited_keys[index] = keys
        self._uncorrected += uncorrected
        if is_first and len(indices_by_intent[Intent.NONE]) < len(sentences):
            self.task_segments = range(start, start + len(sentences))
        # A request such as "Can you help me?" says nothing by itself, so a message's specific ones replace it.
        requests = indices_by_intent[Intent.REQUEST]
        indices_by_intent[Intent.REQUEST] = [i for i in requests if not is_vague(sentences[i - start])]
        for intent, indices in indices_by_intent.items():
            # A list is read from its end, so each message's first sentence comes first.
            self._indices_by_intent[intent].extend(reversed(indices[: _MAX_TRACKED_SENTENCES // 2]))
        self._first_request = self._first_request or indices_by_intent[Intent.REQUEST][:1]

    def list_requests(self) -> tuple[list[int], list[int]]:
        """Return the segments that precede all tool output, in two groups and by priority.

        The first has the prohibitions. The second has the corrections, the first request, and the other requests.
        Those of later messages come first.
        """
        by_intent = self._indices_by_intent
        others = [*reversed(by_intent[Intent.CORRECTION]), *self._first_request, *reversed(by_intent[Intent.REQUEST])]
        return list(reversed(by_intent[Intent.PROHIBITION])), others
