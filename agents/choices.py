"""The admissible actions of a step, for Text and Discrete action spaces."""

from collections.abc import Sequence
from typing import Any

from gymnasium.spaces import Discrete, Space

from ctwm_gym.spaces import map_action_names


class Choices:
    """Resolves admissible actions in `space`. `names` lists the action names of a Discrete space, in order."""

    def __init__(self, space: Space[Any], names: Sequence[str] | None = None) -> None:
        self._name_by_number = map_action_names(space, names) if isinstance(space, Discrete) else {}
        self._numbers = tuple(self._name_by_number)
        # An environment may list admissible actions by number or by name.
        self._number_by_name = {str(number): number for number in self._numbers}
        self._number_by_name |= {name: number for number, name in self._name_by_number.items()}

    def list_actions(self, info: dict[str, Any]) -> tuple[Sequence[str], Sequence[Any]]:
        """Return the action names and the matching values for `env.step`. Both are empty if `info` lists none."""
        admissible = info.get("admissible_actions", ())
        if not self._numbers:
            return admissible, admissible
        listed = tuple(map(str, admissible)) or tuple(self._name_by_number.values())
        # `DiscreteActions`, which sets "action_text", numbers the names by index even when they look like numbers.
        if "action_text" in info or not self._number_by_name.keys() >= set(listed):
            return listed, self._numbers[: len(listed)]
        numbers = [self._number_by_name[name] for name in listed]
        return [self._name_by_number[number] for number in numbers], numbers
