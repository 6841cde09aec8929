"""Saving while training goes on, and the files of a checkpoint."""

import signal
import threading
import time

import pytest
import torch
from oracles import column, flat, saved_weights, stopping_after

import tunefork
from tunefork._devices import Cpu
from tunefork._training import checkpoint_writer
from tunefork._training.checkpoint_files import Piece, StoredTensors, share_of, write_shards
from tunefork._training.checkpoints import verified


@pytest.fixture
def gate(monkeypatch):
    """A save in the background writes nothing until this is set."""
    opened, write = threading.Event(), checkpoint_writer.write_whole

    def held_back(*arguments):
        assert threading.current_thread() is threading.main_thread() or opened.wait(30)
        return write(*arguments)

    monkeypatch.setattr(checkpoint_writer, "SMALLEST_IN_BACKGROUND", 0)
    monkeypatch.setattr(checkpoint_writer, "write_whole", held_back)
    return opened


def steps_saved(folder):
    return sorted(int(path.name.removeprefix("step-")) for path in folder.glob("checkpoints/step-*"))


def test_a_save_holds_its_own_step_and_is_committed_while_a_later_one_runs(sft, gate, tmp_path):
    seen = []

    def watch(line):
        if line["step"] == 3:  # The weights have changed since the save began.
            seen.append(steps_saved(tmp_path / "run"))
            gate.set()
            deadline = time.monotonic() + 30
            while not steps_saved(tmp_path / "run") and time.monotonic() < deadline:
                time.sleep(0.01)
            seen.append(steps_saved(tmp_path / "run"))

    sft(steps=4, save_every=2, callbacks=[watch], out=tmp_path / "run")
    with stopping_after(2):
        sft(steps=4, out=tmp_path / "waited")
    assert seen == [[], [2]]
    one, other = (verified(tmp_path / name / "checkpoints/step-2") for name in ("run", "waited"))
    assert one.state["sha256"] == other.state["sha256"]


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["stop", "callback", "crash"])
def test_a_run_that_ends_waits_for_its_save(sft, gate, tmp_path, monkeypatch, ending):
    def fail_at_three(line):
        if line["step"] == 3:
            threading.Timer(0.1, gate.set).start()
            assert ending != "callback"

    if ending == "crash":
        monkeypatch.setattr("tunefork._training.loop.Loop._fail_after_repeated_skips", lambda _, step: 1 / (step - 3))
    errors = tunefork.RunFailedError, ZeroDivisionError
    with stopping_after(3) if ending == "stop" else pytest.raises(errors):
        sft(steps=4, save_every=2, callbacks=[fail_at_three], out=tmp_path)
    assert steps_saved(tmp_path) == ([2] if ending == "crash" else [2, 3])


@pytest.mark.slow
def test_a_failed_save_ends_the_run_before_the_next_is_due(sft, gate, tmp_path, monkeypatch):
    def full_disk(_):
        raise OSError(28, "No space left on device")

    def wait_for_the_save(_):
        for thread in threading.enumerate():
            if thread.name == "checkpoint":
                thread.join()

    gate.set()
    monkeypatch.setattr(checkpoint_writer, "file_digest", full_disk)
    with pytest.raises(tunefork.RunFailedError, match=r"checkpoint of step 3: .*No space left"):
        sft(steps=9, save_every=3, callbacks=[wait_for_the_save], out=tmp_path)
    assert (column(tunefork.Run(tmp_path), "step")[-1], list((tmp_path / "checkpoints").iterdir())) == (4, [])


@pytest.mark.slow
def test_training_waits_where_the_host_has_no_room_for_a_copy(sft, gate, tmp_path, monkeypatch, capsys):
    free = Cpu.free_memory
    monkeypatch.setattr(Cpu, "free_memory", lambda cpu, **of_ranks: 1000 if of_ranks else free(cpu))
    run = sft(steps=3, save_every=1, out=tmp_path)  # The gate stays shut.
    assert (steps_saved(run.path), capsys.readouterr().err.count("no memory to spare")) == ([2, 3], 1)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_patience_finds_a_best_checkpoint_that_was_still_being_written(sft, gate, records, monkeypatch):
    def train():
        losses = iter([9, 5, 1, 4])
        monkeypatch.setattr("tunefork._training.loop.evaluate", lambda *_: {"loss": next(losses), "samples": []})
        return sft(steps=7, eval_data=records, eval_every=1, patience=1)

    gate.set()
    run = train()
    monkeypatch.setattr(checkpoint_writer, "SMALLEST_IN_BACKGROUND", 2**40)
    assert run.info["model_step"] == 2
    assert torch.equal(flat(saved_weights(run)), flat(saved_weights(train())))


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_second_ctrl_c_gives_up_the_save(sft, gate, tmp_path):
    def interrupt(line):
        for _ in range(2 * (line["step"] == 3)):
            signal.raise_signal(signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):
        sft(steps=4, save_every=2, callbacks=[interrupt], out=tmp_path)
    (thread,) = (each for each in threading.enumerate() if each.name == "checkpoint")
    gate.set()
    thread.join()
    assert not list((tmp_path / "checkpoints").iterdir())


def test_a_methods_empty_state_keeps_its_type(tmp_path):
    files = list(write_shards([Piece.whole("none", torch.zeros(0, dtype=torch.int64))], tmp_path, 64, 0))
    found = StoredTensors(files).read("none", [slice(0, 0)])
    assert (found.shape, found.dtype) == ((0,), torch.int64)


@pytest.mark.parametrize("replicas", [1, 3, 7])
def test_replicas_write_each_value_once_and_any_slice_is_found_again(tmp_path, replicas):
    tensors = {"stack": torch.randn(2, 5, 3), "scalar": torch.tensor(2.0), "rows": torch.arange(62).view(31, 2)}
    pieces = [Piece.whole(*each) for each in tensors.items()]
    files = [
        path
        for replica in range(replicas)
        for path in write_shards(list(share_of(pieces, replica, replicas)), tmp_path, 64, replica)
    ]
    stored = StoredTensors(files)
    for name, tensor in tensors.items():
        assert stored.shape(name) == tensor.shape
        for slices in ([slice(start, size) for size in tensor.shape] for start in (0, 1, 2)):
            assert torch.equal(stored.read(name, slices), tensor[tuple(slices)])
    with pytest.raises(ValueError, match="of 62 values of rows"):
        StoredTensors(files[:-1]).read("rows", [slice(0, 31), slice(0, 2)])
