"""An old output stays until its replacement is whole, and the cache keeps users' records private."""

import json
import shlex
import shutil
import signal
import stat

import pytest
import torch
from oracles import column, flat, saved_weights, stopping_after
from tiny import uneven_records

import tunefork
from tunefork import RefusedError, RunFailedError
from tunefork._cli import main
from tunefork._export import exporting

CPU = {"device": "cpu", "precision": "fp32"}


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != ".lock"}


def test_a_run_cannot_replace_the_run_under_its_adapter(sft):
    full = sft(adapter="none", steps=1)
    lora = sft(model=full.path, steps=1)
    with pytest.raises(RefusedError, match="made from"):
        sft(model=lora.path, out=full.path, overwrite=True)
    lora.load_model()


@pytest.mark.slow
def test_an_overwritten_run_stays_until_the_new_one_has_a_model(sft):
    old = sft(steps=1)
    weights = flat(saved_weights(old))
    for _ in range(2):  # The second attempt gives up the first, and not the finished run.
        with stopping_after(1):
            sft(steps=2, out=old.path, overwrite=True)
        assert flat(saved_weights(tunefork.Run(old.path / "replaced"))).equal(weights)
    assert column(tunefork.resume(old), "step") == [1, 2]
    assert not (old.path / "replaced").exists()


def test_a_list_of_files_cannot_reach_outside_its_folder(sft, tmp_path):
    listing = sft(steps=1, out=tmp_path / "run").path / ".tunefork-files.json"
    (tmp_path / "mine").write_text("mine")
    listing.write_text(listing.read_text().replace('"run.json"', '"run.json", "../mine"'))
    with pytest.raises(RefusedError, match="damaged"):
        sft(steps=1, out=tmp_path / "run", overwrite=True)
    assert (tmp_path / "mine").read_text() == "mine"


def test_pruning_leaves_a_checkpoint_that_holds_a_users_file(sft, tmp_path):
    with stopping_after(1):
        sft(steps=4, save_every=1, keep_last=1, out=tmp_path)
    (tmp_path / "checkpoints/step-1/notes.txt").write_text("mine")
    tunefork.resume(tmp_path)
    assert sorted(path.name for path in (tmp_path / "checkpoints").iterdir()) == ["step-1", "step-4"]


@pytest.fixture
def sweep(llama, records, tmp_path):
    job = {"model": llama, "data": records, "steps": 2, "out": tmp_path / "sweep", **CPU}
    return lambda **settings: tunefork.sweep("sft", grid={"lr": [1e-3, 1e-2]}, **job | settings)


@pytest.mark.slow
def test_a_sweep_that_cannot_start_replaces_nothing(sweep, tmp_path):
    best = sweep()["best"]
    before = contents(tmp_path / "sweep")
    with pytest.raises(RefusedError, match="q_porj"):
        sweep(targets="q_porj", overwrite=True)
    with pytest.raises(RefusedError, match="made from"):
        sweep(model=tmp_path / "sweep" / best, overwrite=True)
    assert contents(tmp_path / "sweep") == before


@pytest.mark.slow
def test_the_command_that_a_stopped_sweep_prints_keeps_its_finished_points(sweep, tmp_path):
    sweep(rank=2)
    steps = []

    def stop_in_the_second_point(line):
        if line["split"] == "train":
            steps.append(line["step"])
            if len(steps) == 3:
                signal.raise_signal(signal.SIGTERM)

    with pytest.raises(tunefork.RunStoppedError) as stop:
        sweep(overwrite=True, callbacks=stop_in_the_second_point)
    finished = contents(tmp_path / "sweep" / "lr-0.001")
    assert main(shlex.split(str(stop.value).rpartition(": tunefork ")[2])) == 0
    points = json.loads((tmp_path / "sweep" / "sweep.json").read_text())["points"]
    assert ([point["status"] for point in points], steps) == (["finished"] * 2, [1, 2, 1, 2])
    assert contents(tmp_path / "sweep" / "lr-0.001") == finished


def test_a_file_that_appears_in_out_during_an_export_stays(sft, tmp_path, monkeypatch):
    write_card, out = exporting.write_card, tmp_path / "export"

    def meanwhile(*arguments):
        out.mkdir()
        (out / "notes.txt").write_text("mine")
        write_card(*arguments)

    monkeypatch.setattr(exporting, "write_card", meanwhile)
    with pytest.raises(RefusedError, match=r"notes\.txt"):
        tunefork.export(sft(steps=1), out=out, device="cpu")
    assert contents(out) == {out / "notes.txt": b"mine"}


@pytest.mark.slow
def test_old_predictions_stay_until_the_new_ones_are_whole(llama, tmp_path):
    job = {"data": uneven_records(300), "out": tmp_path / "out.jsonl", "max_new_tokens": 1, "precision": "fp32"}
    tunefork.predict(llama, **job, device="cpu")
    old, calls = job["out"].read_bytes(), []

    def fails_once(completions):
        calls.append(len(completions))
        if len(calls) > 1 and not is_fixed:
            raise ValueError("no score")
        return [1] * len(completions)

    with pytest.raises(RefusedError):
        tunefork.predict(llama, **job, device="mps:7", overwrite=True)
    is_fixed = False
    with pytest.raises(RunFailedError):
        tunefork.predict(llama, **job, device="cpu", metric=fails_once, overwrite=True)
    assert job["out"].read_bytes() == old

    is_fixed, done = True, calls[0]
    calls.clear()
    assert tunefork.predict(llama, **job, device="cpu", metric=fails_once, overwrite=True)["metrics"] == {
        "fails_once": 1
    }
    assert (sum(calls), job["out"].read_text().count('"scores"')) == (300 - done, 300)
    assert sorted(path.name for path in tmp_path.iterdir()) == [".out.jsonl.tunefork", "out.jsonl"]


def test_predictions_do_not_go_on_in_another_precision_that_was_asked_for(llama, tmp_path):
    job = {"data": uneven_records(2), "out": tmp_path / "out.jsonl", "max_new_tokens": 1, "device": "cpu"}
    tunefork.predict(llama, **job, precision="fp32")
    assert tunefork.predict(llama, **job)["records"] == 2
    with pytest.raises(RefusedError, match="--precision differs"):
        tunefork.predict(llama, **job, precision="bf16")


@pytest.mark.parametrize("deleted", [["checkpoints"], ["checkpoints", "final_checkpoint"]])
def test_an_extended_run_keeps_its_model_if_no_later_step_is_better(deleted, sft, monkeypatch):
    losses = iter([9, 1, 2, 3, *range(4, 40)])
    monkeypatch.setattr("tunefork._training.loop.evaluate", lambda *_: {"loss": next(losses), "samples": []})
    run = sft(eval_share=0.2, patience=2, eval_every=1, epochs=2)
    best = flat(saved_weights(run))
    for name in deleted:
        shutil.rmtree(run.path / name)
    tunefork.resume(run, epochs=4)
    assert (run.info["status"], run.info["model_step"]) == ("finished", 1)
    assert flat(saved_weights(run)).equal(best)


@pytest.mark.slow
def test_extending_a_run_does_not_change_an_adapter_that_was_trained_on_it(sft, records):
    full = sft(adapter="none")
    lora = sft(model=full.path, steps=2)
    with stopping_after(1):
        sft(model=full.path, steps=2, out=(stopped := lora.path.with_name("stopped")))
    before = tunefork.eval(lora, data=records, **CPU)
    tunefork.resume(full, epochs=3)
    after = tunefork.eval(lora, data=records, **CPU)
    assert [after[side]["loss"] for side in ("model", "base")] == [before[side]["loss"] for side in ("model", "base")]
    assert tunefork.eval(full, data=records, **CPU)["model"]["loss"] < before["base"]["loss"]
    assert torch.equal(flat(saved_weights(tunefork.resume(stopped))), flat(saved_weights(lora)))


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TUNEFORK_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_the_cache_lets_nobody_else_read_records(sft, cache):
    (cache / "tokens").mkdir(0o755, parents=True)
    sft(data=uneven_records(3), steps=1)
    paths = [path for name in ("tokens", "records") for path in (cache / name, *(cache / name).rglob("*"))]
    assert any(b"What is 2?" in path.read_bytes() for path in paths if path.is_file())
    assert [path for path in paths if stat.S_IMODE(path.stat().st_mode) & 0o077 and path.suffix != ".lock"] == []


@pytest.mark.slow
def test_records_from_python_are_dropped_unless_an_unfinished_run_needs_them(sft, llama, cache, tmp_path, monkeypatch):
    monkeypatch.setenv("TUNEFORK_CACHE_LIMIT", "1B")
    with stopping_after(1):
        sft(data=uneven_records(3), steps=2, out=tmp_path / "stopped")
    for count in (4, 5, 6):
        tunefork.preview(model=llama, data=uneven_records(count))
    assert len(list(cache.glob("records/*/*.jsonl"))) == 2
    assert tunefork.resume(tmp_path / "stopped").info["status"] == "finished"
    tunefork.preview(model=llama, data=uneven_records(7))
    assert len(list(cache.glob("records/*/*.jsonl"))) == 1


def test_a_model_whose_record_is_gone_is_replaced_only_on_request(sft):
    run = sft(steps=1)
    (run.path / "run.json").unlink()
    with pytest.raises(RefusedError, match="--overwrite"):
        sft(out=run.path)


def test_a_users_file_among_the_trackers_stays(sft):
    run = sft(steps=1, track="tensorboard")
    (run.path / "trackers" / "notes.txt").touch()
    with pytest.raises(RefusedError, match=r"trackers/notes\.txt"):
        sft(out=run.path, overwrite=True)


@pytest.mark.parametrize("source", ["", "*.jsonl"])
def test_a_file_of_a_folder_or_a_glob_that_was_trained_is_not_replaced(source, sft, llama, records, tmp_path):
    job = {"data": records, "out": tmp_path / "replies.jsonl", "max_new_tokens": 1, **CPU}
    tunefork.predict(llama, **job)
    run = sft(data=tmp_path / source, steps=1)
    with pytest.raises(RefusedError, match="was made from"):
        tunefork.predict(run, **job, overwrite=True)


@pytest.mark.slow
def test_an_export_that_gave_a_run_its_tokenizer_is_not_replaced(sft, tmp_path):
    tunefork.export(sft(steps=1), out=tmp_path, device="cpu")
    with pytest.raises(RefusedError, match="was made from"):
        tunefork.export(sft(steps=1, tokenizer=tmp_path), out=tmp_path, device="cpu", overwrite=True)


@pytest.mark.slow
def test_a_moved_project_finds_the_model_of_a_stage_that_was_extended(sft, llama, records, tmp_path):
    base = shutil.copytree(llama, tmp_path / "old" / "base")
    first = sft(model=base, out=tmp_path / "old" / "first")
    sft(model=first.path, out=tmp_path / "old" / "second", steps=1)
    before = tunefork.eval(tmp_path / "old" / "second", data=records, **CPU)["base"]["loss"]
    tunefork.resume(first, epochs=2)
    (tmp_path / "old").rename(tmp_path / "new")
    assert tunefork.eval(tmp_path / "new" / "second", data=records, **CPU)["base"]["loss"] == before


@pytest.mark.slow
def test_a_point_that_was_trained_on_other_data_is_not_ranked(sft, llama, records, tmp_path):
    job = {"model": llama, "data": records, "steps": 1, "out": tmp_path, **CPU}
    tunefork.sweep("sft", grid={"lr": [1e-4, 1e-3]}, **job)
    sft(data=uneven_records(2), out=tmp_path / "lr-0.001", overwrite=True, steps=9, lr=0.1)
    result = tunefork.sweep("sft", grid={"lr": [1e-4, 1e-3]}, **job)
    assert (result["best"], result["points"][1]["status"]) == ("lr-0.0001", "failed")


def test_a_package_that_a_metric_imports_is_an_input(llama, records, tmp_path):
    (tmp_path / "scale_of_metric").mkdir()
    (package := tmp_path / "scale_of_metric" / "__init__.py").write_text("VALUE = 1")
    (tmp_path / "m.py").write_text(
        "from scale_of_metric import VALUE\nf = lambda completions: [VALUE] * len(completions)"
    )
    job = {"data": records, "out": tmp_path / "out.jsonl", "max_new_tokens": 1, "metric": f"{tmp_path}/m.py:f", **CPU}
    tunefork.predict(llama, **job)
    package.write_text("VALUE = 20")
    with pytest.raises(RefusedError, match="has changed"):
        tunefork.predict(llama, **job)
