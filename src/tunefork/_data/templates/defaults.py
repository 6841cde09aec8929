"""Writing a run's defaults into its chat template, so that transformers and servers prompt as training did."""

import json
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from tunefork._data.schema.messages import Message
from tunefork._data.templates.rendering import Tools, with_fixed_date

# A tokenizer has no template, one, or several by name.
ChatTemplates = str | dict[str, str] | None

# Engines drop the one line break after a tag, so the template that follows renders as it would alone.
_OPENING, _CLOSING = "{#- Defaults from training, written by tunefork #}\n", "\n{#- End of the defaults #}\n"
# Servers turn a message's text into a list of one part for a template that can read parts.
_WRAP_PROMPTS = """{%- set tunefork_chat = namespace(messages=[]) %}
{%- for message in messages %}{%- set tunefork_text = message['content'] if message['role'] == 'user' else none %}
{%- set tunefork_is_part = tunefork_text and tunefork_text is not string and tunefork_text | length == 1 %}
{%- if tunefork_is_part %}{%- set tunefork_text = tunefork_text[0]['text'] %}{%- endif %}
{%- if tunefork_text is string \
and not (tunefork_text.startswith(tunefork_before) and tunefork_text.endswith(tunefork_after)) %}
{%- set tunefork_text = tunefork_before + tunefork_text + tunefork_after %}
{%- if tunefork_is_part %}{%- set tunefork_text = [{'type': 'text', 'text': tunefork_text}] %}{%- endif %}
{%- set tunefork_chat.messages = tunefork_chat.messages + [{'role': 'user', 'content': tunefork_text}] %}
{%- else %}{%- set tunefork_chat.messages = tunefork_chat.messages + [message] %}{%- endif %}{%- endfor %}
{%- set messages = tunefork_chat.messages %}"""


def defaults_preamble(
    system: Message | None, tools: Tools, arguments: Mapping[str, Any] | None, around_prompt: tuple[str, str] | None
) -> str:
    """Jinja that fills in what a request leaves out. `around_prompt` goes around each message of the user."""

    def statements() -> Iterator[str]:
        for name, value in (arguments or {}).items():
            if name.isidentifier():
                yield _set_if(f"{name} is not defined", name, literal(value))
        if tools:
            yield _set_if("not tools", "tools", literal(tools))
        if around_prompt:
            before, after = map(literal, around_prompt)
            yield f"{{%- set tunefork_before = {before} %}}{{%- set tunefork_after = {after} %}}\n{_WRAP_PROMPTS}"
        if system:
            is_absent = "messages[0]['role'] not in ['system', 'developer']"
            yield _set_if(is_absent, "messages", f"{literal([system])} + messages")

    body = "\n".join(statements())
    return body and _OPENING + body + _CLOSING


def with_defaults(templates: ChatTemplates, preamble: str, has_tools: bool) -> ChatTemplates:
    """The date is fixed too, as it was in training."""
    if isinstance(templates, dict) and has_tools and "tool_use" in templates:
        # transformers picks a template by the request's tools, before the preamble can add them.
        templates = templates | {"default": templates["tool_use"]}

    def written(source: str) -> str:
        # Loading removes one preamble, which must not be one that the template had in training.
        return (preamble or (_OPENING + _CLOSING) * source.startswith(_OPENING)) + with_fixed_date(source)

    return _for_each(templates, written)


def without_defaults(templates: ChatTemplates) -> ChatTemplates:
    return _for_each(templates, lambda source: source.split(_CLOSING, 1)[-1] if source.startswith(_OPENING) else source)


def _for_each(templates: ChatTemplates, change: Callable[[str], str]) -> ChatTemplates:
    if isinstance(templates, dict):
        return {name: change(source) for name, source in templates.items()}
    return templates and change(templates)


def _set_if(condition: str, name: str, value: str) -> str:
    return f"{{%- if {condition} %}}{{%- set {name} = {value} %}}{{%- endif %}}"


def literal(value: Any) -> str:
    """A value as Jinja source. It has no escapes by number, which llama.cpp's Jinja does not know."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{literal(key)}: {literal(item)}" for key, item in value.items()) + " }"
    if isinstance(value, list):
        return "[" + ", ".join(map(literal, value)) + "]"
    if not isinstance(value, str):
        return "none" if value is None else json.dumps(value)
    return '"' + value.translate({ord("\\"): "\\\\", ord('"'): '\\"', 10: "\\n", 13: "\\r", 9: "\\t"}) + '"'
