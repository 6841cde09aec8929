"""Task metrics in training, early stopping, checkpoints in use, and training a finished run on."""

import itertools
import json
import shutil

import pytest
from oracles import column, saved_weights, stopping_after
from tiny import save_tiny_model, uneven_pairs

import tunefork
from tunefork._evaluation.labels import are_labels, label_metrics
from tunefork._runs.writer import RunWriter

CPU = {"device": "cpu", "precision": "fp32"}
HELD_OUT = {"eval_share": 0.25, "eval_every": 1, "eval_max_new_tokens": 4, "schedule": "constant", "warmup": 0}


def spelling(completions):
    return [sum(map(ord, text)) % 101 for text in completions]


def scripted(*values):
    """A metric that gives these in turn, and then the last."""
    scores = itertools.chain(values, itertools.repeat(values[-1]))
    return lambda completions: [next(scores)] * len(completions)


def same_weights(one, other):
    ours, theirs = saved_weights(one), saved_weights(other)
    return all(ours[name].equal(theirs[name]) for name in ours)


@pytest.mark.usefixtures("warm_ranks")
@pytest.mark.parametrize(
    ("method", "family", "options"),
    [
        ("sft", "lfm2", {}),
        ("dpo", "qwen3_moe", {}),
        ("grpo", "llama", {"reward": "pattern:e", "group_size": 2, "max_new_tokens": 4}),
        pytest.param("sft", "llama", {"nproc": 2, "parallel": "fsdp", "patience": 1}, marks=pytest.mark.slow),
    ],
)
@pytest.mark.sampled(every=3)
def test_the_logged_metric_is_evals_and_the_report_shows_the_replies(tmp_path, method, family, options):
    data = uneven_pairs(8)
    data = data if method == "dpo" else [{"prompt": pair["prompt"], "completion": pair["chosen"]} for pair in data]
    learning = {"steps": 2, "lr": 0.02, "eval_data": data[:3], "eval_max_new_tokens": 4, **options, **CPU}
    base = save_tiny_model(tmp_path / "base", family)
    run = getattr(tunefork, method)(model=base, data=data, eval_metric=spelling, out=tmp_path / "run", **learning)
    result = tunefork.eval(run, data=data[:3], metric=spelling, max_new_tokens=4, **CPU)
    logged = dict(zip(column(run, "step", "eval"), column(run, "metric/spelling", "eval"), strict=True))
    assert [logged[0], logged[run.info["model_step"]]] == [
        result[side]["metric/spelling"] for side in ("base", "model")
    ]
    page = (run.path / "report.html").read_text()
    assert (page.count("After step"), "Held-out spelling" in page) == (3, True)


def test_patience_stops_the_run_and_keeps_the_best_model(sft, tmp_path):
    run = sft(steps=9, patience=2, eval_metric=scripted(0, 1, 3, 3, 2, 9), **HELD_OUT)
    assert (column(run, "step"), run.info["model_step"], run.info["status"]) == ([1, 2, 3, 4], 2, "finished")
    assert same_weights(run, sft(steps=2, eval_metric=spelling, **HELD_OUT))
    assert [tunefork.export(run, out=tmp_path / name, checkpoint=name)["step"] for name in ("best", "last")] == [2, 4]


def test_patience_says_when_its_best_step_is_worse_than_the_start(sft, capsys):
    run = sft(steps=2, patience=1, eval_metric=scripted(5, 3, 2), **HELD_OUT)
    assert run.info["model_step"] == 1
    assert "was better before training than at step 1" in " ".join(capsys.readouterr().err.split())


def test_patience_goes_by_the_loss_and_outlives_a_stop(sft, tmp_path):
    learning = {"steps": 12, "lr": 0.1, "schedule": "constant", "eval_share": 0.3, "patience": 2}
    unbroken = sft(**learning)
    losses = column(unbroken, "loss", "eval")
    assert len(losses) - 1 == losses.index(min(losses)) + 2 < 12
    with stopping_after(len(losses) - 2):
        sft(**learning, out=tmp_path)
    assert (column(tunefork.resume(tmp_path), "loss", "eval"), same_weights(tunefork.Run(tmp_path), unbroken)) == (
        losses,
        True,
    )


@pytest.mark.parametrize(
    "options",
    [{}, {"adapter": "none"}, {"adapter": "cpt", "shots": 1}, {"adapter": "dora", "quantize": "nf4", "plain": True}],
)
@pytest.mark.sampled(every=3)
def test_a_checkpoint_serves_eval_chat_and_predict(sft, records, tmp_path, options):
    learning = {"lr": 0.01, "schedule": "constant", "system": "Be red.", **options}
    run, shorter = sft(steps=3, save_every=1, keep_last=3, **learning), sft(steps=1, **learning)
    expected = tunefork.eval(shorter, data=records, **CPU)["model"]["loss"]
    assert tunefork.eval(run, data=records, checkpoint=1, **CPU)["model"]["loss"] == pytest.approx(expected, rel=1e-6)
    first, short = run.path / "checkpoints" / "step-1", {"max_new_tokens": 6, **CPU}
    tunefork.predict(first, data=[{"prompt": "Why?"}], out=tmp_path / "out", **short)
    replies = tunefork.chat(first, "Why?", **short), json.loads((tmp_path / "out").read_text())["prediction"]
    assert replies == (tunefork.chat(shorter, "Why?", **short),) * 2


@pytest.mark.parametrize("has_final_checkpoint", [True, False])
def test_a_finished_run_trains_on_and_keeps_its_old_model_meanwhile(sft, has_final_checkpoint, monkeypatch):
    learning = {"batch_size": 5, "schedule": "constant", "warmup": 0}
    run, old = sft(epochs=1, **learning), sft(epochs=1, **learning)
    if not has_final_checkpoint:  # As in a run of the first release.
        shutil.rmtree(run.path / "final_checkpoint")
    with stopping_after(5):
        tunefork.resume(run, epochs=2)
    with monkeypatch.context() as patch:
        patch.delattr(RunWriter, "save_model")
        with pytest.raises(AttributeError):
            tunefork.resume(run)
    assert (same_weights(run, old), run.info["model_step"]) == (True, 3)
    tunefork.resume(run)
    assert (same_weights(run, sft(epochs=2, **learning)), column(run, "step")) == (True, [1, 2, 3, 4, 5, 6])
    assert tunefork.resume(run, epochs=2).info["model_step"] == 6
    with pytest.raises(tunefork.RefusedError, match="already has 2"):
        tunefork.resume(run, epochs=1)


def test_a_few_labels_get_precision_recall_and_a_confusion_table():
    found = label_metrics(range(5), [*"aaabb"], [*"aabb", "no idea"])
    assert found["labels"] == {
        "a": {"precision": 1, "recall": pytest.approx(2 / 3), "f1": 0.8, "count": 3},
        "b": {"precision": 0.5, "recall": 0.5, "f1": 0.5, "count": 2},
    }
    assert found["confusion"] == {"a": {"a": 2, "b": 1, "(other)": 0}, "b": {"a": 0, "b": 1, "(other)": 1}}
    assert not are_labels(["a", "b"])


@pytest.mark.parametrize(
    ("method", "options", "message"),
    [
        ("sft", {"patience": 1}, "needs records to evaluate"),
        (
            "sft",
            {"eval_metric": "exact", "eval_share": 0.5, "data": [{"text": "a b"}, {"text": "b a"}]},
            "is plain text",
        ),
        ("reward", {"eval_metric": "exact", "eval_share": 0.5}, "writes none"),
    ],
)
def test_a_metric_that_cannot_be_had_is_refused(llama, records, method, options, message):
    with pytest.raises(tunefork.RefusedError, match=message):
        getattr(tunefork, method)(**{"model": llama, "data": records, **options})


@pytest.mark.exhaustive
def test_mlflow_gets_one_run_across_a_resume(sft, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/mlflow.db")
    monkeypatch.chdir(tmp_path)
    from mlflow import MlflowClient

    with stopping_after(1):
        sft(steps=2, track="mlflow", eval_metric=spelling, out=tmp_path / "run", **HELD_OUT)
    run, client = tunefork.resume(tmp_path / "run"), MlflowClient()
    (stored,) = client.search_runs([client.get_experiment_by_name("tunefork").experiment_id])
    assert (stored.info.status, stored.data.params["steps"]) == ("FINISHED", "2")
    for split, name in (("train", "loss"), ("eval", "metric/spelling")):
        history = sorted(client.get_metric_history(stored.info.run_id, f"{split}/{name}"), key=lambda each: each.step)
        assert [each.value for each in history] == column(run, name, split)

    given = client.create_run(stored.info.experiment_id).info.run_id
    client.log_param(given, "steps", "the caller's own")
    monkeypatch.setenv("MLFLOW_RUN_ID", given)
    run = sft(steps=1, track="mlflow")
    assert [each.value for each in client.get_metric_history(given, "train/loss")] == column(run, "loss")
