"""Detect and remove the thinking blocks and special tokens that a chat template leaves in a reply."""

import re

_THINKING = r"think|thought|reasoning|analysis|scratch|reflection"
# Any marker that names thinking, such as <think>, <seed:think> or <|START_THINKING|>.
# Some templates put it in a channel of its own instead.
_MARKER = re.compile(
    rf"[<\u25c1][\w|/:]{{0,20}}?(?:{_THINKING})[\w|]{{0,12}}[>\u25b7]|\[/?think(?:ing)?\]"
    r"|<\|channel\|?>(?:analysis|thought)|\Aanalysis(?=.*assistantfinal)"
    r"|(?P<final>(?:<\|start\|>assistant)?<\|channel\|>final|<channel\|>|assistantfinal)",
    re.IGNORECASE | re.DOTALL,
)
_CLOSES = re.compile(r"/|end|stop", re.IGNORECASE)
# <|im_end|> and its like, with either kind of bar, and the few end tokens that have none.
_SPECIAL_TOKEN = re.compile(
    r"<[|\uff5c][^\s<>]{1,40}>|<[^\s<>]{1,40}\|>|\[\|\w{1,40}\|\]|</s>|<(?:\w+:)?eo[st]>|<end_of_\w+>|\[/?INST\]"
)
_OPENS = re.compile(r"begin|start", re.IGNORECASE)


def has_thinking(reply: str) -> bool:
    """Return whether `reply` contains a marker of thinking."""
    return bool(_MARKER.search(reply))


def strip_thinking(reply: str) -> str:
    """Return the reply without its thinking, its special tokens, or anything after the turn's end."""
    visible_text = _SPECIAL_TOKEN.sub(
        lambda token: "" if _OPENS.search(token[0]) else token[0], _remove_thinking_blocks(reply)
    )
    return next(filter(None, map(str.strip, _SPECIAL_TOKEN.split(visible_text))), "")


def _remove_thinking_blocks(reply: str) -> str:
    """A template may open the thinking in the prompt, and a token limit may keep it from closing."""
    visible_parts: list[str] = []
    start, depth = 0, 0
    for marker in _MARKER.finditer(reply):
        if not (marker["final"] or _CLOSES.search(marker[0])):
            visible_parts += [] if depth else [reply[start : marker.start()]]
            depth += 1
            continue
        if not depth:
            visible_parts.clear()
        start, depth = marker.end(), 0 if marker["final"] else max(depth - 1, 0)
    return "".join(visible_parts if depth else [*visible_parts, reply[start:]])
