"""Turning words into a call. Flags are made from the settings, which alone check the values."""

import argparse
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from importlib.metadata import version
from typing import Any, Literal, NoReturn, get_args, get_origin

from pydantic.fields import FieldInfo

from tunefork._config import Settings, flag
from tunefork._config.reading import nearest_setting
from tunefork._config.settings import PER_SOURCE_SETTINGS, REWARD_SETTINGS, SOURCE_SETTINGS
from tunefork._core.errors import RefusedError, did_you_mean

_TAKE_SEVERAL = {*SOURCE_SETTINGS, *REWARD_SETTINGS, "callbacks", "tools", "template_args"}
_TAKE_SEVERAL |= {"against", "benchmark", "choices", "sampler"}


@dataclass(frozen=True)
class Command:
    """`run` returns the exit status, and its docstring is the command's help unless there is a `summary`."""

    run: Callable[..., int]
    usage: str = ""
    settings: type[Settings] | None = None
    # What is no setting, as argparse takes it.
    arguments: dict[str, dict[str, Any]] = field(default_factory=dict)
    summary: str | None = None
    # Where the settings depend on the command's first word.
    settings_after: dict[str, type[Settings]] = field(default_factory=dict)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise RefusedError(f"{message}. See `{self.prog} --help`.")


def parse(argv: Sequence[str], commands: dict[str, Command], description: str | None) -> Callable[[], int]:
    parser = _Parser(prog="tunefork", description=description, allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"tunefork {version('tunefork')}")
    parsers = parser.add_subparsers(title="commands", metavar="COMMAND", dest="command", required=True)
    starts_with_flag = len(argv) > 1 and argv[1].startswith("-")
    if len(argv) > 1 and argv[0] in commands and (kind := commands[argv[0]].settings_after.get(argv[1])):
        commands = commands | {argv[0]: replace(commands[argv[0]], settings=kind)}
    for name, command in commands.items():
        summary = command.summary or command.run.__doc__
        usage = f"%(prog)s {command.usage}".rstrip() + " [options]"
        own = parsers.add_parser(name, help=summary, description=summary, usage=usage, allow_abbrev=False)
        for argument, options in command.arguments.items():
            own.add_argument(argument, **options)
        if command.settings:
            # In `resume --data FILE DIR`, the last word is no source.
            awaits_word = any(not argument.startswith("-") for argument in command.arguments) and starts_with_flag
            _add_settings(own, command.settings, command.arguments, sources_take=1 if awaits_word else "+")

    if argv and not argv[0].startswith("-") and argv[0] not in commands:
        raise RefusedError(f"Unknown command {argv[0]!r}.{did_you_mean(argv[0], commands)}")
    parsed, unknown = parser.parse_known_args(argv or ["--help"])
    given = vars(parsed)
    command = commands[given.pop("command")]
    if unknown:
        _refuse_unknown(unknown[0], command)
    return partial(command.run, **given)


def _refuse_unknown(word: str, command: Command) -> NoReturn:
    if not word.startswith("-"):
        raise RefusedError(f"Unexpected {word!r}: the command takes {command.usage or 'only options'}.")
    option = word.partition("=")[0]
    if (name := option.lstrip("-")) in command.arguments:
        raise RefusedError(f"Give the {name} without {option}: the command takes {command.usage}.")
    settings = command.settings.model_fields if command.settings else ()
    known = [*command.arguments, *(flag(name) for name in settings if name not in command.arguments)]
    raise RefusedError(f"Unknown option {option}.{nearest_setting(option, known, flag)}")


def _add_settings(
    parser: argparse.ArgumentParser, kind: type[Settings], taken: Collection[str], sources_take: int | str
) -> None:
    """One group of flags for each class that declares settings, titled by its docstring. Words give the `taken`."""
    left = set(kind.model_fields) - set(taken)
    for part in reversed(kind.__mro__):
        if names := [name for name in vars(part).get("__annotations__", {}) if name in left]:
            left -= set(names)
            group = parser.add_argument_group(part.__doc__)
            for name in names:
                options = _describe(kind.model_fields[name])
                is_per_source = name in PER_SOURCE_SETTINGS and "data" in kind.model_fields
                if is_per_source or name in _TAKE_SEVERAL:
                    options |= {"action": "extend", "nargs": sources_take}
                elif name == "image":
                    options |= {"action": "append"}
                # Flags that are not given stay absent, so that a config file's values show through.
                group.add_argument(flag(name), default=argparse.SUPPRESS, **options)


def _describe(info: FieldInfo) -> dict[str, Any]:
    text = (info.description or "").replace("%", "%%")
    if info.annotation in (bool, bool | None):
        return {"help": text, "action": argparse.BooleanOptionalAction}
    if not info.is_required() and info.default not in (None, []):
        text += f" Default: {info.default}."
    is_choice = get_origin(info.annotation) is Literal
    return {"help": text, "metavar": "|".join(get_args(info.annotation)) if is_choice else None}
