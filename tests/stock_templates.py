"""The chat templates that the trl package ships, each on a tokenizer made on the spot."""

import re
from importlib.util import find_spec
from pathlib import Path

from tiny import tiny_tokenizer

from tunefork._data.schema.records import Conversation

FOLDER = Path(find_spec("trl").origin).parent / "chat_templates"
_SPECIAL = re.compile(
    r"<[|\uff5c][\w\u2581]+[|\uff5c]>|<\|\w+>|<\w+\|>|<\w+_of_\w+>|</assistant>|\[/?(?:INST|THINK|TOOL_\w+|ARGS)\]"
)


def stock(name):
    """A tokenizer whose EOS is not the template's stop token, as on many base models."""
    template = (FOLDER / f"{name}.jinja").read_text(encoding="utf-8")
    tokenizer = tiny_tokenizer(template)
    markers = sorted(set(_SPECIAL.findall(template)))
    tokenizer.add_special_tokens({"bos_token": "<s>", "eos_token": "</s>", "extra_special_tokens": markers})
    return tokenizer


def conversation(messages, tools=None):
    replies = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    return Conversation(place=None, messages=messages, replies=replies, tools=tools, plain_prompt=None)
