"""`sweep`: its points are ordinary runs, and it goes on past those that fail."""

import json
import os
import shutil
import subprocess
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import warm
from oracles import column, stopping_after

import tunefork
from tunefork._data import tokenising
from tunefork._job.objects import with_objects_named
from tunefork._objectives.sft import SftSettings
from tunefork._sweep import running

LEARNING = {"steps": 4, "eval_share": 0.3, "device": "cpu", "precision": "fp32"}


@pytest.mark.slow
def test_the_best_point_is_found_and_bad_ones_are_shown(llama, records, sft, tmp_path, command, monkeypatch):
    monkeypatch.setenv("TUNEFORK_CACHE", str(tmp_path / "cache"))
    fill, filled = tokenising.Tokeniser._fill, []
    monkeypatch.setattr(tokenising.Tokeniser, "_fill", lambda *given: filled.append(1) or fill(*given))
    flags, out = [f"--{name.replace('_', '-')}={value}" for name, value in LEARNING.items()], tmp_path / "sweep"
    grid = "--grid", "lr=1e-5,1e-2,1e30", "targets=down_proj,absent"
    status, table, _ = command("sweep", "sft", "--model", llama, "--data", records, *flags, *grid, "--out", out)
    result = json.loads((out / "sweep.json").read_text())
    statuses = [point["status"] for point in result["points"]]
    assert statuses == ["finished", "failed", "finished", "failed", "diverged", "failed"]
    assert (status, result["best"], len(filled)) == (0, "lr-0.01_targets-down_proj", 1)
    assert "names no linear layer" in table
    assert result["points"][2]["score"] == column(sft(lr=1e-2, targets="down_proj", **LEARNING), "loss", "eval")[-1]
    assert (out / "report.html").read_text().count("<h1>") == 3
    assert tunefork.chat(out, "Why?", max_new_tokens=3) == tunefork.chat(out / result["best"], "Why?", max_new_tokens=3)


@pytest.mark.slow
def test_a_stopped_sweep_goes_on_and_another_is_refused(llama, records, tmp_path):
    options = {"model": llama, "data": records, "out": tmp_path / "sweep", **LEARNING}
    with stopping_after(2):
        tunefork.sweep("sft", grid={"rank": [2]}, **options)
    result = tunefork.sweep("sft", grid="rank=2,4", **options)
    assert [point["status"] for point in result["points"]] == ["finished"] * 2
    assert tunefork.Run(tmp_path / "sweep" / "rank-2").info["earlier_stretches"][0]["until_step"] == 2
    with pytest.raises(tunefork.RefusedError, match="differs in its seed"):
        tunefork.sweep("sft", grid="rank=2,4", seed=1, **options)


@pytest.mark.slow
def test_no_run_of_other_data_or_settings_is_ranked_beside_new_ones(llama, records, tmp_path):
    data = shutil.copy(records, tmp_path)
    options = {"model": llama, "data": data, "out": tmp_path / "sweep", **LEARNING}
    for grid in ("rank=2,4", "rank=2"):
        tunefork.sweep("sft", grid=grid, **options)
    Path(data).write_text(records.read_text().replace("red", "blue"))
    with pytest.raises(tunefork.RefusedError, match=r"had other inputs\. The data in"):
        tunefork.sweep("sft", grid="rank=2,4", **options)
    tunefork.sweep("sft", grid="rank=2", overwrite=True, **options)
    assert [path.name for path in (tmp_path / "sweep").glob("rank*")] == ["rank-2"]


@pytest.mark.parametrize(
    ("grid", "message"),
    [("lrr=1", "Did you mean lr"), ("lr", "with its values"), ("lr=1e-4,0.0001", "twice"), ("rank=0", "--rank cannot")],
)
def test_a_bad_grid_is_refused_before_any_run(llama, records, tmp_path, grid, message):
    with pytest.raises(tunefork.RefusedError, match=message):
        tunefork.sweep("sft", grid=grid, model=llama, data=records, out=tmp_path / "sweep")


@pytest.mark.slow
def test_each_free_device_takes_a_point(llama, records, tmp_path):
    words = [f"--model={llama}", f"--data={records}", "--steps=1", "--precision=fp32", f"--out={tmp_path}", "--json"]
    entry = f"import sys; sys.executable = {warm.python()!r}; from tunefork._cli import main; sys.exit(main())"
    command = [warm.python(), "-c", entry, "sweep", "sft", *words, "--devices=0,1", "--grid", "rank=2,4"]
    done = subprocess.run(command, env=os.environ | {"TORCH_SIM": "sim"}, capture_output=True, text=True)
    assert [point["status"] for point in json.loads(done.stdout)["points"]] == ["finished"] * 2, done.stderr
    assert [f"SIM_VISIBLE_DEVICES={index}" in done.stderr for index in (0, 1)] == [True, True]


@pytest.mark.parametrize(
    ("method", "grid", "cause"),
    [
        ("distill", "temperature=1,8", "--temperature changes what the loss measures"),
        ("kto", "beta=0.1,1", "--beta changes what the loss measures"),
        ("grpo", "reward_weights=1,2", "--reward-weights changes what the reward measures"),
        ("sft", "seed=1,2", "--seed changes the held-out records"),
        ("sft", "max_length=21,400", "--max-length changes the held-out records or their tokens"),
    ],
)
def test_a_grid_whose_points_have_no_common_measure_is_refused(llama, records, tmp_path, method, grid, cause):
    own = {"distill": {"teacher": llama}, "grpo": {"reward": "exact"}}.get(method, {})
    with pytest.raises(tunefork.RefusedError, match=cause):
        tunefork.sweep(method, grid=grid, model=llama, data=records, out=tmp_path, eval_share=0.3, **own)


@pytest.mark.slow
def test_a_sweep_holds_records_out_by_default_and_takes_long_names(llama, records, tmp_path):
    grid = {"system": ["é" * 40 + "a", "é" * 40 + "b"], "prompt_template": ["{prompt}" + "é" * 40]}
    grid |= {"template_args": ["x=" + "é" * 40], "lr": [1e-3]}
    job = {"model": llama, "data": records, "out": tmp_path, "steps": 1, "device": "cpu"}
    points = tunefork.sweep("sft", grid=grid, **job)["points"]
    assert [(each["status"], each["is_held_out"]) for each in points] == [("finished", True)] * 2
    assert tunefork.sweep("sft", grid=grid, **job)["points"] == points


def test_a_sweep_of_one_record_says_that_it_measures_training_data(llama, tmp_path):
    job = {"model": llama, "data": [{"prompt": "Q", "completion": "A"}] * 2, "steps": 1, "device": "cpu"}
    (point,) = tunefork.sweep("sft", grid={"lr": [1e-3]}, out=tmp_path, **job)["points"]
    assert (point["status"], point["is_held_out"]) == ("finished", False)


@pytest.mark.parametrize("content", ["", "[]", "{}", '{"format": 1}', '{"format": 2, "best": 3}'])
def test_a_foreign_sweep_file_is_refused_and_does_not_hide_a_model(llama, records, tmp_path, content):
    (tmp_path / "sweep.json").write_text(content)
    for work in (tunefork.resume, partial(tunefork.chat, prompt="Hi"), partial(tunefork.export, out=tmp_path / "out")):
        with pytest.raises(tunefork.RefusedError, match=r"sweep\.json"):
            work(tmp_path)
    with pytest.raises(tunefork.RefusedError, match=r"sweep\.json"):
        tunefork.sweep("sft", grid="lr=1", model=llama, data=records, out=tmp_path)
    assert tunefork.preview(model=shutil.copytree(llama, tmp_path, dirs_exist_ok=True), data=records)


def test_points_with_a_function_of_this_process_stay_in_it(monkeypatch):
    monkeypatch.setattr(running, "find_accelerators", lambda: [0, 1])
    monkeypatch.setattr(running, "choose_device", lambda _: SimpleNamespace(value=SimpleNamespace(is_host=False)))
    point = SftSettings(**with_objects_named({"model": "m", "data": "d", "loss": lambda logprobs: -logprobs}))
    assert running._reserve_free_devices([point] * 2, ExitStack()) == []
