"""The settings of `chat`."""

from tunefork._commands.common.settings import CheckpointSettings, InferenceSettings, ReplySettings
from tunefork._config.settings import ToolSettings
from tunefork._config.types import PromptTemplate


class ChatSettings(InferenceSettings, ToolSettings, ReplySettings, CheckpointSettings):
    """Conversation"""

    system: str | None = None
    """A system message to open the conversation with. Default: a run's own; '' gives none."""
    prompt_template: PromptTemplate = None
    """Each message is put into its one field, as in 'Review: {text}'. Default: a run's own; '' gives none."""
