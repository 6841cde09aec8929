"""Prints options.md from the commands and their settings. `make docs` writes it."""

from typing import Any, Literal, get_args, get_origin

from pydantic.fields import FieldInfo

from tunefork._cli.commands import COMMANDS
from tunefork._cli.parsing import Command
from tunefork._config import Settings, TrainSettings, flag

_OPENING = """\
<!-- Written by `make docs` from the settings in the code. Edit those, not this page. -->

# Options

In Python and in a `--config` file, `--batch-size` is `batch_size`. A switch has an opposite, as in `--no-shuffle`.
An option is described where it first appears, and only named after that.
If you know a setting by its name in TRL, see [Coming from TRL](guides/from-trl.md)."""
_HEADER = "| Option | Default | Meaning |\n|---|---|---|"


def _row(*cells: str) -> str:
    return "| " + " | ".join(" ".join(cell.split()).replace("|", r"\|") for cell in cells) + " |"


def _setting_row(name: str, field: FieldInfo) -> str:
    meaning, _, default = (field.description or "").partition(" Default: ")
    if field.is_required():
        default = "required"
    elif isinstance(field.default, bool):
        default = default or ("on" if field.default else "off")
    elif field.default not in (None, []):
        default = f"`{field.default}`"
    choices = " " + "|".join(get_args(field.annotation)) if get_origin(field.annotation) is Literal else ""
    return _row(f"`{flag(name)}{choices}`", default.rstrip("."), meaning)


def _argument_row(name: str, options: dict[str, Any]) -> str:
    value = options.get("metavar") or "|".join(options.get("choices", ()))
    if not name.startswith("-"):
        return _row(f"`{name}`", "required", options["help"])
    meaning, _, default = options["help"].partition(" Default: ")
    return _row(f"`{name} {value}`" if value else f"`{name}`", default.rstrip("."), meaning)


def _groups(kind: type[Settings]) -> dict[str, dict[str, str]]:
    """The rows of each class that declares settings, under its docstring, as in `--help`."""
    left, groups = dict(kind.model_fields), {}
    for part in reversed(kind.__mro__):
        if names := [name for name in vars(part).get("__annotations__", {}) if name in left]:
            groups[str(part.__doc__)] = {flag(name): _setting_row(name, left.pop(name)) for name in names}
    return groups


def _rows(command: Command) -> dict[str, str]:
    rows = {name: _argument_row(name, options) for name, options in command.arguments.items()}
    given_as_words = {flag(name) for name in command.arguments}
    for group in _groups(command.settings).values() if command.settings else ():
        rows |= {name: row for name, row in group.items() if name not in given_as_words}
    return rows


def _command_section(name: str, command: Command, described_in: dict[str, str]) -> list[str]:
    usage = f"tunefork {name} {command.usage}".strip()
    parts = [f"## `{name}`", f"`{usage}`: {command.summary or command.run.__doc__}"]
    trains = command.settings is not None and issubclass(command.settings, TrainSettings)
    if trains:
        with_adapter, without = (f"{lr:.0e}".replace("e-0", "e-") for lr in command.settings.default_lrs)
        parts.append(
            f"It takes all [training options](#training). `--lr` is {with_adapter} with LoRA, "
            f"and {without} with `--adapter none`."
            + " An encoder has [other rates](reference/heads.md)."
            * hasattr(command.settings, "encoder_lrs")
        )
    own, named = [], {}
    for option, row in _rows(command).items():
        if row not in described_in or not option.startswith("-"):
            described_in[row] = name
            own.append(row)
        elif not (trains and described_in[row] == "training"):
            named.setdefault(described_in[row], []).append(f"`{option}`")
    parts += ["\n".join([_HEADER, *own])] if own else []
    return parts + [f"As for [{place}](#{place}): {', '.join(options)}." for place, options in named.items()]


def page() -> str:
    config = _argument_row("--config", COMMANDS["sft"].arguments["--config"])
    parts, described_in = [_OPENING, "## Training", f"{_HEADER}\n{config}"], {config: "training"}
    for title, rows in _groups(TrainSettings).items():
        parts += [f"### {title}", "\n".join([_HEADER, *rows.values()])]
        described_in |= dict.fromkeys(rows.values(), "training")
    for name, command in COMMANDS.items():
        parts += _command_section(name, command, described_in)
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    print(page(), end="")
