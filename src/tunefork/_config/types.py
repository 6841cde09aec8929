"""The base of all settings, and the types that can be written as a flag's word, in YAML or in Python."""

import glob
import json
import os
import re
import string
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import urlsplit

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, JsonValue, PlainSerializer


class Settings(BaseModel):
    # A field's docstring is its help text, and a class's docstring is the heading of its flags.
    # A command uses few of these classes, so each builds its validator at its first use.
    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True, defer_build=True
    )


def _server_url(url: str | None) -> str | None:
    parts = urlsplit(url or "")
    if url is not None and (parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0):
        raise ValueError("expected a URL, as in http://localhost:8080/v1")
    if parts.username or parts.password or parts.query:
        raise ValueError(
            "the URL is stored and printed, so it takes no password or query: give a key in OPENAI_API_KEY"
        )
    return url and url.rstrip("/")


EndpointUrl = Annotated[str | None, AfterValidator(_server_url)]


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


_OWN_TEMPLATE_ARGS = {"messages", "conversations", "tools", "chat_template", "add_generation_prompt"}
_OWN_TEMPLATE_ARGS |= {"continue_final_message", "return_assistant_tokens_mask"}


def _absolute(path: Path) -> Path:
    return path.expanduser().absolute()


def _absolute_if_local(name: object) -> object:
    if not isinstance(name, str | os.PathLike):
        return name
    path = _absolute(Path(name))
    return str(path) if name and path.exists() else os.fspath(name)


def _absolute_source(name: object) -> object:
    name = _absolute_if_local(name)
    if not isinstance(name, str) or not glob.has_magic(name) or Path(name).exists():
        return name
    pattern = str(Path(glob.escape(str(Path.cwd())), Path(name).expanduser()))
    return pattern if any(glob.iglob(pattern, recursive=True)) else name  # noqa: PTH207 (it is absolute)


def as_list(value: object) -> object:
    return [value] if isinstance(value, str | os.PathLike) else value


def plain_if_single(names: list[str]) -> str | list[str]:
    return names[0] if len(names) == 1 else names


def _per_source(read: Callable[[Any], object]) -> BeforeValidator:
    """One value for all the sources, or a list with one for each."""

    def read_each(value: object) -> object:
        if not isinstance(value, list | tuple):
            return read(value)
        return read(value[0]) if len(value) == 1 else [read(each) for each in value]

    return BeforeValidator(read_each)


def _encoding(name: object) -> object:
    try:
        "a".encode(str(name or "utf-8"))
    except (LookupError, UnicodeError):
        raise ValueError("expected the name of a text encoding, such as utf-16, cp1252 or gbk") from None
    return name


def template_parts(template: str) -> list[tuple[str, str | None]]:
    """A prompt template as its stretches of text, each with the column that follows it."""
    advice = "write each column as {name}, and a brace itself as {{ or }}"
    try:
        parts = list(string.Formatter().parse(template))
    except ValueError:
        raise ValueError(advice) from None
    if any(name == "" or form or conversion for _, name, form, conversion in parts):
        raise ValueError(advice)
    return [(text, name) for text, name, _, _ in parts]


def _prompt_template(template: object) -> object:
    if isinstance(template, str):
        template_parts(template)
    return template


def read_template_args(value: object) -> object:
    """From name=value words, whose values are JSON or else text, or from one JSON object."""
    if isinstance(value, list | tuple):
        parts = [read_template_args(word) for word in value]
        if not all(isinstance(part, dict) for part in parts):
            raise ValueError("expected name=value, as in enable_thinking=false")
        value = {name: each for part in parts if isinstance(part, dict) for name, each in part.items()}
    elif isinstance(value, str) and value.lstrip().startswith("{"):
        value = json.loads(value)
    elif isinstance(value, str):
        pairs = [pair.partition("=") for pair in re.split(r",\s*(?=\w+=)", value) if pair.strip()]
        if not all(name.strip().isidentifier() and equals for name, equals, _ in pairs):
            raise ValueError("expected name=value, as in enable_thinking=false")
        value = {name.strip(): _json_or_text(text.strip()) for name, _, text in pairs}
    if isinstance(value, dict) and (taken := value.keys() & _OWN_TEMPLATE_ARGS):
        raise ValueError(f"tunefork gives the template {min(taken)} itself")
    return value


def _json_or_text(text: str) -> object:
    try:
        return json.loads(text.lower() if text.lower() in ("true", "false") else text, parse_constant=str)
    except ValueError:
        return text


def column_pairs(value: object) -> object:
    if value == "auto":
        return {}
    if not isinstance(value, str):
        return value
    pairs = [[word.strip() for word in pair.split("=", 1)] for pair in value.split(",")]
    if not all(len(pair) == 2 and all(pair) for pair in pairs) or len({pair[0] for pair in pairs}) < len(pairs):
        raise ValueError("expected each role once, as in prompt=question,completion=answer")
    return dict(pairs)


def number_pairs(value: object) -> object:
    return dict(pair.strip().rpartition("=")[::2] for pair in value.split(",")) if isinstance(value, str) else value


def comma_separated(value: object) -> object:
    if isinstance(value, str):
        return [word.strip() for word in value.split(",") if word.strip()]
    return [value] if isinstance(value, int | float) else value


def _steps_or_share(warmup: float | None) -> float | None:
    if warmup and warmup >= 1 and warmup != int(warmup):
        raise ValueError("expected a whole number of steps, or a share below 1")
    return warmup if warmup is None or 0 < warmup < 1 else int(warmup)


def _device_list(value: object) -> object:
    indices = value.split(",") if isinstance(value, str) else [value] if isinstance(value, int) else value
    if isinstance(indices, list | tuple) and not 0 < len({str(index).strip() for index in indices}) == len(indices):
        raise ValueError("expected each device once, as in 2,3")
    return indices


# Paths are kept absolute, so that a run's config.yaml repeats the run from any folder.
AbsolutePath = Annotated[Path, AfterValidator(_absolute)]
ModelName = Annotated[str, BeforeValidator(_absolute_if_local), Field(min_length=1)]
Sources = Annotated[
    list[Annotated[str, Field(min_length=1), BeforeValidator(_absolute_source)]],
    Field(min_length=1),
    BeforeValidator(as_list),
    PlainSerializer(plain_if_single),
]
Weights = Annotated[list[Annotated[float, Field(gt=0, le=1000)]], BeforeValidator(comma_separated)]
Columns = Annotated[dict[str, str] | list[dict[str, str] | None] | None, _per_source(column_pairs)]
Encodings = Annotated[str | list[str | None] | None, _per_source(_encoding)]
PromptTemplates = Annotated[str | list[str | None] | None, _per_source(_prompt_template)]
PromptTemplate = Annotated[str | None, BeforeValidator(_prompt_template)]
TemplateArgs = Annotated[dict[str, JsonValue] | None, BeforeValidator(read_template_args)]
DeviceIndices = Annotated[list[Annotated[int, Field(ge=0)]] | None, BeforeValidator(_device_list)]
Warmup = Annotated[Annotated[int | float, Field(ge=0)] | None, AfterValidator(_steps_or_share)]


MODES = ("auto", "reference", "fastest")
# `_kernels/candidates.py` says what each is. They are named here too, so that a mistake is refused without torch.
KERNEL_NAMES = {
    "attention": ("sdpa", "tiles", "varlen", "triton", "flex", "native"),
    **dict.fromkeys(("norm", "rotary", "gate", "head"), ("eager", "compiled", "native")),
    "product": ("torch", "native"),
    "experts": ("grouped", "loop"),
    "nf4": ("bitsandbytes", "portable", "triton", "native"),
}


def read_kernels(text: str) -> tuple[str, dict[str, str]]:
    """The mode, and the kernel that is pinned for each operator, from words such as `fastest,attention=tiles`."""
    mode, pins = "auto", {}
    for word in text.lower().replace(" ", "").split(","):
        operator, _, name = word.partition("=")
        if word in MODES:
            mode = word
        elif operator not in KERNEL_NAMES:
            raise ValueError(
                f"expected {', '.join(MODES)}, or pins such as attention=tiles for any of {', '.join(KERNEL_NAMES)}"
            )
        elif name not in KERNEL_NAMES[operator]:
            raise ValueError(f"the kernels for {operator} are {', '.join(KERNEL_NAMES[operator])}")
        else:
            pins[operator] = name
    return mode, pins


def _checked(text: str) -> str:
    read_kernels(text)
    return text


Kernels = Annotated[str, AfterValidator(_checked)]
