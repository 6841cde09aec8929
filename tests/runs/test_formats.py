"""Folders that a release wrote must open and resume for good. The scripts in fixtures/ say how they were made."""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch
from oracles import column, eager_logprobs, flat, relative_gap, saved_weights, stopping_after
from peft import PeftModel
from safetensors.torch import load_file
from tiny import write_jsonl
from transformers import AutoModelForCausalLM

import tunefork
from tunefork._cli import main
from tunefork._generation.sampling import Sampler

FROZEN = Path(__file__).parents[1] / "fixtures" / "format-1"
KINDS = FROZEN.with_name("format-1-kinds")
FORMAT_2 = FROZEN.with_name("format-2")
RELEASE_2 = FROZEN.with_name("release-2")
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


@pytest.mark.parametrize(
    ("folder", "most"), [(FROZEN, 300_000), (KINDS, 800_000), (RELEASE_2, 100_000), (FORMAT_2, 1_500_000)]
)
def test_the_fixtures_are_small_and_name_no_machines_path(folder, most):
    files = [path for path in folder.rglob("*") if path.is_file()]
    assert sum(path.stat().st_size for path in files) < most
    assert [path for path in files if re.search(rb"""["' ]/[a-z]{3,}/""", path.read_bytes())] == []


def test_a_finished_run_opens(finished):
    assert (finished.info["format"], finished.info["method"], finished.info["status"]) == (2, "sft", "finished")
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


@pytest.mark.usefixtures("warm_ranks")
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


def placed(folder, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "kinds")
    for path in (*copy.rglob("*.json"), *copy.rglob("*.yaml")):
        path.write_bytes(path.read_bytes().replace(b"@HERE@", bytes(copy)))
    return copy


@pytest.fixture
def kinds(tmp_path):
    return placed(KINDS, tmp_path)


@pytest.fixture(scope="module")
def second(tmp_path_factory):
    """Each test has its own runs in this copy of format 2."""
    return placed(FORMAT_2, tmp_path_factory.mktemp("second"))


@pytest.mark.parametrize(
    "method", ["sft", "dpo", "kto", "reward", "grpo", "ppo", "distill", "classify", "embed", "rerank"]
)
@pytest.mark.slow
def test_each_methods_run_of_format_2_opens_exports_and_resumes(second, method):
    finished, recorded = tunefork.Run(second / f"finished-{method}"), json.loads((second / "figures.json").read_text())
    resumed = tunefork.resume(second / f"stopped-{method}")
    assert [stretch["until_step"] for stretch in resumed.info["earlier_stretches"]] == [2]
    for key, values in recorded[method].items():
        assert column(finished, key) == values
        assert column(resumed, key) == pytest.approx(values, rel=1e-4, abs=1e-6), key
    assert tunefork.compare(finished, resumed)["agree"]
    assert tunefork.export(finished, out=second / f"merged-{method}", device="cpu")["step"] == 4


@pytest.mark.slow
def test_a_sweep_and_a_checkpoint_in_shards_of_format_2_go_on(second):
    tunefork.resume(second / "stopped-sweep")
    points = json.loads((second / "stopped-sweep" / "sweep.json").read_text())["points"]
    assert [each["status"] for each in points] == ["finished"] * 2
    assert list((second / "finished-in-shards").glob("final_checkpoint/*/shard-*"))
    extended = tunefork.resume(second / "finished-in-shards", epochs=2, nproc=1, parallel="ddp")
    recorded = json.loads((second / "figures.json").read_text())["in shards"]
    assert [stretch["until_step"] for stretch in extended.info["earlier_stretches"]] == [2]
    assert column(extended, "loss") == pytest.approx(recorded, rel=1e-4)


@pytest.mark.parametrize("kind", ["distill", "tools", "images"])
@pytest.mark.slow
def test_a_run_of_each_later_kind_opens_exports_and_resumes(kinds, kind):
    finished, recorded = tunefork.Run(kinds / f"finished-{kind}"), json.loads((kinds / "figures.json").read_text())
    resumed = tunefork.resume(kinds / f"stopped-{kind}")
    # The signal came in step 2, which a run that is still sampling gives up.
    assert [stretch["until_step"] for stretch in resumed.info["earlier_stretches"]] == [1 if kind == "tools" else 2]
    for key, values in recorded[kind].items():
        assert column(finished, key) == values
        assert column(resumed, key) == pytest.approx(values, rel=1e-4, abs=1e-6), key
    assert tunefork.compare(finished, resumed)["agree"]
    assert tunefork.export(finished, out=kinds / "merged", device="cpu")["step"]


def test_a_sweep_opens_and_a_stopped_one_goes_on(kinds):
    earlier = json.loads((kinds / "finished-sweep" / "sweep.json").read_text())
    job = {"model": kinds / "base", "data": kinds / "records.jsonl", "device": "cpu", "precision": "fp32"}
    job |= {"rank": 1, "targets": "v_proj", "batch_size": 3, "steps": 4, "train_tokens": "none"}
    assert (
        tunefork.sweep("sft", grid={"lr": [1e-3, 1e-2]}, **job, out=kinds / "stopped-sweep")["best"] == earlier["best"]
    )
    first = tunefork.Run(kinds / "stopped-sweep" / earlier["points"][0]["name"])
    assert [stretch["until_step"] for stretch in first.info["earlier_stretches"]] == [2]
    assert tunefork.export(kinds / "finished-sweep", out=kinds / "merged", device="cpu")["step"] == 4


def test_a_stopped_sweep_goes_on_without_the_columns_that_it_never_read(kinds):
    folder, data = kinds / "stopped-sweep", kinds / "records.jsonl"
    shutil.rmtree(folder / "lr-0.001")
    write_jsonl(data, [json.loads(line) | {"facts": "Never read."} for line in data.read_text().splitlines()])
    stored = json.loads((folder / "sweep.json").read_text())
    del stored["settings"]["data's contents"]
    (folder / "sweep.json").write_text(json.dumps(stored))
    for _ in range(2):
        tunefork.resume(folder)
        assert [each["status"] for each in json.loads((folder / "sweep.json").read_text())["points"]] == [
            "finished"
        ] * 2


def test_half_written_predictions_go_on(finished, tmp_path, monkeypatch):
    stored = shutil.copytree(RELEASE_2, tmp_path / "stored")
    job = {
        "data": "records.jsonl",
        "out": stored / "half.jsonl",
        "metric": "exact",
        "device": "cpu",
        "precision": "fp32",
    }
    with pytest.raises(tunefork.RefusedError, match="--overwrite"):
        tunefork.predict("finished-sft", **job, max_new_tokens=5)
    asked, sample = [], Sampler._sample
    monkeypatch.setattr(Sampler, "_sample", lambda self, groups, *a: asked.extend(groups) or sample(self, groups, *a))
    kept = job["out"].read_text().count("\n")
    tunefork.predict("finished-sft", **job, max_new_tokens=4)
    found, expected = (
        [json.loads(line) for line in (stored / name).read_text().splitlines()]
        for name in ("half.jsonl", "predictions.jsonl")
    )
    assert [line["prediction"] for line in found] == [line["prediction"] for line in expected]
    assert 0 < len(asked) == len(expected) - kept < len(expected)


def test_a_stored_export_opens_and_stored_outputs_are_replaced_on_request(finished, copy, tmp_path):
    export = shutil.copytree(RELEASE_2 / "export", tmp_path / "export")
    result = tunefork.eval(export, base="base", data="records.jsonl", device="cpu", precision="fp32")
    assert result["model"]["loss"] == pytest.approx(METRICS["sft"]["eval_loss"][-1], rel=1e-5)
    tunefork.export(finished, out=export, overwrite=True, device="cpu")
    assert not (export / "adapter_config.json").exists()
    run = tunefork.sft(model="base", data="records.jsonl", steps=1, device="cpu", out="stopped-dpo", overwrite=True)
    assert (run.info["method"], (run.path / "checkpoints" / "step-3").exists()) == ("sft", False)


def test_a_stopped_run_goes_on_with_a_corrected_reading_of_its_unchanged_files(sft, tmp_path, capsys):
    with stopping_after(1):
        sft(steps=2, out=tmp_path / "run")
    info = tunefork.Run(tmp_path / "run").info
    info["data"]["fingerprint"] = "that of an earlier reading"
    (tmp_path / "run" / "run.json").write_text(json.dumps(info))
    assert column(tunefork.resume(tmp_path / "run"), "step") == [1, 2]
    assert "goes on with the corrected reading" in capsys.readouterr().err
