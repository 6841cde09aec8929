"""The settings of `chat`."""

import os
from typing import Annotated

from pydantic import BeforeValidator

from tunefork._commands.common.settings import CheckpointSettings, InferenceSettings, ReplySettings
from tunefork._config.settings import ToolSettings
from tunefork._config.types import PromptTemplate


def _as_names(given: object) -> object:
    several = given if isinstance(given, list | tuple) else [given]
    return None if given is None else [os.fspath(each) if isinstance(each, os.PathLike) else each for each in several]


class ChatSettings(InferenceSettings, ToolSettings, ReplySettings, CheckpointSettings):
    """Conversation"""

    system: str | None = None
    """A system message to open the conversation with. Default: a run's own; '' gives none."""
    prompt_template: PromptTemplate = None
    """Each message is put into its one field, as in 'Review: {text}'. Default: a run's own; '' gives none."""
    image: Annotated[list[str] | None, BeforeValidator(_as_names)] = None
    """An image's file or URL, which goes with the first message. Give it again for more."""
