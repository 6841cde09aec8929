"""The settings of `split`."""

from typing import Self

from pydantic import Field, model_validator

from tunefork._config import Settings, flag
from tunefork._config.settings import PER_SOURCE_SETTINGS
from tunefork._config.types import AbsolutePath, Columns, Encodings, PromptTemplates, Sources


class SplitSettings(Settings):
    """Split"""

    data: Sources
    """One or more files, folders, globs or hub data sets."""
    out: AbsolutePath
    """The folder for train.jsonl and test.jsonl."""
    test_share: float = Field(0.1, gt=0, lt=1)
    """The share of the records that test.jsonl gets."""
    seed: int = Field(0, ge=0, lt=2**32)
    """Decides which records those are."""
    columns: Columns = None
    """Which column or dotted path plays which role, as in prompt=question,completion=answer."""
    prompt_template: PromptTemplates = None
    """Makes the prompt that is compared from columns, as in 'Review: {text}'. The rows are written without it."""
    encoding: Encodings = None
    """Of text files that are not in UTF-8, such as utf-16 or cp1252."""
    skip_bad_rows: bool = False
    """Go on without the rows that cannot be used, and list them."""
    overwrite: bool = False
    """Replace the split that --out holds."""

    @model_validator(mode="after")
    def _sources_are_read_alike(self) -> Self:
        for name in PER_SOURCE_SETTINGS:
            if isinstance(getattr(self, name), list):
                raise ValueError(f"{flag(name)} takes one value here, since the sources end up in one file")
        return self
