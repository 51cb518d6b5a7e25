"""English word lists and patterns for conversations. In other languages only term matching applies."""

import re
from functools import lru_cache

from ctwm_gym.memory.terms import get_terms, normalize_text

MONTHS = "january february march april may june july august september october november december"
WEEKDAYS = "monday tuesday wednesday thursday friday saturday sunday"


def _compile_words(pattern: str) -> re.Pattern[str]:
    return re.compile(rf"\b(?:{pattern})\b", re.IGNORECASE)


# Words that frame a question and say little of its subject.
FRAMING = get_terms("""
    advice ago amount back chat combined compared confirm conversation current currently day different discuss
    earliest event far find first follow go happen idea interesting kind last lately latest long look mention month
    name number often order pass previous provide recent recently recommend recommendation remember remind say since
    soon suggest suggestion take talk tell think time tip total type use want week wonder year
    """)

# A question has a hypernym ("How many pets...") where a turn has a hyponym ("my cat").
_HYPONYM_TEXT = {
    "sibling": "brother sister",
    "parent": "mom mother dad father",
    "child kid": "son daughter baby kid child",
    "relative family": "mom mother dad father brother sister cousin aunt uncle niece nephew grandma grandpa",
    "spouse partner": "wife husband girlfriend boyfriend",
    "mom mother": "mom mum mother",
    "dad father": "dad father",
    "colleague coworker": "colleague coworker",
    "doctor": "dr physician dentist surgeon specialist",
    "pet animal": "dog puppy cat kitten bird fish rabbit hamster turtle snake horse",
    "clothes clothing": "shirt jeans pants dress skirt jacket coat sweater shoes boots",
    "jewelry": "ring necklace earrings bracelet",
    "furniture": "table chair sofa couch bed desk shelf dresser",
    "appliance": "oven fridge toaster blender microwave dishwasher",
    "device gadget": "phone laptop tablet computer camera headphones",
    "vehicle": "car truck van bike motorcycle",
    "instrument": "guitar piano violin drums flute keyboard",
    "sport": "soccer football basketball baseball tennis golf volleyball swimming",
    "exercise workout": "gym running yoga swimming workout exercise",
    "music": "song album band concert",
    "movie film": "movie film",
    "trip travel vacation": "trip travel vacation",
    "buy purchase": "buy purchase",
    "live": "move relocate",
    "job occupation career": "job work role",
    "college university": "college university degree",
    "cost price": "cost price paid spent",
}
HYPONYMS = {kind: get_terms(hyponyms) for kinds, hyponyms in _HYPONYM_TEXT.items() for kind in get_terms(kinds)}

# Patterns for questions.
ABOUT_THE_ASKER = _compile_words(r"i|my|me|mine")
QUOTES_THE_ASKER = _compile_words(
    r"i (?:said|told|mentioned)|did i (?:say|tell|mention)|remind me (?:\w+ ){0,5}(?:my|i)"
)
QUOTES_THE_LISTENER = _compile_words(
    r"(?:did|had|have) you (?!any|got)\w+|your \w+|the assistant"
    r"|you(?:['\u2019](?:ve|d)| had| have)?(?: \w+ly| once| also)? "
    r"(?:\w+[^e\W]ed|said|told|gave|wrote|made|sent|came up)"
)
RECALLS_A_CONVERSATION = _compile_words(
    r"remind me|tell me again|(?:our|previous|earlier|last) (?:conversation|chat|discussion)"
    r"|we (?:\w+ly )?(?:discussed|talked)"
)
ASKS_ABOUT_THE_PAST = _compile_words(r"did|was|were|had")
ASKS_FOR_A_TIME = _compile_words(r"^when|when (?:did|was|is)|what date|how \w+ (?:\w+ ){0,2}(?:ago|passed)")
ASKS_FOR_A_NUMBER = _compile_words(
    r"how (?:many|much|long|old|often|far)|total|average|percent\w*|what time|cost|price"
)
ORDINALS = "first second third fourth fifth sixth seventh eighth ninth tenth"
NAMES_AN_ITEM = _compile_words(rf"the (?:(\d{{1,4}})(?:st|nd|rd|th)|({ORDINALS.replace(' ', '|')})|last|final)")

# Patterns for turns.
RETRACTION = _compile_words(
    r"correction|scratch that|i meant|my mistake|i was wrong|i misspoke|changed? (?:of plans?|my mind)"
    r"|on second thoughts?|make that|no longer|not .{1,40} any ?more|rescheduled|postponed|cancell?ed|called off"
    r"|^(?:actually|oops|(?:sorry|wait|no),? (?:no|make|it|that))"
)
CHANGE = _compile_words(r"instead|now|any ?more|changed|moved|switched|updated?|after all")

# Classes of words, one bit each.
FIRST_PERSON, SECOND_PERSON, TIME, NUMBER, PAST, UNSURE = 1, 2, 4, 8, 16, 32
_CLASSES = {
    FIRST_PERSON: "i my we our",
    SECOND_PERSON: "you your",
    TIME: f"ago yesterday today tonight tomorrow last next since {MONTHS.replace(' may', '')} {WEEKDAYS}",
    NUMBER: "two three four five six seven eight nine ten eleven twelve twenty thirty twice dozen hundred thousand",
    PAST: "got went took bought had did made saw met spent been gave found ran sold lost won was were",
    UNSURE: "will would should could might maybe thinking planning wondering looking",
}
_CLASS_PATTERNS = {NUMBER: re.compile(rb"[0-9]"), PAST: re.compile(rb"ed (?<!eed )")}
_CLASS_BY_WORD = {word.encode(): bit for bit, words in _CLASSES.items() for word in words.split()}


@lru_cache(maxsize=8192)  # Every turn and sentence of a history that is asked about many times.
def get_word_classes(text: str) -> int:
    """Return the bit mask of the word classes in `text`."""
    folded = normalize_text(text) + b" "
    classes = set(map(_CLASS_BY_WORD.get, folded.split()))
    classes.update(bit for bit, pattern in _CLASS_PATTERNS.items() if pattern.search(folded))
    return sum(filter(None, classes))
