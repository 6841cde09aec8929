import errno
import json
import os
import subprocess
import sys

import pytest
from oracles import column
from safetensors.torch import load_file, save_file
from tiny import save_tiny_model, tiny_model

import tunefork
from tunefork._cli import main
from tunefork._config import TrainSettings


@pytest.fixture
def command(llama, records, tmp_path, monkeypatch, capsys):
    """Runs `tunefork sft` in an empty folder; gives the status, stdout and stderr."""
    monkeypatch.chdir(tmp_path)

    def run(*flags):
        status = main(["sft", "--model", str(llama), "--data", str(records), "--device", "cpu", *map(str, flags)])
        return status, *capsys.readouterr()

    return run


@pytest.mark.parametrize(
    "words",
    [
        ["--help"],
        ["sft", "--help"],
        ["sft", "--model", "m", "--data", "absent.jsonl"],
        ["eval", "m", "--data", "absent.jsonl"],
    ],
)
@pytest.mark.slow
def test_help_and_early_refusals_need_no_torch(words):
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "tunefork", *words], capture_output=True, text=True
    )
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.returncode == (0 if "--help" in words else 2)
    assert "tunefork" in imported
    assert not imported & {"torch", "transformers"}


def test_the_run_folder_holds_what_is_promised(command, tmp_path):
    status, out, err = command("--batch-size", 5, "--no-shuffle")
    run = tunefork.Run(out.strip())
    assert status == 0
    assert run.path.parent == tmp_path / "runs"
    assert "step 3/3" in err
    assert "tokens/s" in err
    assert set(run.config) == {*TrainSettings.model_fields, "loss"} - {"overwrite", "dry_run", "memory"}
    assert (run.config["lr"], run.config["shuffle"]) == (2e-4, False)
    assert (run.info["format"], run.info["status"], run.info["device"]["type"]) == (2, "finished", "cpu")
    assert run.info["data"]["rows"] == 13
    assert all(choice["reason"] for choice in run.info["choices"].values())
    assert column(run, "step") == [1, 2, 3]
    assert {"loss", "grad_norm", "lr", "tokens", "seconds", "peak_memory_bytes"} < set(run.metrics[0])
    assert (run.model_path / "chat_template.jinja").exists()
    assert command()[1] != out


def test_a_run_is_replaced_only_when_asked_and_only_by_one_that_starts(command, tmp_path):
    command("--out", "kept", "--overwrite")
    (tmp_path / "kept" / "notes.txt").write_text("mine")
    run = tunefork.Run(tmp_path / "kept")
    before = run.metrics
    for flags, cause in [
        ([], "already holds a run"),
        (["--config", "kept/config.yaml"], "already holds a run"),
        (["--overwrite", "--data", "absent.jsonl"], "absent.jsonl"),
        (["--overwrite", "--model", "kept"], "which this job reads"),
    ]:
        status, _, err = command("--out", "kept", *flags)
        assert (status, cause in err, run.metrics) == (2, True, before)
    assert command("--out", "kept", "--overwrite", "--steps", 1, "--adapter", "none")[0] == 0
    assert len(run.metrics) == 1
    assert not (run.model_path / "adapter_config.json").exists()
    assert (run.path / "notes.txt").read_text() == "mine"


def test_a_folder_with_someone_elses_model_is_left_alone(command, tmp_path):
    (tmp_path / "model").mkdir()
    (tmp_path / "model" / "net.py").touch()
    status, _, err = command("--out", ".", "--overwrite")
    assert status == 2
    assert "model/net.py, which tunefork did not write" in err


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--bach-size", "4"], "Did you mean --batch-size?"),
        (["--learning_rate=1e-4"], "Did you mean --lr?"),
        (["stray"], "Unexpected 'stray'"),
        (["--lr"], "expected one argument"),
        (["--lr", "nan"], "--lr cannot be 'nan'"),
        (["--batch-size", "0"], "greater than or equal to 1"),
        (["--schedule", "cos"], "'cosine', 'linear' or 'constant'"),
        (["--columns", "question"], "prompt=question"),
        (["--eval-every", "2"], "--eval-data"),
        (["--device", "quantum:3"], "finds"),
        (["--model", "./nowhere/at/all"], "Cannot load the model"),
        (["--chat-template", "absent.jinja"], "absent.jinja"),
        (["--config", "absent.yaml"], "absent.yaml"),
        (["--max-length", "3"], "left to use"),
    ],
)
def test_a_bad_request_is_refused_with_its_cause(command, tmp_path, flags, cause):
    status, out, err = command(*flags)
    assert (status, out) == (2, "")
    assert cause in err
    assert not list(tmp_path.iterdir())


def test_a_message_never_passes_on_terminal_escapes(command):
    assert "\x1b" not in command("--data", "\x1b[2Jabsent.jsonl")[2]


def test_a_broken_model_is_refused(command, tmp_path):
    folder = save_tiny_model(tmp_path / "broken")
    weights = load_file(folder / "model.safetensors")
    del weights["model.norm.weight"]
    save_file(weights, folder / "model.safetensors")
    assert "model.norm.weight" in command("--model", folder)[2].partition("error:")[2]
    (folder / "model.safetensors").write_bytes(b"cut short")
    assert "Cannot load the model" in command("--model", folder)[2]
    tiny_model().save_pretrained(tmp_path / "bare")
    assert command("--model", tmp_path / "bare")[0] == 2


def test_a_models_own_code_runs_only_when_asked(command, tmp_path):
    folder = save_tiny_model(tmp_path / "remote")
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    (folder / "config.json").write_text(json.dumps({"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}))
    status, _, err = command("--model", folder)
    assert (status, "--trust-remote-code" in err, (tmp_path / "ran").exists()) == (2, True, False)


def test_a_folder_that_cannot_be_entered_and_a_name_that_is_too_long_are_refused(sft, tmp_path, monkeypatch):
    with pytest.raises(tunefork.RefusedError, match="too long"):
        sft(out=tmp_path / ("a" * 300))
    stat = os.stat

    def denying(path, **options):  # The tests may run as root, whom no mode stops.
        if "locked" in str(path):
            raise PermissionError(errno.EACCES, "Permission denied", str(path))
        return stat(path, **options)

    monkeypatch.setattr(os, "stat", denying)
    for name in ("model", "data", "out"):
        with pytest.raises(tunefork.RefusedError, match="Permission denied"):
            sft(**{name: tmp_path / "locked" / "inside"})
    assert main(["report", str(tmp_path / "locked")]) == 2
