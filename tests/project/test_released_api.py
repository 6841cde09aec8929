"""What a program that was written against the first release relies on.

That release's own code wrote `fixtures/release-1/`. Things may be added to tunefork, but none of these may change.
"""

import inspect
import json
from functools import reduce
from pathlib import Path

import pytest
from oracles import column
from pydantic_core import to_jsonable_python

import tunefork
from tunefork._cli.commands import COMMANDS
from tunefork._cli.parsing import parse

FIXTURES = Path(__file__).parents[1] / "fixtures"
API = json.loads((FIXTURES / "release-1" / "api.json").read_text())
CURVES = json.loads((FIXTURES / "release-1" / "curves.json").read_text())


def options_of(command):
    released = API["commands"][command]
    return (API["training_options"] if released["trains"] else {}) | released["options"]


@pytest.mark.parametrize("name", API["names"])
def test_a_public_name_takes_the_arguments_that_it_took(name):
    assert name.partition(".")[0] in tunefork.__all__
    found = reduce(getattr, name.split("."), tunefork)
    if released := API["names"][name]:
        stars = {inspect.Parameter.VAR_POSITIONAL: "*", inspect.Parameter.VAR_KEYWORD: "**"}
        now = [
            stars.get(each.kind, "") + each.name + ("" if each.default is each.empty else f"={each.default!r}")
            for each in inspect.signature(found).parameters.values()
        ]
        assert [each for each in now if each in released] == released
        assert all("=" in each for each in now if each not in released)


def test_errors_keep_their_family_and_exit_status():
    errors = tunefork.RunFailedError("x"), tunefork.RefusedError("x"), tunefork.RunStoppedError("x")
    assert all(isinstance(error, tunefork.TuneforkError) for error in errors)
    assert [error.exit_status for error in errors] == [1, 2, 130]


@pytest.mark.parametrize("command", API["commands"])
def test_a_command_keeps_its_keywords_and_their_defaults(command):
    kind = COMMANDS[command].settings
    fields = kind.model_fields.items() if kind else ()
    now = {name: "required" if field.is_required() else to_jsonable_python(field.default) for name, field in fields}
    released = options_of(command)
    assert {name: now.get(name, "gone") for name in released} == released
    assert [name for name in now.keys() - released if now[name] == "required"] == []


@pytest.mark.parametrize("command", API["commands"])
def test_a_command_keeps_its_flags(command, capsys):
    with pytest.raises(SystemExit):
        parse([command, "--help"], COMMANDS, None)
    shown = capsys.readouterr().out.replace(",", " ").split()
    arguments = API["commands"][command]["arguments"]
    flags = ["--" + name.replace("_", "-") for name in options_of(command) if name not in arguments]
    assert [name for name in arguments + flags if name not in shown] == []


@pytest.mark.slow
@pytest.mark.parametrize("name", CURVES)
def test_a_method_gives_the_released_loss_curve(name, tmp_path, monkeypatch):
    monkeypatch.chdir(FIXTURES / "format-1")
    released = CURVES[name]
    train = getattr(tunefork, released["method"])
    run = train(model="base", device="cpu", precision="fp32", out=tmp_path, **released["settings"])
    assert column(run, "loss") == pytest.approx(released["loss"], rel=1e-5, abs=1e-6)
    assert column(run, "grad_norm") == pytest.approx(released["grad_norm"], rel=1e-4)
