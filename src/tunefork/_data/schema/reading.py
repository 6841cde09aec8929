"""How a source's files become records."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tunefork._config.types import template_parts
from tunefork._data.schema.columns import IMAGE_ROLES, plain_name


@dataclass(frozen=True)
class Reading:
    columns: Mapping[str, str] | None = None
    """By role, the column or the dotted path that plays it."""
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
    model_takes_images: bool | None = None
    """None until the model has been opened."""

    @property
    def text_columns(self) -> dict[str, str]:
        return {role: name for role, name in (self.columns or {}).items() if plain_name(role) not in IMAGE_ROLES}

    @property
    def image_column(self) -> str | None:
        """As --columns names it. `none` leaves the images out."""
        return next((name for role, name in (self.columns or {}).items() if plain_name(role) in IMAGE_ROLES), None)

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
