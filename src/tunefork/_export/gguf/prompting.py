"""How the model was prompted in training, as the text that an engine must render, and as Jinja for llama.cpp."""

import re
from collections.abc import Iterator
from typing import Any

from tunefork._data.schema.messages import Message
from tunefork._data.templates.defaults import literal
from tunefork._data.templates.encoding import Encoder
from tunefork._data.templates.markers import StopTokens
from tunefork._data.templates.rendering import QUESTION, Renderer, Tools, with_fixed_date
from tunefork._data.templates.template import ChatTemplate
from tunefork._data.templates.tool_preamble import for_llama_cpp
from tunefork._data.templates.turns import Turn
from tunefork._export.usage import Usage

_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"
_THINKING = "enable_thinking"
# llama.cpp passes these to every template, so a default would never apply.
_ALWAYS_DEFINED = (_THINKING, "date_string", "datetime")
# llama.cpp keeps only these of a request's function, in this order, and fills in any that is missing.
_FUNCTION_AS_PASSED = {"name": "", "description": "", "parameters": {}}
# llama.cpp passes parts only to a template that it sees reading them, which the run's defaults can hide.
_IN_PARTS = """{%- set tunefork_parts = namespace(messages=[]) %}{%- for message in messages %}
{%- set tunefork_parts.messages = tunefork_parts.messages + [
{'role': message['role'], 'content': [{'type': 'text', 'text': message['content']}]}
if message['content'] is string else message] %}{%- endfor %}{%- set messages = tunefork_parts.messages %}"""
_STRIP_AROUND = """{%- set tunefork_strip = namespace(text=tunefork_prompt, done='') %}
{%- for marker in MARKERS %}{%- if marker[0] in tunefork_strip.text %}{%- set tunefork_strip.done = '' %}
{%- for part in tunefork_strip.text.split(marker[0]) %}
{%- set tunefork_part = part.lstrip() if marker[2] and not loop.first else part %}
{%- set tunefork_part = tunefork_part.rstrip() if marker[1] and not loop.last else tunefork_part %}
{%- set tunefork_strip.done = tunefork_strip.done ~ tunefork_part ~ ('' if loop.last else marker[0]) %}
{%- endfor %}{%- set tunefork_strip.text = tunefork_strip.done %}{%- endif %}{%- endfor %}
{{- tunefork_strip.text }}"""


class Prompting:
    def __init__(self, usage: Usage) -> None:
        self.prompts = prompts = usage.prompts
        self.tokenizer = tokenizer = usage.source.tokenizer
        self._asked = [case.asked for case in usage.record_cases if case.asked]
        self._arguments = dict(prompts.template_args or {})
        self.renderer, self.has_template = Renderer(tokenizer, self._arguments), bool(tokenizer.chat_template)
        stops = StopTokens(tokenizer, usage.stop_ids)
        template = ChatTemplate(tokenizer, stops, self._arguments) if self.has_template else None
        first = template.usual_stop_id if template else stops.end_of_text()
        # A GGUF file has room for three, so the trained ones come first.
        self.stop_ids = list(dict.fromkeys([first, *prompts.stop_ids, *sorted(usage.stop_ids)]))
        # The added tokens that swallow white space, each with whether it does so on its left and on its right.
        added = tokenizer.added_tokens_decoder.values()
        self._stripping = [[each.content, each.lstrip, each.rstrip] for each in added if each.lstrip or each.rstrip]
        text = self.render([QUESTION])
        (ids,) = Encoder(tokenizer).prompts([Turn(text, "", first, self.has_template)])
        # Some tokenizers name a chat marker as BOS, and the template writes it for every turn.
        is_opened = ids[0] == tokenizer.bos_token_id and ids.count(ids[0]) == 1
        self.bos_id: int | None = ids[0] if is_opened else None

        def adds_space(before: str) -> bool:
            return _SPACE in "".join(tokenizer.tokenize(before + "a"))

        # llama.cpp adds SentencePiece's space at the start and after every special token, or nowhere.
        self.adds_space = adds_space(tokenizer.convert_ids_to_tokens(first) if self.has_template else "")
        is_spaced_at_start = tokenizer.tokenize(text)[0].startswith(_SPACE) and not text.startswith(" ")
        self._lead = " " if is_spaced_at_start and not self.adds_space else ""

    def render(self, messages: list[Message], tools: Tools = None, ask: bool = True) -> str:
        """As training would, without the run's defaults. Nothing, if the template fails."""
        if not self.has_template:
            return messages[-1]["content"] + self.prompts.plain_ending
        return self.renderer.attempt(messages, tools, ask)

    def as_served(self, prompt: str) -> str:
        """The text that an engine must render for this prompt. It adds BOS itself."""
        prompt, has_bos = self.stripped(prompt), self.bos_id is not None and self.has_template
        return self._lead + (prompt.removeprefix(self.tokenizer.bos_token) if has_bos else prompt)

    def stripped(self, text: str) -> str:
        """Without the white space that the tokenizer's markers swallow. A GGUF file has no place for that trait."""
        for marker, on_left, on_right in self._stripping:
            if marker in text:
                text = marker.join(re.split(r"\s*" * on_left + re.escape(marker) + r"\s*" * on_right, text))
        return text

    @property
    def server_options(self) -> list[str]:
        """For a run whose records switch reasoning on and off, the state of a request that does not say."""
        return ["--reasoning", "off"] if self._varies(_THINKING) and self._thinks_by_default is False else []

    def jinja(self) -> str:
        """What the run gave its template from outside is written into it, since an engine has its own defaults."""
        if self.has_template:
            source, other = self.renderer.source(), self.renderer.source(has_tools=True)
            if other != source:
                source = "{%- if tools %}" + other + "{% else %}" + source + "{% endif %}"
            source = with_fixed_date(for_llama_cpp(source))
            if "date_string" not in self._arguments:  # llama.cpp would define it, as today.
                source = re.sub(r"\bdate_string\b", "date_in_training", source)
        else:
            source = "{{ messages[-1]['content'] + " + literal(self.prompts.plain_ending) + " }}"
        fixed = {name: value for name, value in self.tokenizer.special_tokens_map.items() if name in source}
        arguments = self._arguments | ({} if self._thinks_by_default is None else {_THINKING: self._thinks_by_default})
        fixed |= {name: arguments[name] for name in _ALWAYS_DEFINED if name in arguments and not self._varies(name)}
        opening = "".join(f"{{%- set {name} = {literal(value)} %}}" for name, value in fixed.items())
        opening += "".join(self._tools_as_trained()) + self.prompts.preamble(self.tokenizer)
        opening += _IN_PARTS if self.has_template and self.renderer.reads_only_parts else ""
        if self._stripping:
            stripping = _STRIP_AROUND.replace("MARKERS", literal(self._stripping))
            source = "{%- set tunefork_prompt %}\n" + source.removesuffix("\n") + "{% endset %}" + stripping
        return opening + ("{{ ' ' }}" if self._lead else "") + source

    @property
    def _thinks_by_default(self) -> bool | None:
        """None if the template has no such switch."""
        if not self.has_template:
            return None
        on, off = (
            Renderer(self.tokenizer, self._arguments | {_THINKING: value}).attempt([QUESTION], ask=True)
            for value in (True, False)
        )
        return None if on == off else {on: True, off: False}.get(self.render([QUESTION]))

    def _varies(self, argument: str) -> bool:
        usual = self._arguments.get(argument)
        return any((each.template_args or {}).get(argument, usual) != usual for each in self._asked)

    def _tools_as_trained(self) -> Iterator[str]:
        """Jinja that undoes llama.cpp's changes to a request's tools. Nothing, if it changes none of the run's."""
        defaults = self.prompts.tools or []
        tools = [*defaults, *(tool for each in self._asked for tool in each.tools or ())]
        if not (changed := [tool for tool in tools if literal(tool) != literal(_as_passed(tool))]):
            return
        yield "{%- if tools %}{%- set tunefork_tools = namespace(all=[], one=none) %}{%- for tool in tools %}"
        yield "{%- set tunefork_function = tool['function'] %}"
        # The order of keys, and any key that all the run's tools agree on, such as `strict`.
        functions = [tool.get("function", {}) for tool in tools]
        fullest = max(functions, key=len)
        parts = {
            key: f"tunefork_function[{literal(key)}]" if key in _FUNCTION_AS_PASSED else literal(value)
            for key, value in fullest.items()
            if key in _FUNCTION_AS_PASSED or all(each.get(key) == value for each in functions)
        }
        yield _set_if("true", _tool_with(parts | {key: f"tunefork_function['{key}']" for key in _FUNCTION_AS_PASSED}))
        for key in ("description", "parameters"):
            if any(key not in each for each in functions):
                rest = {name: value for name, value in parts.items() if name != key}
                yield _set_if(f"not tunefork_function['{key}']", _tool_with(rest))
        for tool in filter(changed.__contains__, defaults):
            yield _set_if(f"(tool | tojson) == ({literal(_as_passed(tool))} | tojson)", literal(tool))
        yield "{%- set tunefork_tools.all = tunefork_tools.all + [tunefork_tools.one] %}{%- endfor %}"
        yield "{%- set tools = tunefork_tools.all %}{%- endif %}"


def _as_passed(tool: dict[str, Any]) -> dict[str, Any]:
    function = tool.get("function", {})
    return {"type": "function", "function": {key: function.get(key, none) for key, none in _FUNCTION_AS_PASSED.items()}}


def _tool_with(parts: dict[str, str]) -> str:
    function = ", ".join(f"{literal(key)}: {value}" for key, value in parts.items())
    return "{'type': 'function', 'function': {" + function + " } }"


def _set_if(condition: str, tool: str) -> str:
    return f"{{%- if {condition} %}}{{%- set tunefork_tools.one = {tool} %}}{{%- endif %}}"
