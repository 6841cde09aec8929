"""A decision that tunefork made, with its reason."""

from dataclasses import dataclass
from typing import Generic, TypeVar

T = TypeVar("T", covariant=True)

ASKED_FOR = "asked for"


@dataclass(frozen=True)
class Choice(Generic[T]):
    value: T
    reason: str
