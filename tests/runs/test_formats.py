"""Folders that tunefork wrote in format 1 must open and resume for good. See fixtures/make_format_1.py."""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch
from oracles import column, eager_logprobs, flat, relative_gap, saved_weights
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import tunefork
from tunefork._cli import main

FROZEN = Path(__file__).parents[1] / "fixtures" / "format-1"
METRICS = json.loads((FROZEN / "figures.json").read_text())


@pytest.fixture
def copy(tmp_path):
    return shutil.copytree(FROZEN, tmp_path / "copy")


@pytest.fixture
def finished(copy, monkeypatch):
    """Its paths are relative to the folder that holds it."""
    monkeypatch.chdir(copy)
    return tunefork.Run(copy / "finished-sft")


def held_out_loss(model):
    rows = tunefork.preview(model="base", data="records.jsonl")
    with torch.no_grad():
        return -float(torch.cat([eager_logprobs(model, row["ids"], row["trained"]) for row in rows]).mean())


def test_the_fixtures_are_small_and_name_no_machines_path():
    files = [path for path in FROZEN.rglob("*") if path.is_file()]
    assert sum(path.stat().st_size for path in files) < 300_000
    assert [path for path in files if re.search(rb"""["' ]/[a-z]{3,}/""", path.read_bytes())] == []


def test_a_finished_run_opens(finished):
    assert (finished.info["format"], finished.info["method"], finished.info["status"]) == (1, "sft", "finished")
    assert finished.config["rank"] == 2
    assert column(finished, "loss") == METRICS["sft"]["loss"]


def test_both_runs_are_drawn_and_compared(finished, copy):
    page = tunefork.report(finished, copy / "stopped-dpo", out=copy / "page.html").read_text()
    assert "finished-sft" in page
    assert "stopped-dpo" in page
    assert tunefork.compare(finished, shutil.copytree(finished.path, copy / "again"))["agree"]
    assert not tunefork.compare(finished, copy / "stopped-dpo")["agree"]


def test_a_finished_run_gives_its_recorded_loss_with_peft_alone(finished):
    base = AutoModelForCausalLM.from_pretrained("base")
    model = PeftModel.from_pretrained(base, finished.model_path, torch_device="cpu")
    assert held_out_loss(model) == pytest.approx(METRICS["sft"]["eval_loss"][-1], rel=1e-5)


def test_a_finished_run_exports_to_its_recorded_loss(finished, copy):
    tunefork.export(finished, out=copy / "merged", device="cpu")
    model = AutoModelForCausalLM.from_pretrained(copy / "merged")
    assert held_out_loss(model) == pytest.approx(METRICS["sft"]["eval_loss"][-1], rel=1e-5)


@pytest.mark.parametrize(
    "ranks", [[], pytest.param(["--nproc=3", "--parallel=fsdp"], marks=pytest.mark.slow)], ids=["1 rank", "FSDP on 3"]
)
def test_a_stopped_run_resumes_to_the_unbroken_runs_metrics(copy, ranks):
    run = tunefork.Run(copy / "stopped-dpo")
    saved = load_file(run.path / "checkpoints" / "step-3" / "tensors-1.safetensors")
    assert any(name.startswith("objective.") for name in saved)

    moved = [f"--model={copy / 'base'}", f"--data={copy / 'pairs.jsonl'}"]
    assert main(["resume", str(run.path), *moved, *ranks]) == 0
    assert run.info["status"] == "finished"
    # A run that set its checkpoint aside and began again would reach the same metrics.
    assert [stretch["until_step"] for stretch in run.info["earlier_stretches"]] == [3]
    for key, recorded in METRICS["dpo"].items():
        assert column(run, key) == pytest.approx(recorded, rel=1e-4), key
    assert run.info["update_norm"] == pytest.approx(METRICS["dpo_update_norm"], rel=1e-3)
    found, expected = flat(saved_weights(run)), flat(load_file(copy / "unbroken-dpo.safetensors"))
    assert relative_gap(found, expected) * float(expected.norm()) < 1e-3 * METRICS["dpo_update_norm"]
