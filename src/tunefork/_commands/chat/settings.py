"""The settings of `chat`."""

from tunefork._commands.common.settings import InferenceSettings, ReplySettings
from tunefork._config import ModelSettings


class ChatSettings(InferenceSettings, ReplySettings, ModelSettings):
    """Conversation"""

    system: str | None = None
    """A system message to open the conversation with."""
