"""The command line. Its flags are made from the settings, which alone check the values."""

import argparse
import os
import sys
from collections.abc import Callable, Sequence
from importlib.metadata import version
from typing import Any, Literal, NoReturn, get_args, get_origin

from pydantic.fields import FieldInfo

from tunefork import _api
from tunefork._config import DataSettings, Settings, TrainSettings, flag, nearest_setting, read_settings
from tunefork._errors import RefusedError, TuneforkError, did_you_mean
from tunefork._terminal import printable, say

_INTERRUPTED, _PIPE_CLOSED = 130, 141


def main(argv: Sequence[str] | None = None) -> int:
    try:
        _dispatch(sys.argv[1:] if argv is None else argv)
        sys.stdout.flush()
    except TuneforkError as error:
        say(f"error: {error}", style="red")
        return error.exit_status
    except KeyboardInterrupt:
        say("Stopped.")
        return _INTERRUPTED
    except BrokenPipeError:
        # The reader has had enough, as in `| head`. Python would complain again as it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _PIPE_CLOSED
    return 0


def _sft(**given: Any) -> None:
    print(printable(str(_api.sft(**given).path)))


def _preview(json: bool, rows: int | None, config: str | None = None, **given: Any) -> None:
    from tunefork._jobs.preview import run_preview

    run_preview(read_settings(DataSettings, given, config), json, rows)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise RefusedError(f"{message}. See `{self.prog} --help`.")


def _dispatch(argv: Sequence[str]) -> None:
    parser = _Parser(prog="tunefork", description=sys.modules["tunefork"].__doc__, allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"tunefork {version('tunefork')}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND")

    def add(name: str, summary: str, run: Callable[..., None], kind: type[Settings]) -> argparse.ArgumentParser:
        usage = "%(prog)s --model MODEL --data DATA [options]"
        command = commands.add_parser(name, help=summary, description=summary, usage=usage, allow_abbrev=False)
        command.set_defaults(run=run, kind=kind)
        command.add_argument("--config", metavar="FILE", help="A YAML file of settings; flags override it.")
        _add_settings(command, kind)
        return command

    add("sft", "Fine-tune a model on example replies.", _sft, TrainSettings)
    preview = add("preview", "Show which tokens would be trained.", _preview, DataSettings)
    preview.add_argument("--json", action="store_true", help="One line for each sequence: row, ids and trained.")
    preview.add_argument("--rows", type=int, metavar="N", help="Records to show. Default: 5, or all with --json.")

    if argv and not argv[0].startswith("-") and argv[0] not in commands.choices:
        raise RefusedError(f"Unknown command {argv[0]!r}.{did_you_mean(argv[0], commands.choices)}")
    parsed, unknown = parser.parse_known_args(argv or ["--help"])
    given = vars(parsed)
    if "run" not in given:
        parser.error("A command must come first")
    run, kind = given.pop("run"), given.pop("kind")
    if unknown:
        _refuse_unknown(unknown[0], kind)
    run(**given)


def _refuse_unknown(word: str, kind: type[Settings]) -> NoReturn:
    if not word.startswith("-"):
        raise RefusedError(f"Unexpected {word!r}: each value follows its option, as in --data FILE.")
    option = word.partition("=")[0]
    name = option.lstrip("-").replace("-", "_")
    raise RefusedError(f"Unknown option {option}.{nearest_setting(name, kind, as_flag=True)}")


def _add_settings(parser: argparse.ArgumentParser, kind: type[Settings]) -> None:
    """One group of flags for each class that declares settings, titled by its docstring."""
    for part in reversed(kind.__mro__):
        if names := [name for name in vars(part).get("__annotations__", {}) if name in kind.model_fields]:
            group = parser.add_argument_group(part.__doc__)
            for name in names:
                # Flags that are not given stay absent, so that a config file's values show through.
                group.add_argument(flag(name), default=argparse.SUPPRESS, **_describe(kind.model_fields[name]))


def _describe(field: FieldInfo) -> dict[str, Any]:
    text = (field.description or "").replace("%", "%%")
    if field.annotation in (bool, bool | None):
        return {"help": text, "action": argparse.BooleanOptionalAction}
    if not field.is_required() and field.default is not None:
        text += f" Default: {field.default}."
    is_choice = get_origin(field.annotation) is Literal
    return {"help": text, "metavar": "|".join(get_args(field.annotation)) if is_choice else None}
