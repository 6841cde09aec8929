"""The vendor and the objective of docs/architecture.md, added as the page says and then used."""

import importlib.util
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from oracles import column, eager_logprobs, flat, saved_weights, stopping_after
from tiny import tiny_model

import tunefork
from tunefork import RefusedError, _cli
from tunefork._cli import commands, main
from tunefork._commands.train import trainer
from tunefork._devices import choose_device, choose_precision, detection
from tunefork._objectives import methods
from tunefork._objectives.methods import METHODS

PAGE = Path(__file__).parents[2] / "docs" / "architecture.md"


@pytest.fixture
def follow(tmp_path, monkeypatch):
    """Adds a section's file to its package, and gives its lines for the table."""
    added = []

    def add(heading):
        section = PAGE.read_text().split(f"\n### {heading}\n")[1].split("\n### ")[0]
        code, line = re.findall(r"```python\n(.*?)```", section, re.DOTALL)
        path = Path(re.match(r"# src/(\S+)\n", code)[1])
        (tmp_path / path.name).write_text(code)
        package = importlib.import_module(".".join(path.parent.parts))
        monkeypatch.setattr(package, "__path__", [*package.__path__, str(tmp_path)])
        added.append((package, path.stem))
        return line

    yield add
    for package, name in added:
        sys.modules.pop(f"{package.__name__}.{name}", None)
        vars(package).pop(name, None)


def entry(lines, module):
    """What the last line means within a table of that module, after any imports above it."""
    *imports, line = lines.splitlines()
    names = dict(vars(module))
    exec("\n".join(imports), names)
    return next(iter(eval(f"{{{line}}}", names).items()))


@pytest.fixture
def focal(follow, monkeypatch, llama, records):
    """The start of a command line for the new method."""
    monkeypatch.setitem(METHODS, *entry(follow("Adding an objective"), methods))
    # The commands are listed at import, so a copy of their module is imported anew.
    fresh = importlib.util.module_from_spec(commands.__spec__)
    commands.__spec__.loader.exec_module(fresh)
    monkeypatch.setattr(_cli, "COMMANDS", fresh.COMMANDS)
    return ["focal", f"--model={llama}", f"--data={records}", "--device=cpu", "--precision=fp32", "--lr=1e-2"]


def test_the_new_objectives_loss_equals_a_hand_calculation(focal, llama, records, tmp_path):
    flags = ["--gamma=30", "--steps=1", "--batch-size=13", "--micro-tokens=60", f"--out={tmp_path / 'run'}"]
    assert main([*focal, *flags]) == 0
    model, rows = tiny_model(), tunefork.preview(model=llama, data=records)
    with torch.no_grad():
        p = torch.cat([eager_logprobs(model, row["ids"], row["trained"]) for row in rows]).double().exp()
    expected = float(-((1 - p) ** 30 * p.log()).mean())
    assert expected < 0.99 * float(-p.log().mean())
    assert column(tunefork.Run(tmp_path / "run"), "loss") == pytest.approx([expected], rel=1e-5)


@pytest.mark.slow
def test_the_new_objective_resumes_with_its_setting(focal, tmp_path):
    unbroken, stopped = tunefork.Run(tmp_path / "unbroken"), tunefork.Run(tmp_path / "stopped")
    assert main([*focal, "--gamma=30", "--steps=4", f"--out={unbroken.path}"]) == 0
    with stopping_after(2):
        trainer("focal")(config=unbroken.path / "config.yaml", out=stopped.path)
    assert main(["resume", str(stopped.path)]) == 0
    assert (stopped.config["gamma"], stopped.info["status"]) == (30, "finished")
    assert column(stopped, "loss") == column(unbroken, "loss")
    assert torch.equal(flat(saved_weights(stopped)), flat(saved_weights(unbroken)))


@pytest.mark.slow
def test_the_new_objectives_help_loads_no_torch(follow, tmp_path):
    *imports, line = follow("Adding an objective").splitlines()
    script = f"""
import atexit, sys
from tunefork import _objectives
from tunefork._objectives.methods import METHODS
_objectives.__path__.append({str(tmp_path)!r})
{"".join(imports)}
METHODS.update({{{line}}})
from tunefork._cli import main
atexit.register(lambda: print("has torch:", "torch" in sys.modules))
main(["focal", "--help"])
"""
    shown = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert "--gamma" in shown
    assert "How fast a token's weight falls" in " ".join(shown.split())
    assert shown.endswith("has torch: False\n")


def test_the_new_vendor_is_chosen_and_its_differences_take_effect(follow, device, monkeypatch):
    kind, name = entry(follow("Adding a vendor"), detection)
    if device.type != kind:
        # Without the simulator, the CPU stands in for the plug-in.
        kind = "cpu"
        monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda check_available=False: torch.device(kind))
        monkeypatch.setattr(torch.accelerator, "device_count", lambda: 1)
    before = choose_device("auto").value
    assert before.vendor == "unknown"
    assert choose_precision("bf16", before).value.name == "bf16"

    monkeypatch.setitem(detection._VENDORS, kind, name)
    acme = choose_device("auto").value
    assert (acme.vendor, acme.type, acme.saturating_tokens) == ("Acme", kind, 1024)
    assert choose_precision("auto", acme).value.name != "bf16"
    with pytest.raises(RefusedError, match="also sum in bf16"):
        choose_precision("bf16", acme)
