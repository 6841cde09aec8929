"""The Modelfile for Ollama, whose templates are in Go's language.

The text between messages is learned by rendering made-up conversations. A conversation of a shape that was not
learned makes the template fail, so that Ollama never prompts in a way that the model was not trained on.
"""

import json
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from tunefork._data.schema.messages import Message
from tunefork._data.templates.rendering import CLOSE, PROBE, Tools
from tunefork._export.gguf.prompting import Prompting

UNKNOWN_SHAPE = "Ollama cannot write this conversation as the model was trained on it. Use llama-server."

_SYSTEM, _TOOL_LIST, _NAME = (PROBE + each for each in ("System", "Tools", "Name"))
_TEXTS = {kind: f"{PROBE}Text{kind}" for kind in ("user", "assistant", "preface", "tool")}
_ARGUMENTS, _CALL_ID = {"key": f"{PROBE}Value"}, "probe0001"
_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}, "required": []}
_TOOLS = [
    {"type": "function", "function": {"name": name, "description": "A tool.", "parameters": _PARAMETERS}}
    for name in (_NAME, f"{PROBE}Other")
]
# Each group is learned whole, if it agrees with those before it. A `preface` is the text before a reply's calls.
_CHATS = (["user"], ["user assistant user", "user assistant user assistant user"])
_CHATS_WITH_CALLS = (
    ["user call tool", "user call tool call tool"],
    ["user call call tool tool"],
    ["user preface call tool"],
    ["user call tool assistant user", "user assistant user call tool", "user call tool assistant user call tool"],
    ["user call tool call tool assistant user", "user call tool assistant user assistant user"],
    ["user call call tool tool assistant user"],
    ["user preface call tool assistant user"],
)

# Ollama's own parsers of calls that are not JSON, by a mark of their form.
_PARSERS = {"<function=": "qwen3-coder", "<|tool_call_start|>": "lfm2"}

# The text between two parts of a conversation, by the kinds of the two and the second's place beside the last user
# message: before, at or after.
Joints = dict[tuple[str, str, str], str]

_IS_SPACE = 'eq (slice $text START) " " "\\n" "\\t" "\\r"'
_TRIM_LEFT = (
    "{{ range len $text }}{{ if " + _IS_SPACE.replace("START", "0 1") + " }}{{ $text = slice $text 1 }}"
    "{{ else }}{{ break }}{{ end }}{{ end }}"
)
# Go's templates have no arithmetic, so a length less 1 is the length of a slice.
_TRIM_RIGHT = (
    "{{ range len $text }}{{ $end := len (slice $text 1) }}{{ if " + _IS_SPACE.replace("START", "$end") + " }}"
    "{{ $text = slice $text 0 $end }}{{ else }}{{ break }}{{ end }}{{ end }}"
)
# Ollama's JSON has no space after a comma or a colon, and that of a Jinja template has.
_SPACED_JSON = (
    '{{ define "spaced" }}{{ $json := json . }}{{ $inside := false }}{{ $escaped := false }}'
    "{{ range $at := len $json }}{{ $byte := slice (slice $json $at) 0 1 }}{{ $byte }}"
    '{{ if $escaped }}{{ $escaped = false }}{{ else if eq $byte "\\\\" }}{{ $escaped = true }}'
    '{{ else if eq $byte "\\x22" }}{{ $inside = not $inside }}'
    '{{ else if and (not $inside) (eq $byte "," ":") }} {{ end }}{{ end }}{{ end }}'
)
_ONE_TOOL = (
    '{{ define "tool" }}{"type": "function", "function": {"name": {{ json .Name }}'
    '{{ with .Description }}, "description": {{ json . }}{{ end }}, "parameters": {{ with .Parameters }}'
    '{"type": {{ json .Type }}, "properties": {{ if .Properties }}{{ template "spaced" .Properties }}'
    '{{ else }}{}{{ end }}{{ with .Required }}, "required": {{ template "spaced" . }}{{ end }}}{{ end }}}}{{ end }}'
)
# Ollama sorts and drops parts of a request's tools, so the run's own are known by what it keeps of them.
_SIGNATURE = (
    '{{ $signature := "" }}{{ range .Tools }}{{ with .Function }}'
    '{{ $signature = printf "%s%s(%s)" $signature .Name .Description }}'
    '{{ range .Parameters.Required }}{{ $signature = printf "%s!%s" $signature . }}{{ end }}'
    "{{ range $name, $each := .Parameters.Properties }}"
    '{{ $signature = printf "%s;%s(%s)" $signature $name $each.Description }}'
    '{{ range $each.Type }}{{ $signature = printf "%s:%s" $signature . }}{{ end }}'
    '{{ range $each.Enum }}{{ $signature = printf "%s|%s" $signature (json .) }}{{ end }}'
    "{{ end }}{{ end }}{{ end }}"
)


def modelfile(prompting: Prompting, context_length: int) -> str:
    """Replies are greedy, as in `tunefork chat`. Ollama's own defaults sample, and penalise repeats."""
    stops, system = prompting.tokenizer.convert_ids_to_tokens(prompting.stop_ids), prompting.prompts.system
    template = _GoTemplate(prompting)
    lines = ["FROM ./model.gguf", f'TEMPLATE """{template.source()}"""']
    lines += [f"PARSER {template.parser}"] if template.parser else []
    # SYSTEM has no escapes, so a message that cannot be quoted is left to the template, which also holds it.
    if system and _can_be_quoted(system):
        lines.append(f'SYSTEM """{system}"""')
    lines += [f'PARAMETER stop "{stop}"' for stop in stops if stop.isprintable() and '"' not in stop]
    lines += ["PARAMETER temperature 0", "PARAMETER repeat_penalty 1", f"PARAMETER num_ctx {context_length}"]
    return "\n".join(lines) + "\n"


class _GoTemplate:
    def __init__(self, prompting: Prompting) -> None:
        self._prompting, self._prompts = prompting, prompting.prompts
        call = self._written_call()
        # Where a call is its name and then JSON: what comes before the name, and between that and the arguments.
        head, is_json, _ = call.rpartition(json.dumps(_ARGUMENTS))
        before, has_name, between = head.rpartition(_NAME)
        self._before_name = before if is_json and has_name else None
        self._after_name = prompting.stripped(between)
        known = (parser for mark, parser in _PARSERS.items() if mark in call)
        self.parser = next(known, None) if self._before_name is None and self._prompts.tools else None
        # What the template writes between two tools of a list, if it lists them as plain JSON.
        self._between_tools = self._tool_separator()

    def source(self) -> str:
        if not self._prompting.has_template:
            last = '{{ $text := "" }}{{ range .Messages }}{{ $text = .Content }}{{ end }}'
            before, after = self._prompting.as_served(self._prompting.render([_message("user")])).split(_TEXTS["user"])
            return last + self._wrapping() + _go(before) + "{{ $text }}" + _go(after)
        joints = dict(self._variants())
        takes_tools = self._before_name is not None
        parts = [self._choose_variant(), '{{ $last := 0 }}{{ range $at, $each := .Messages }}{{ if eq .Role "user" }}']
        parts += ['{{ $last = $at }}{{ end }}{{ end }}{{ $previous := "start" }}{{ range $at, $each := .Messages }}']
        parts += ['{{ if or $at (ne .Role "system") }}{{ $place := "at" }}{{ if lt $at $last }}{{ $place = "before" }}']
        parts += [
            '{{ else if gt $at $last }}{{ $place = "after" }}{{ end }}{{ $kind := .Role }}{{ $text := .Content }}'
        ]
        if takes_tools:
            # Ollama takes the first text under this condition as the mark of a call in a reply.
            parts += ["{{ if false }}{{ if .ToolCalls }}" + self._call_tag() + "{{ end }}{{ end }}"]
            parts += ['{{ if .ToolCalls }}{{ $kind = "preface" }}{{ end }}{{ if or $text (ne $kind "preface") }}']
        elif self.parser:
            parts += ['{{ if .ToolCalls }}{{ $kind = "preface" }}{{ end }}']
        parts += ['{{ if eq .Role "user" }}' + self._wrapping() + self._trimming("user")]
        parts += ['{{ else if eq .Role "tool" }}' + self._trimming("tool") if takes_tools else ""]
        parts += ["{{ else }}" + self._trimming("assistant") + "{{ end }}"]
        parts += [self._choose_joint(joints, "$kind $place", set(_TEXTS)), "{{ $text }}{{ $previous = $kind }}"]
        if takes_tools:
            parts += ["{{ end }}{{ range .ToolCalls }}", self._choose_joint(joints, '"call" $place', {"call"})]
            parts += ["{{ .Function.Name }}" + _go(self._after_name) + '{{ template "spaced" .Function.Arguments }}']
            parts += ['{{ $previous = "call" }}{{ end }}']
        # A last message of the assistant is the beginning of its reply.
        parts += ['{{ end }}{{ end }}{{ if ne $previous "assistant" }}']
        parts += [self._choose_joint(joints, '"end" "after"', {"end"}), "{{ end }}"]
        return "".join(parts) + (_SPACED_JSON + _ONE_TOOL) * takes_tools

    def _choose_variant(self) -> str:
        system, tools = self._prompts.system, self._prompts.tools
        source = "{{ $text := .System }}" + ("{{ $text = or $text " + _go_string(system) + " }}" if system else "")
        source += self._trimming("system") + '{{ $system := $text }}{{ $variant := "plain" }}'
        source += '{{ $variant = "system" }}' if system == "" else '{{ if $system }}{{ $variant = "system" }}{{ end }}'
        source += "{{ $listed := " + ('"own"' if tools else '"none"') + " }}"
        # Ollama refuses a request with tools if the template never names them.
        if self._before_name is not None or self.parser:
            is_other = "and .Tools (ne $signature " + _go_string(_signature(tools)) + ")" if tools else ".Tools"
            source += _SIGNATURE * bool(tools) + "{{ if " + is_other + ' }}{{ $listed = "other" }}{{ end }}'
        return source

    def _variants(self) -> Iterator[tuple[str, Joints]]:
        lists: dict[str, Tools] = {"own": self._prompts.tools} if self._prompts.tools else {"none": None}
        if self._before_name is not None and self._between_tools is not None:
            lists["other"] = _TOOLS
        for variant in ("system", *["plain"] * (self._prompts.system is None)):
            for listed, tools in lists.items():
                yield f"{variant} {listed}", self._learn(variant == "system", tools)

    def _learn(self, has_system: bool, tools: Tools) -> Joints:
        known: Joints = {}
        for group in (*_CHATS, *(_CHATS_WITH_CALLS if self._before_name is not None else ())):
            found = [each for chat in group for each in self._joints_of(chat.split(), has_system, tools)]
            trial = dict(found) | known
            if all(trial[key] == text for key, text in found):
                known = trial
        if ending := known.get(("user", "end", "after")):
            known.setdefault(("user", "assistant", "after"), ending)
        return known

    def _joints_of(self, kinds: list[str], has_system: bool, tools: Tools) -> list[tuple[tuple[str, str, str], str]]:
        """Nothing, if the template fails, leaves a part out, or writes what Ollama does not know of."""
        text = self._served(kinds, has_system, tools)
        if tools is _TOOLS:
            text = text.replace(str(self._between_tools).join(map(json.dumps, _TOOLS)), _TOOL_LIST)
        texts = _TEXTS | {"call": _NAME + self._after_name + json.dumps(_ARGUMENTS)}
        pieces = re.split("(" + "|".join(map(re.escape, texts.values())) + ")", text)
        unknown = re.search(f"{PROBE}(?!System|Tools)|{_CALL_ID}", "".join(pieces[::2]))
        if unknown or pieces[1::2] != [texts[kind] for kind in kinds] or has_system != (_SYSTEM in text):
            return []
        last = len(kinds) - 1 - kinds[::-1].index("user")
        places = ["before"] * last + ["at"] + ["after"] * (len(kinds) - last)
        return list(zip(zip(["start", *kinds], [*kinds, "end"], places, strict=True), pieces[::2], strict=True))

    def _served(self, kinds: list[str], has_system: bool, tools: Tools, padded: tuple[str, str] = ("", "{}")) -> str:
        """`padded` is a kind of message, and a form for its text."""
        messages: list[Message] = [{"role": self._prompts.system_role, "content": _SYSTEM}] if has_system else []
        for previous, kind in zip(["start", *kinds], kinds, strict=False):
            if kind == "call" and previous in ("call", "preface"):
                messages[-1] |= {"tool_calls": [*messages[-1].get("tool_calls", ()), *_message(kind)["tool_calls"]]}
            else:
                messages.append(_message(kind))
        for message in messages:
            if message["content"] == _TEXTS.get(padded[0], _SYSTEM if padded[0] else None):
                message["content"] = padded[1].format(message["content"])
        return self._prompting.as_served(self._prompting.render(messages, tools))

    def _choose_joint(self, variants: Mapping[str, Joints], kind_and_place: str, kinds: set[str]) -> str:
        keys = defaultdict(list)
        for variant, joints in variants.items():
            for key, text in joints.items():
                if key[1] in kinds:
                    keys[text].append(_go_string(" ".join([variant, *key])))
        source = '{{ $key := printf "%s %s %s %s %s" $variant $listed $previous ' + kind_and_place + " }}{{ if false }}"
        source += "".join(
            "{{ else if eq $key " + " ".join(names) + " }}" + self._go(text) for text, names in keys.items()
        )
        return source + "{{ else }}{{ template " + _go_string(UNKNOWN_SHAPE) + " . }}{{ end }}"

    def _go(self, joint: str) -> str:
        tools = "{{ range $index, $tool := $.Tools }}{{ if $index }}" + _go(self._between_tools or "") + "{{ end }}"
        filled = {_SYSTEM: "{{ $system }}", _TOOL_LIST: tools + '{{ template "tool" $tool.Function }}{{ end }}'}
        return "".join(filled.get(piece) or _go(piece) for piece in re.split(f"({_SYSTEM}|{_TOOL_LIST})", joint))

    def _trimming(self, kind: str) -> str:
        """Go that trims `$text` on the sides where the template or a marker does so."""
        chat = ["user", *{"assistant": ["assistant", "user"], "tool": ["call", "tool"]}.get(kind, [])]
        shape = chat, kind == "system" or self._prompts.system is not None, self._prompts.tools
        plain, left, right = (self._served(*shape, (kind, form)) for form in ("{}", " {}", "{} "))
        return _TRIM_LEFT * (left == plain) + _TRIM_RIGHT * (right == plain)

    def _wrapping(self) -> str:
        """Go that puts `$text` into the run's prompt template, unless it is in that form."""
        if not self._prompts.around_prompt:
            return ""
        before, after = map(_go_string, self._prompts.around_prompt)
        begins = f"and (ge (len $text) (len {before})) (eq (slice $text 0 (len {before})) {before})"
        ends = f"and (ge (len $text) (len {after})) (eq (slice $text (len (slice $text (len {after})))) {after})"
        wrapped = f'printf "%s%s%s" {before} $text {after}'
        return "{{ if not (and (" + begins + ") (" + ends + ")) }}{{ $text = " + wrapped + " }}{{ end }}"

    def _written_call(self) -> str:
        """A reply that is one call, as the template writes it."""
        if not self._prompting.has_template:
            return ""
        asked = self._prompting.render([_message("user")], _TOOLS)
        answered = self._prompting.render([_message("user"), _message("call")], _TOOLS, ask=False)
        return answered.removeprefix(asked) if answered.startswith(asked) else answered.rpartition(_TEXTS["user"])[2]

    def _call_tag(self) -> str:
        """It is plain text in the template, so it ends before any quote or brace."""
        opening = str(self._before_name).rpartition(CLOSE)[2].strip()
        return re.split(r'[{"\n]', opening)[0].strip()

    def _tool_separator(self) -> str | None:
        first, second = map(json.dumps, _TOOLS)
        between, is_listed, _ = self._served(["user"], False, _TOOLS).partition(first)[2].partition(second)
        return between if is_listed else None


def _message(kind: str) -> Message:
    if kind == "call":
        call = {"type": "function", "id": _CALL_ID, "function": {"name": _NAME, "arguments": _ARGUMENTS}}
        return {"role": "assistant", "content": "", "tool_calls": [call]}
    message = {"role": "assistant" if kind == "preface" else kind, "content": _TEXTS[kind]}
    return message | ({"name": _NAME, "tool_call_id": _CALL_ID} if kind == "tool" else {})


def _signature(tools: Tools) -> str:
    """As `_SIGNATURE` works it out."""

    def go_json(value: Any) -> str:
        escapes = {ord(each): f"\\u{ord(each):04x}" for each in "<>&\u2028\u2029"}
        whole = int(value) if isinstance(value, float) and value.is_integer() else value
        return json.dumps(whole, ensure_ascii=False, separators=(",", ":"), sort_keys=True).translate(escapes)

    parts = []
    for function in (tool.get("function", {}) for tool in tools or ()):
        parameters = function.get("parameters") or {}
        parts += [f"{function.get('name')}({function.get('description') or ''})"]
        parts += [f"!{name}" for name in parameters.get("required") or ()]
        for name, each in sorted((parameters.get("properties") or {}).items()):
            types = each.get("type") or []
            parts += [f";{name}({each.get('description') or ''})"]
            parts += [f":{kind}" for kind in ([types] if isinstance(types, str) else types)]
            parts += [f"|{go_json(value)}" for value in each.get("enum") or ()]
    return "".join(parts)


def _go_string(text: str) -> str:
    """On one line and without a quote inside, so that nothing in it can end the Modelfile's own quotes."""
    return '"' + "".join(each if each.isprintable() and each not in '"\\' else _go_escape(each) for each in text) + '"'


def _go_escape(character: str) -> str:
    return {"\n": "\\n", '"': "\\x22"}.get(character) or f"\\U{ord(character):08x}"


def _go(text: str) -> str:
    return "{{ " + _go_string(text) + " }}" if text else ""


def _can_be_quoted(text: str) -> bool:
    return text.replace("\n", "").isprintable() and '""' not in text and '"' not in (text[0], text[-1])
