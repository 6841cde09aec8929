"""The values of arguments that a template does not write as JSON, and the types that a tool's schema allows."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from tunefork._data.json_values import parse_embedded_json
from tunefork._data.problems import BadRecordError
from tunefork._data.templates.rendering import Tools

_TYPE_NAMES = {
    type(None): "null",
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
}
# Published data often has Python's names in its schemas.
_SCHEMA_NAMES = {kind.__name__: name for kind, name in _TYPE_NAMES.items()} | {n: n for n in _TYPE_NAMES.values()}
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
_ESCAPE = re.compile(r"\\(x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U000[0-9a-fA-F]{5}|.)", re.DOTALL)
_ESCAPED = dict(zip("nrtbf\\/'\"", "\n\r\t\b\f\\/'\"", strict=True))
_TOKEN = r"""(?P<string>"(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+')|(?P<punctuation>[\[\]{}:,])"""
_BARE_KEY, _WORD = r"""(?P<key>[^\[\]{}:,"'<]++)(?=:)""", r"(?P<word>[\w.+-]+)"


def read_literal(text: str, start: int, quote: str = "") -> tuple[Any, int]:
    """The value at `start` in JSON's or Python's spelling, and where it ends. Keys need no quotes.

    `quote` is a token that the template puts around a string in place of escaping the string, as Gemma's does.
    """
    quoted = f"{re.escape(quote)}(?P<quoted>.*?){re.escape(quote)}" if quote else "(?P<quoted>(?!))"
    pieces: list[str] = []
    depth, position = 0, start
    while depth or not pieces:
        tokens = re.compile(rf"\s*+(?:{quoted}|{_TOKEN}|{_BARE_KEY + '|' if depth else ''}{_WORD})", re.DOTALL)
        if not (token := tokens.match(text, position)):
            raise BadRecordError("an argument has no readable value.")
        kind, position = token.lastgroup or "", token.end()
        if kind in ("punctuation", "word"):
            depth += (token[kind] in ("[", "{")) - (token[kind] in ("]", "}"))
            pieces.append(_PYTHON_WORDS.get(token[kind], token[kind]))
        else:
            pieces.append(json.dumps(_ESCAPE.sub(_unescaped, token[kind][1:-1]) if kind == "string" else token[kind]))
    return parse_embedded_json(" ".join(pieces), "an argument"), position


def _unescaped(escape: re.Match[str]) -> str:
    return chr(int(escape[1][1:], 16)) if len(escape[1]) > 1 else _ESCAPED.get(escape[1], escape[0])


def typed_value(text: str, allowed: set[str]) -> Any:
    """For a template that writes a string without quotes, where only the schema's types tell "7" from 7."""
    with suppress(BadRecordError):
        value, end = read_literal(text, 0)
        if text[end:].strip() or isinstance(value, str):
            return text
        if "string" in allowed:
            # Where a string and a number are both allowed, the string loses nothing of what was written.
            return value if _type_of(value) in allowed & {"null", "array", "object"} else text
        is_whole = isinstance(value, float) and value.is_integer()
        return int(value) if is_whole and "integer" in allowed and "number" not in allowed else value
    return text


def fits(value: Any, allowed: set[str]) -> bool:
    return not allowed or _type_of(value) in allowed or (_type_of(value) == "integer" and "number" in allowed)


def tool_names(tools: Tools) -> list[str]:
    return [str(function.get("name")) for function in _functions(tools)]


def allowed_types(tools: Tools, name: str, argument: str) -> set[str]:
    """JSON Schema's names for them. Empty where the tool's schema does not say."""
    schema = next((each.get("parameters") for each in _functions(tools) if each.get("name") == name), None)
    # Some data sets list the arguments directly under `parameters`.
    own = _at(schema, ["properties", argument]) or _at(schema, [argument])
    return set(_types(own, schema, frozenset()))


def _functions(tools: Tools) -> list[dict[str, Any]]:
    return [function for tool in tools or () if isinstance(function := tool.get("function", tool), dict)]


def _types(schema: Any, root: Any, followed: frozenset[str]) -> Iterator[str]:
    if not isinstance(schema, dict):
        return
    for name in _listed(schema.get("type", [])):
        # As in "str, optional" and "List[int]".
        first_word = re.split(r"\W", str(name).lower())[0]
        yield from [_SCHEMA_NAMES[first_word]] if first_word in _SCHEMA_NAMES else []
    yield from map(_type_of, _listed(schema.get("enum", [])) + ([schema["const"]] if "const" in schema else []))
    yield from ["null"] if schema.get("nullable") else []
    for key in ("anyOf", "oneOf", "allOf"):
        for option in _listed(schema.get(key, [])):
            yield from _types(option, root, followed)
    if isinstance(reference := schema.get("$ref"), str) and reference not in followed:
        yield from _types(_at(root, reference.split("/")[1:]), root, followed | {reference})


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _at(value: Any, path: list[str]) -> Any:
    for key in path:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def _type_of(value: Any) -> str:
    return next((name for kind, name in _TYPE_NAMES.items() if isinstance(value, kind)), "")
