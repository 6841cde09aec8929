"""Each tracker through its real client, on local storage, with the values read back."""

import json
import threading

import pytest
from oracles import column, stopping_after
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils.tensorboard import SummaryWriter

import tunefork
from tunefork._training import run_logger, trackers
from tunefork._training.loop import Loop


@pytest.fixture
def resumed(sft, records, tmp_path):
    """A run of 6 steps that does its steps 3 and 4 twice, as after a kill."""

    def run(track):
        with stopping_after(4):
            sft(steps=6, save_every=2, eval_data=records, track=track, out=tmp_path / "run")
        (tmp_path / "run/checkpoints/step-4/state.json").unlink()
        return tunefork.resume(tmp_path / "run")

    return run


def test_tensorboard_has_each_step_once_after_a_resume(resumed):
    run = resumed("tensorboard")
    events = EventAccumulator(str(run.path / "trackers/tensorboard")).Reload()
    for split, key in [("train", "loss"), ("train", "lr"), ("eval", "loss")]:
        assert [event.step for event in events.Scalars(f"{split}/{key}")] == column(run, "step", split)
        assert [event.value for event in events.Scalars(f"{split}/{key}")] == pytest.approx(column(run, key, split))
    assert "train/phases/forward" in events.Tags()["scalars"]


@pytest.fixture
def offline_wandb(monkeypatch, tmp_path):
    import wandb

    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for folder in ("CONFIG", "CACHE", "DATA"):
        monkeypatch.setenv(f"WANDB_{folder}_DIR", str(tmp_path / "wandb-home"))
    yield
    wandb.teardown()


def wandb_records(path):
    """W&B's log is in LevelDB's format: blocks of 32 KiB, and a 7-byte header before each piece of a record."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, place, pieces = path.read_bytes(), 7, b""
    while place + 7 <= len(data):
        if (left := -place % 32768) and left < 7:
            place += left
            continue
        size, kind = int.from_bytes(data[place + 4 : place + 6], "little"), data[place + 6]
        pieces, place = pieces + data[place + 7 : place + 7 + size], place + 7 + size
        if kind in (1, 4):
            yield Record.FromString(pieces)
            pieces = b""


@pytest.mark.slow
def test_wandb_goes_on_in_the_same_run(resumed, offline_wandb):
    run = resumed("wandb")
    logs = sorted((run.path / "trackers").glob("wandb/offline-run-*/*.wandb"))
    stored = [record for log in logs for record in wandb_records(log)]
    assert [record.run.run_id for record in stored if record.HasField("run")] == [run.info["id"]] * 2
    rows = [
        {item.key or "/".join(item.nested_key): json.loads(item.value_json) for item in record.history.item}
        for record in stored
    ]
    for split in ("train", "eval"):
        losses = {row["step"]: row[f"{split}/loss"] for row in rows if f"{split}/loss" in row}
        assert losses == dict(zip(column(run, "step", split), column(run, "loss", split), strict=True))


@pytest.mark.parametrize("method", ["__init__", "add_scalar", "close"])
def test_a_tracker_that_fails_is_named_once_and_training_goes_on(sft, monkeypatch, capsys, method):
    def fail(*_, **__):
        raise ConnectionError("no route")

    monkeypatch.setattr(SummaryWriter, method, fail)
    assert sft(track="tensorboard").info["status"] == "finished"
    assert capsys.readouterr().err.count("tensorboard failed and gets no more metrics: no route") == 1


@pytest.mark.parametrize("wakes", [True, False])
def test_a_tracker_that_hangs_holds_up_no_step(sft, monkeypatch, capsys, wakes):
    awake, steps = threading.Event(), set()
    monkeypatch.setattr(SummaryWriter, "add_scalar", lambda _, __, ___, step, when: (awake.wait(60), steps.add(step)))
    monkeypatch.setattr(trackers, "_SILENT_SECONDS", 60 if wakes else 0.05)

    def after_each(line):
        assert not steps
        if line["step"] == 3 and wakes:
            awake.set()

    assert sft(steps=3, track="tensorboard", callbacks=after_each).info["status"] == "finished"
    assert steps == ({1, 2, 3} if wakes else set())
    assert ("no more metrics: it did not answer in time" in capsys.readouterr().err) != wakes
    awake.set()


def test_a_tracker_without_its_client_is_refused_before_training(sft, monkeypatch):
    monkeypatch.setattr("tunefork._training.trackers.find_spec", lambda _: None)
    with pytest.raises(tunefork.RefusedError, match="pip install wandb"):
        sft(track="wandb")


def test_the_report_is_refreshed_while_the_run_trains_and_when_it_stops(sft, monkeypatch, tmp_path):
    step, pages = Loop._step, []
    monkeypatch.setattr(run_logger, "monotonic", lambda: 100.0 * len(pages))
    monkeypatch.setattr(Loop, "_step", lambda *a: (pages.append((tmp_path / "report.html").read_text()), step(*a))[1])
    with stopping_after(3):
        sft(steps=5, out=tmp_path)
    assert len(set(pages)) == 3
    assert all("running" in page for page in pages)
    final = (tmp_path / "report.html").read_text()
    assert "Stopped after step 3" in final
    assert "What is 1?" in final
