"""How a source's files become records."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

from tunefork._config.types import template_parts
from tunefork._data.schema.columns import FILE_OPTIONS, IMAGE_ROLES, columns_option, plain_name

EVERY_NAME = "*"


@dataclass(frozen=True)
class Names:
    """The columns or keys that an entry of --columns lists, as in a+b."""

    listed: frozenset[str] = frozenset()

    def __contains__(self, name: str) -> bool:
        return EVERY_NAME in self.listed or self.spells_out(name)

    def spells_out(self, name: str) -> bool:
        return plain_name(name) in self.listed


@dataclass(frozen=True)
class Reading:
    columns: Mapping[str, str] | None = None
    """By role, the column or the dotted path that plays it. It also holds the `FILE_OPTIONS`."""
    prompt_template: str | None = None
    encoding: str | None = None
    system: str | None = None
    template_args: Mapping[str, Any] | None = None
    tools: list[dict[str, Any]] | None = None
    """Schemas that take the place of any that a record has."""
    default_tools: list[dict[str, Any]] | None = None
    """Schemas for the records that have none."""
    system_role: str = "system"
    needs_answer: bool = False
    """A reward compares with the answer. So a last assistant message in a prompt is the answer, and no prefill."""
    passes_columns_on: bool = False
    """The columns without a role go to a user's function, or into the output."""
    split: Literal["training", "held_out", "all"] = "training"
    """Which of a folder's files are read."""
    texts: str | None = None
    """For a model with a head, which of `TEXT_TAKES` the rows are read as. They have labels if it `needs_answer`."""
    model_takes_images: bool | None = None
    """None until the model has been opened."""

    @cached_property
    def text_columns(self) -> dict[str, str]:
        others = (*IMAGE_ROLES, *FILE_OPTIONS)
        return {role: name for role, name in (self.columns or {}).items() if plain_name(role) not in others}

    @cached_property
    def image_column(self) -> str | None:
        """As --columns names it. `none` leaves the images out."""
        return self._entry(*IMAGE_ROLES)

    @property
    def sheet(self) -> str | None:
        return self._entry("sheet")

    @cached_property
    def unused(self) -> Names:
        """What the user has chosen to leave out."""
        return self._names("unused")

    @cached_property
    def verbatim(self) -> Names:
        """The columns whose values are meant as they are stored."""
        return self._names("verbatim")

    @property
    def named_columns(self) -> list[str]:
        return [*self.text_columns.values(), *({self.image_column or "none"} - {"none"})]

    @property
    def template_fields(self) -> list[str]:
        return [name for _, name in template_parts(self.prompt_template or "") if name]

    @property
    def asked(self) -> list[str]:
        """Every column and path that the user has named."""
        return [*self.named_columns, *self.template_fields]

    def option_with(self, entry: str, *names: str) -> str:
        """For a hint: the user's own --columns, with these names added to one entry."""
        columns = {plain_name(role): name for role, name in (self.columns or {}).items()}
        earlier = [columns[entry]] if entry in columns and entry in ("unused", "verbatim") else []
        return columns_option(columns | {entry: "+".join([*earlier, *names])})

    def _entry(self, *roles: str) -> str | None:
        return next((name for role, name in (self.columns or {}).items() if plain_name(role) in roles), None)

    def _names(self, role: str) -> Names:
        entry = self._entry(role)
        return Names(frozenset(map(plain_name, [entry, *entry.split("+")])) if entry else frozenset())
