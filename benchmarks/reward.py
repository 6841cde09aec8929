"""The reward of both sides in the GRPO benchmark."""

from typing import Any


def place_in_group(completions: list[Any], **_: Any) -> list[float]:
    """Costs nothing, and no value is the mean of an even group: no completion has advantage 0, so none is skipped."""
    return [float(place) for place in range(len(completions))]
