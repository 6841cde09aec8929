"""A function's keywords, with their types, defaults and help, from the settings that it takes."""

import inspect
import os
from collections.abc import Callable
from pathlib import Path
from textwrap import fill
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, TypeVar, Union, get_args, get_origin

from pydantic.fields import FieldInfo

from tunefork._config.types import Settings
from tunefork._core.errors import refusing_unusable_paths

FilePath = str | os.PathLike[str]
F = TypeVar("F", bound=Callable[..., Any])

_PATH = "str | os.PathLike[str]"
_FUNCTIONS = f"{_PATH} | Callable[..., Any] | Sequence[{_PATH} | Callable[..., Any]]"
_CALLBACK = "str | Callable[[dict[str, Any]], object]"
_WORDS = "str | Sequence[str]"
# What may be given, where that is more than what the setting holds once it is read.
_GIVEN_AS = {
    "model": f"{_PATH} | torch.nn.Module",
    "tokenizer": f"{_PATH} | SavesItself",
    **dict.fromkeys(("base", "teacher"), _PATH),
    "adapter": "Literal['lora', 'dora', 'eva', 'cpt', 'none'] | SavesItself",
    **dict.fromkeys(("data", "eval_data"), f"{_PATH} | Iterable[Any] | HasRows"),
    **dict.fromkeys(("reward", "metric", "eval_metric", "tools"), _FUNCTIONS),
    "callbacks": f"{_CALLBACK} | Sequence[{_CALLBACK}]",
    "optimizer": "str | Callable[[list[torch.nn.Parameter], float], torch.optim.Optimizer]",
    "columns": "str | Mapping[str, str] | Sequence[str | Mapping[str, str] | None]",
    "template_args": f"{_WORDS} | Mapping[str, Any]",
    "kernels": "str | Mapping[str, str]",
    "memory": "int | str",
}
_ANY_LOSS = "str | Callable[[torch.Tensor], torch.Tensor]"


def with_keywords_of(kind: type[Settings], is_open: bool = False) -> Callable[[F], F]:
    """For `inspect.signature` and `help`. A function that `is_open` takes other keywords too.

    A path among the keywords that cannot be used is refused.
    """

    def describe(function: F) -> F:
        signature = inspect.signature(function)
        *own, others = signature.parameters.values()
        named = {name: field for name, field in kind.model_fields.items() if name not in signature.parameters}
        keywords = [
            inspect.Parameter(
                name, inspect.Parameter.KEYWORD_ONLY, default=_default(field), annotation=_type(name, field)
            )
            for name, field in named.items()
        ]
        vars(function).update(__signature__=signature.replace(parameters=[*own, *keywords, others]), is_open=is_open)
        lines = (fill(f"{name}: {field.description}", 116, subsequent_indent="    ") for name, field in named.items())
        function.__doc__ = inspect.cleandoc(function.__doc__ or "") + "\n\n" + "\n".join(lines)
        return refusing_unusable_paths()(function)

    return describe


def _default(field: FieldInfo) -> Any:
    """A required setting may come from `config`."""
    return None if field.is_required() else field.default


def _type(name: str, field: FieldInfo) -> str:
    spelled = _GIVEN_AS.get(name) or _spelled(field.annotation)
    if name == "loss" and field.annotation in (str, str | None):
        spelled = _ANY_LOSS
    return spelled + " | None" * (_default(field) is None)


def _spelled(annotation: Any) -> str:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        return _spelled(arguments[0])
    if origin in (Union, UnionType):
        return " | ".join(dict.fromkeys(_spelled(each) for each in arguments if each is not NoneType))
    if origin is Literal:
        return f"Literal[{', '.join(map(repr, arguments))}]"
    if origin is list:  # As text with commas, as one value, or as several.
        return " | ".join(dict.fromkeys(["str", item := _spelled(arguments[0]), f"Sequence[{item} | None]"]))
    if origin is dict:
        return f"{_WORDS} | Mapping[str, {_spelled(arguments[1])}]"
    return _PATH if annotation is Path else annotation.__name__
