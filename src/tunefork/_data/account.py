"""What became of a source's records: all that was cut, left out or worth a warning."""

from collections.abc import Iterator, Mapping
from typing import Any, Literal, get_args

from pydantic import BaseModel

Drop = Literal["empty", "out_of_reach", "alike", "alike_once_cut", "no_prompt", "long_prompt"]
Event = Literal[Drop, "cut", "partly_empty", "empty_prompt", "windowed", "spells_marker"]

_PLACES_SHOWN = 5
MOST_LABELS = 20_000


class CauseCount(BaseModel):
    count: int = 0
    first_places: list[str] = []

    def __str__(self) -> str:
        more = self.count - len(self.first_places)
        return ", ".join(self.first_places) + (f" and {more:,} more" if more else "")


class Account(BaseModel):
    form: str
    max_length: int | None
    window: int | None
    rows: int = 0
    skipped: int = 0
    tallies: dict[Event, CauseCount] = {}
    stop_ids: set[int] = set()
    added_ids: set[int] = set()
    written_ids: set[int] = set()
    """Those of `added_ids` that are targets."""
    highest_id: int = 0
    chat_template: str | None = None
    """The template that the records were written with, where it is not the tokenizer's own."""
    notes: list[str] = []
    unused_columns: list[str] = []
    contexts: dict[str, list[Any]] = {}
    """For the system message, the tools and the like: the first two distinct values among the records."""
    labels: dict[str, int] = {}
    """For `classify`, how many records have each label, as far as `MOST_LABELS` go."""
    label_traits: set[Literal["list", "word", "fraction", "pair", "single", "too_many"]] = set()
    """What some record's label or texts are."""
    verbatim_hint: str | None = None
    """The --columns option that says that the labels are meant as they are stored. None if it was given."""
    may_differ_next_time: bool = False
    """A record was skipped for a cause that may pass, so the cache must not serve these records again."""

    def note_context(self, context: Mapping[str, Any]) -> None:
        for name, value in context.items():
            if len(seen := self.contexts.setdefault(name, [])) < 2 and value not in seen:
                seen.append(value)

    def note(self, event: Event, place: str) -> None:
        found = self.tallies.setdefault(event, CauseCount())
        found.count += 1
        if found.count <= _PLACES_SHOWN:
            found.first_places.append(place)

    @property
    def dropped(self) -> int:
        return sum(found.count for event, found in self.tallies.items() if event in get_args(Drop))

    def causes(self) -> Iterator[tuple[str, CauseCount]]:
        limit = f"{self.max_length} tokens (--max-length)"
        wording: dict[Event, str] = {
            "empty": "dropped, with no reply or text to train",
            "out_of_reach": f"dropped, with no trained token in the first {limit}",
            "alike": "dropped, with the same tokens as chosen and as rejected",
            "alike_once_cut": f"dropped, with no difference between chosen and rejected in the first {limit}",
            "no_prompt": "dropped, with no prompt",
            "long_prompt": (
                f"dropped, with a prompt over {self.max_length} tokens "
                "(--max-length, or the model's context less --max-new-tokens)"
            ),
            "cut": f"cut on the right at {limit}",
            "partly_empty": "kept with a reply untrained, since it is empty or nothing comes before it",
            "empty_prompt": "kept with an empty message from the user",
            "windowed": f"split into windows of {self.window} tokens (--window)",
            "spells_marker": "with text that spells a special token of the chat template, which stays text",
        }
        return ((cause, self.tallies[event]) for event, cause in wording.items() if event in self.tallies)

    def sentences(self) -> list[str]:
        return [f"{counted(found.count)} {cause}: {found}." for cause, found in self.causes()] + self.notes


def counted(count: int, noun: str = "record") -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
