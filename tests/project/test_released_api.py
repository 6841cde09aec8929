"""What a program that was written against a release relies on.

Each release's own code wrote its folder in `fixtures/`. Things may be added to tunefork, but these may change only
with an upgrade step in CHANGELOG.md.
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
from tunefork._config import flag

FIXTURES = Path(__file__).parents[1] / "fixtures"
RELEASES = {path.name: json.loads((path / "api.json").read_text()) for path in sorted(FIXTURES.glob("release-*"))}
CURVES = {
    f"{release} {name}": curve
    for release in RELEASES
    for name, curve in json.loads((FIXTURES / release / "curves.json").read_text()).items()
}
# By command. The changelog has the upgrade step of each.
REMOVED = {"eval": {"reward"}, "predict": {"reward"}}
REMOVED_EVERYWHERE = {"data_rules"}
NEW_DEFAULTS = {command: {"max_new_tokens": None} for command in ("eval", "predict", "chat")}
NEW_DEFAULTS["eval"] |= {"data": []}


def options_of(release, command):
    api = RELEASES[release]
    options = (api["training_options"] if api["commands"][command]["trains"] else {}) | api["commands"][command][
        "options"
    ]
    removed = REMOVED.get(command, set()) | REMOVED_EVERYWHERE
    return {name: default for name, default in options.items() if name not in removed}


def each_of(part):
    return [(release, name) for release, api in RELEASES.items() for name in api[part]]


@pytest.mark.parametrize(("release", "name"), each_of("names"))
def test_a_public_name_takes_the_arguments_that_it_took(release, name):
    assert name.partition(".")[0] in tunefork.__all__
    found = reduce(getattr, name.split("."), tunefork)
    if released := RELEASES[release]["names"][name]:
        stars = {inspect.Parameter.VAR_POSITIONAL: "*", inspect.Parameter.VAR_KEYWORD: "**"}
        now = [
            stars.get(each.kind, "") + each.name + ("" if each.default is each.empty else f"={each.default!r}")
            for each in inspect.signature(found).parameters.values()
        ]
        assert [each for each in now if each in released] == released
        assert all("=" in each or each.startswith("**") for each in now if each not in released)


def test_errors_keep_their_family_and_exit_status():
    errors = tunefork.RunFailedError("x"), tunefork.RefusedError("x"), tunefork.RunStoppedError("x")
    assert all(isinstance(error, tunefork.TuneforkError) for error in errors)
    assert [error.exit_status for error in errors] == [1, 2, 130]


# The keywords of a command without settings are those of its function, which the test above covers.
@pytest.mark.parametrize(("release", "command"), [each for each in each_of("commands") if options_of(*each)])
def test_a_command_keeps_its_keywords_and_their_defaults(release, command):
    fields = COMMANDS[command].settings.model_fields.items()
    now = {name: "required" if field.is_required() else to_jsonable_python(field.default) for name, field in fields}
    released = options_of(release, command) | NEW_DEFAULTS.get(command, {})
    released |= {"parallel": "auto"} if "parallel" in released else {}
    assert {name: now.get(name, "gone") for name in released} == released
    assert [name for name in now.keys() - released if now[name] == "required"] == []


@pytest.mark.parametrize(("release", "command"), each_of("commands"))
def test_a_command_keeps_its_flags(release, command, capsys):
    with pytest.raises(SystemExit):
        parse([command, "--help"], COMMANDS, None)
    shown = capsys.readouterr().out.replace(",", " ").split()
    arguments = RELEASES[release]["commands"][command]["arguments"]
    flags = ["--" + name.replace("_", "-") for name in options_of(release, command) if name not in arguments]
    assert [name for name in arguments + flags if name not in shown and name != "method"] == []  # Shown as its choices.


def test_the_changelog_names_what_was_removed():
    changelog = (FIXTURES.parents[1] / "CHANGELOG.md").read_text()
    assert all(flag(name) in changelog for name in REMOVED_EVERYWHERE.union(*REMOVED.values()))


@pytest.mark.slow
@pytest.mark.parametrize("name", CURVES)
def test_a_method_gives_the_released_loss_curve(name, tmp_path, monkeypatch):
    monkeypatch.chdir(FIXTURES / "format-1")
    released = CURVES[name]
    train = getattr(tunefork, released["method"])
    run = train(model="base", device="cpu", precision="fp32", out=tmp_path, **released["settings"])
    assert column(run, "loss") == pytest.approx(released["loss"], rel=1e-5, abs=1e-6)
    assert column(run, "grad_norm") == pytest.approx(released["grad_norm"], rel=1e-4)
