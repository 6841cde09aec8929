"""`PromptFormat`: how a model was prompted in training, and so how every later command must prompt it."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

from pydantic import BaseModel, ConfigDict

from tunefork._config.types import template_parts
from tunefork._core.heads import Head
from tunefork._data import Dataset
from tunefork._data.schema.images import in_parts
from tunefork._data.schema.messages import Message
from tunefork._data.schema.reading import Reading
from tunefork._data.templates.defaults import ChatTemplates, defaults_preamble, with_defaults
from tunefork._data.templates.rendering import Renderer
from tunefork._models.location import ModelLocation

_MIN_REPLY_LIMIT = 256


class RecordLayout(BaseModel):
    """How the columns of one source became prompts and replies."""

    model_config = ConfigDict(frozen=True)

    columns: Mapping[str, str] | None = None
    prompt_template: str | None = None


class PromptFormat(BaseModel):
    """It is saved in run.json, in each checkpoint and beside each model, so no later command needs the data.

    The image size is saved in the model's own processor files, where transformers reads it too.
    """

    model_config = ConfigDict(frozen=True)

    # Defaults for a prompt that has none of its own: as the options gave them, or as all the records had them.
    system: str | None = None
    system_role: str = "system"
    tools: list[dict[str, Any]] | None = None
    template_args: dict[str, Any] | None = None
    layouts: list[RecordLayout] = []
    # What follows a prompt where there is no chat template.
    plain_ending: str = ""
    # The tokens that replies were trained to end with.
    stop_ids: list[int] = []
    # The special and added tokens that this stage or an earlier one trained the model to write.
    written_ids: list[int] = []
    # In tokens, over all stages: the longest record with its reply, and the longest reply that was trained or allowed.
    longest_sequence: int = 0
    longest_reply: int = 0
    # Where training did not use the tokenizer's own: that of --chat-template, or one extended for tools.
    chat_template: str | None = None
    # The rows of the embedding, where the data needed more than the model had.
    vocabulary_size: int | None = None
    # Of a classifier, an embedding model, a reranker or an encoder's reward model.
    head: Head | None = None

    @classmethod
    def saved_with(cls, model: ModelLocation) -> Self:
        """A model that tunefork did not save has no defaults."""
        return cls.model_validate(model.record.get("prompt_format", {}))

    @property
    def system_message(self) -> Message | None:
        return {"role": self.system_role, "content": self.system} if self.system is not None else None

    @property
    def prompt_templates(self) -> list[str | None]:
        return list(dict.fromkeys(layout.prompt_template or None for layout in self.layouts))

    @property
    def around_prompt(self) -> tuple[str, str] | None:
        """The text before and after the field, if all prompt templates have one field and the same text."""
        found = set(map(_around_field, self.prompt_templates))
        return found.pop() if len(found) == 1 else None

    def trained_on(self, data: Dataset, readings: Sequence[Reading], new_tokens: int) -> Self:
        """With what the training data shows. A method that samples may write `new_tokens` after each prompt."""
        system = data.shared("system") or self.system_message or {}
        layouts = [RecordLayout(columns=each.columns, prompt_template=each.prompt_template) for each in readings]
        found = {
            "system": system.get("content"),
            "system_role": system.get("role", "system"),
            "tools": data.shared("tools") or self.tools,
            "template_args": data.shared("template_args") or self.template_args,
            "layouts": [layout for index, layout in enumerate(layouts) if layout not in layouts[:index]],
            "plain_ending": data.shared("plain_ending") or "",
            "stop_ids": data.stop_ids,
            "written_ids": sorted({*self.written_ids, *data.written_ids}),
            "longest_sequence": max(self.longest_sequence, data.longest + new_tokens),
            "longest_reply": max(self.longest_reply, new_tokens or int(data.column("longest_reply").max())),
        }
        return self.model_copy(update=found)

    def preamble(self, tokenizer: Any) -> str:
        """Jinja that applies the defaults, to stand before the tokenizer's chat template."""
        system = self.system_message
        if system and Renderer(tokenizer, self.template_args).reads_only_parts:
            system = in_parts(system)
        return defaults_preamble(system, self.tools, self.template_args, self.around_prompt)

    def served_template(self, tokenizer: Any) -> ChatTemplates:
        """The chat template to save, with which `apply_chat_template` alone gives the trained prompt."""
        if not tokenizer.chat_template:
            return None
        return with_defaults(tokenizer.chat_template, self.preamble(tokenizer), bool(self.tools))


def _around_field(template: str | None) -> tuple[str, str] | None:
    parts = template_parts(template or "")
    fields = [index for index, (_, name) in enumerate(parts) if name]
    if len(fields) != 1:
        return None
    before, after = parts[: fields[0] + 1], parts[fields[0] + 1 :]
    return "".join(text for text, _ in before), "".join(text for text, _ in after)


def reply_limit(trained: PromptFormat, longest_answer: int = 0) -> int:
    """The default --max-new-tokens: room for any reply that was trained or is expected, and a quarter more."""
    longest = max(trained.longest_reply, longest_answer)
    return max(_MIN_REPLY_LIMIT, longest + longest // 4)
