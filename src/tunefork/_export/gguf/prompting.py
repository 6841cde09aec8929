"""How the model was prompted in training, as a Jinja template for llama.cpp and a Modelfile for Ollama."""

import re
from collections.abc import Collection, Mapping
from typing import Any

from tunefork._core.terminal import warn
from tunefork._data.schema.messages import Message
from tunefork._data.templates.defaults import literal
from tunefork._data.templates.encoding import Encoder
from tunefork._data.templates.markers import StopTokens
from tunefork._data.templates.rendering import PROBE, Renderer, with_fixed_date
from tunefork._data.templates.template import ChatTemplate
from tunefork._data.templates.tool_preamble import for_llama_cpp
from tunefork._data.templates.turns import Turn

_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"
_SYSTEM, _USER, _REPLY = ({"role": role, "content": f"{PROBE}{role}"} for role in ("system", "user", "assistant"))


class Prompting:
    def __init__(
        self,
        tokenizer: Any,
        stop_ids: Collection[int],
        system: str | None,
        template_args: Mapping[str, Any] | None,
        plain_ending: str,
        written_ids: Collection[int],
    ) -> None:
        """`plain_ending` follows a prompt where there is no chat template. `written_ids` occur in trained replies."""
        self._tokenizer, self.system, self._arguments = tokenizer, system or None, dict(template_args or {})
        self._plain_ending, self._renderer = plain_ending, Renderer(tokenizer, template_args)
        self.has_template = bool(tokenizer.chat_template)
        stops = StopTokens(tokenizer, stop_ids)
        first = (
            ChatTemplate(tokenizer, stops, template_args).usual_stop_id if self.has_template else stops.end_of_text()
        )
        self.stop_ids = [first, *sorted(set(stop_ids) - {first})]
        self.written_ids = set(written_ids) - set(self.stop_ids)
        text = self._render([_USER])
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

    def as_served(self, prompt: str) -> str:
        """The text that an engine must render for this prompt. It adds BOS itself."""
        has_bos = self.bos_id is not None and self.has_template
        return self._lead + (prompt.removeprefix(self._tokenizer.bos_token) if has_bos else prompt)

    def _render(self, messages: list[Message]) -> str:
        if not self.has_template:
            return messages[-1]["content"] + self._plain_ending
        return self._renderer.attempt(messages, ask=True)

    def jinja(self) -> str:
        """What the run gave its template from outside is written into it, since an engine has its own defaults."""
        if not self.has_template:
            return "{{ messages[-1]['content'] + " + literal(self._plain_ending) + " }}"
        source, other = self._renderer.source(), self._renderer.source(has_tools=True)
        if other != source:
            source = "{%- if tools %}" + other + "{% else %}" + source + "{% endif %}"
        source = for_llama_cpp(source)
        if "date_string" not in self._arguments:  # llama.cpp would define it, as today.
            source = re.sub(r"\bdate_string\b", "date_in_training", source)
        variables = {name: value for name, value in self._tokenizer.special_tokens_map.items() if name in source}
        lines = [f"{{%- set {name} = {literal(value)} %}}" for name, value in (variables | self._arguments).items()]
        if self.system:
            opening = literal([{"role": "system", "content": self.system}])
            is_absent = "messages[0]['role'] not in ['system', 'developer']"
            lines.append(f"{{%- if {is_absent} %}}{{%- set messages = {opening} + messages %}}{{%- endif %}}")
        return "".join(lines) + ("{{ ' ' }}" if self._lead else "") + with_fixed_date(source)

    def modelfile(self, context_length: int) -> str:
        """Replies are greedy, as in `tunefork chat`. Ollama's own defaults sample, and penalise repeats."""
        stops = self._tokenizer.convert_ids_to_tokens(self.stop_ids)
        lines = ["FROM ./model.gguf", f'TEMPLATE """{self._go_template()}"""']
        # The template has it in any case. This form has no escapes.
        if self.system and _can_be_quoted(self.system):
            lines.append(f'SYSTEM """{self.system}"""')
        lines += [f'PARAMETER stop "{stop}"' for stop in stops if stop.isprintable() and '"' not in stop]
        lines += [
            "PARAMETER temperature 0",
            "PARAMETER repeat_penalty 1",
            f"PARAMETER num_ctx {min(context_length, 4096)}",
        ]
        return "\n".join(lines) + "\n"

    def _go_template(self) -> str:
        """Ollama reads no Jinja, so the text between the messages is learned from rendering a few."""
        if not self.has_template:
            return "{{ .Prompt }}" + _go(self._plain_ending)
        opening, ending = self._between([_USER])
        _, before_reply, after_reply, _ = self._between([_USER, _REPLY, _USER])
        head = _go(opening)
        with_system = self._between([_SYSTEM, _USER])
        if len(with_system) == 3:
            system = f"(or .System {_go_string(self.system)})" if self.system else ".System"
            own = _go(with_system[0]) + "{{ . }}" + _go(with_system[1])
            head = "{{ with " + system + " }}" + own + "{{ else }}" + head + "{{ end }}"
        turns = [_USER, _REPLY, _USER, _REPLY, _USER]
        joints = [before_reply, after_reply] * 2 + [ending]
        is_same = self._between(turns) == [opening, *joints]
        if not is_same or (len(with_system) == 3 and self._between([_SYSTEM, *turns]) != [*with_system[:2], *joints]):
            warn("The chat template rewrites earlier turns, so in Ollama only the first turn is exactly as trained.")
        return (
            head + '{{ $last := "" }}{{ range .Messages }}'
            '{{ if eq .Role "assistant" }}' + _go(before_reply) + "{{ .Content }}{{ $last = .Role }}"
            '{{ else if ne .Role "system" }}{{ if $last }}'
            + _go(after_reply)
            + "{{ end }}{{ .Content }}{{ $last = .Role }}"
            '{{ end }}{{ end }}{{ if ne $last "assistant" }}' + _go(ending) + "{{ end }}"
        )

    def _between(self, messages: list[Message]) -> list[str]:
        return re.split(f"{PROBE}(?:system|user|assistant)", self.as_served(self._render(messages)))


def _go_string(text: str) -> str:
    """On one line and without a quote inside, so that nothing in it can end the Modelfile's own quotes."""
    return '"' + "".join(each if each.isprintable() and each not in '"\\' else _go_escape(each) for each in text) + '"'


def _go_escape(character: str) -> str:
    return "\\n" if character == "\n" else f"\\U{ord(character):08x}"


def _go(text: str) -> str:
    return "{{ " + _go_string(text) + " }}" if text else ""


def _can_be_quoted(text: str) -> bool:
    return text.replace("\n", "").isprintable() and '""' not in text and '"' not in (text[0], text[-1])
