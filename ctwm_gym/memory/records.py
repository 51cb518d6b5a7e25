"""The values that pass from the store, through ranking and allocation, to the prompt."""

from collections.abc import Hashable, Mapping, Sequence

from msgspec import Struct

from ctwm_gym.percept import Fact

BUILT_IN_KINDS = TRANSITION, FACT, TURN, STEP = "transition", "fact", "turn", "step"
"""The tags of the built-in record variants."""


class Record(Struct, frozen=True, cache_hash=True, omit_defaults=True, gc=False):
    """One stored item: a union that is tagged by `kind`.

    | `kind` | fields |
    | --- | --- |
    | "transition" | `action` and `next_state` |
    | "fact", "turn" or a user's kind | `fact`, which was observed in `state` |
    | "step" | `fact`, the text that an action produced; also `action` and `next_state` if it is a transition |

    Whatever differs between variants is a method of the `Kind` that is registered under the tag.
    """

    state: str
    action: str | None = None
    next_state: str | None = None
    fact: Fact | None = None
    inferred: bool = False
    """Whether the record was inferred and never observed. The prompt marks it with "?"."""
    excerpt: str | None = None
    """The rendered text, if it differs from the fact's complete text."""

    @property
    def kind(self) -> str:
        """The tag: the name of the `Kind` that renders and ranks this record."""
        fact = self.fact
        if fact is None:
            return TRANSITION
        return fact.kind or (TURN if fact.speaker else FACT)

    @property
    def is_transition(self) -> bool:
        """Whether the record has an `action` that led to a `next_state`."""
        return self.next_state is not None

    @property
    def key(self) -> str:
        """An id that does not depend on `excerpt` or `inferred`."""
        if self.fact is None or self.next_state is not None:
            return f"{self.state}\t{self.action}\t{self.next_state}"
        return f"{self.state}\t{self.fact.text}"


class Piece(Struct, frozen=True, gc=False):
    """A segment of a record that can be rendered alone, such as a sentence or a JSON field."""

    text: str
    tells: tuple[Hashable, ...] = ()
    """The keys of the information in this piece. A key that a selected piece covers has no utility in another."""
    parent: int = -1
    """The index of an earlier piece that must be rendered with this one, such as a field's object, or -1."""
    is_frame: bool = False
    """Whether it is rendered only as the parent of another piece."""
    close: str = ""
    """The text that follows its children, such as "}"."""
    is_field: bool = False
    """Whether a comma separates it from its siblings. Sentences have " ... " at an omission."""


class Candidate(Struct, gc=False):
    """A record that a retriever returns. Its rank is its position in the list."""

    record: Record
    score: float = 0.0
    count: int = 0
    """The number of times that the record was observed."""
    step: int = 0
    """The step at which it was last observed."""
    stamp: int = 0
    """A sequence number that orders all writes, also within a step."""
    reward: float = 0.0
    """A transition's mean reward."""
    ended: bool = False
    """Whether the transition terminated the episode."""
    pieces: Sequence[Piece] = ()
    """Its segments in order, in a list that is never mutated. If empty, the record's `Kind` segments it."""
    worth: Mapping[Hashable, float] | None = None
    """The utility of each key in the pieces' `tells`, given that this record is relevant."""
    chance: float = 1.0
    """The retriever's probability that this record is relevant. Only `allocation="pieces"` reads it."""


class Group(Struct, frozen=True, gc=False):
    """An item of the tail summary: a label, a record count and the records' subjects."""

    label: str
    count: int
    members: tuple[str, ...] = ()


class Recall(Struct, frozen=True, dict=True):
    """The text that a policy adds to one observation."""

    text: str = ""
    tokens: int = 0
    """The wrapper counts the text itself, so a policy may leave this out."""
    shown: tuple[Record, ...] = ()
    """The records that `text` contains, in order. A listed record that `text` lacks is not scored."""


class Placement(Struct, frozen=True, gc=False):
    """The allocation result for one candidate."""

    rank: int
    record: Record
    score: float
    share: float | None
    """Its share r^-tau / sum(j^-tau) among all candidates. None unless `allocation="rank"`."""
    tokens: int
    part: str
    """Either "core", if the record was rendered in whole or in part, or "tail"."""


NOTHING = Recall()
