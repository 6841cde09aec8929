import json
import shutil
import subprocess
import sys
from functools import cache

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import tunefork
from tunefork._commands.compare import print_comparison
from tunefork._core.errors import RefusedError
from tunefork._objectives.sft import Sft
from tunefork._runs.compare import compare_runs

PRECISIONS = ["fp32", "fp16", "bf16"]


@pytest.fixture(scope="module")
def trained(llama, records, tmp_path_factory):
    """The folder of a real run; the same settings are trained only once."""

    @cache
    def train(settings):
        return tunefork.sft(model=llama, data=records, out=tmp_path_factory.mktemp("run"), **dict(settings)).path

    defaults = {"device": "cpu", "precision": "fp32", "adapter": "lora", "lr": 1e-3, "steps": 4, "shuffle": True}
    return lambda **settings: train(frozenset((defaults | settings).items()))


@pytest.fixture
def copy(tmp_path_factory):
    return lambda run: shutil.copytree(run, tmp_path_factory.mktemp("copy") / "run")


def with_record(run, **changes):
    file = run / "run.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))
    return run


def with_lines(run, change):
    """`change` gives the entries to replace in a line of metrics."""
    lines = [line | change(line) for line in tunefork.Run(run).metrics]
    (run / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    return run


def with_curves(run, losses, norms=None):
    norms = norms or [1.0] * len(losses)
    lines = [
        {"step": step, "split": "train", "loss": loss, "grad_norm": norm}
        for step, (loss, norm) in enumerate(zip(losses, norms, strict=True), 1)
    ]
    (run / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    return with_record(run, precision="bf16")


def with_weights(run, change):
    (file,) = (run / "model").glob("*.safetensors")
    save_file({name: change(weight) for name, weight in load_file(file).items()}, file)
    return run


def judged(a, b):
    """The result, which must be plain JSON, printable, and the same verdict in either order."""
    result, swapped = compare_runs(a, b), compare_runs(b, a)
    assert json.loads(json.dumps(result, allow_nan=False)) == result
    assert (swapped["agree"], swapped["first_departure"]) == (result["agree"], result["first_departure"])
    assert result["agree"] == (not result["reasons"])
    print_comparison(result)
    return result


def says(result, words):
    return any(words in reason for reason in result["reasons"])


@pytest.mark.slow
@pytest.mark.parametrize(("adapter", "steps"), [("lora", 2), ("none", 12)])
@pytest.mark.parametrize(
    "change", [{"micro_tokens": 40}, {"plain": True}, {"precision": "bf16"}, {"precision": "fp16"}], ids=str
)
def test_hardware_settings_do_not_part_runs(trained, adapter, steps, change):
    result = judged(trained(adapter=adapter, steps=steps), trained(adapter=adapter, steps=steps, **change))
    assert result["reasons"] == []
    assert result["first_departure"] is None
    assert result["tolerances"]["precision"] == change.get("precision", "fp32")
    assert [(setting["name"], setting["hardware"]) for setting in result["settings"]] == [(*change, True)]


@pytest.mark.slow
def test_bf16_is_coarser_than_fp16(trained):
    result = judged(trained(precision="bf16"), trained(precision="fp16"))
    assert result["agree"]
    assert result["tolerances"]["precision"] == "bf16"


def test_a_real_models_bf16_rounding_passes(trained, copy):
    """SmolLM2-135M in bf16 and in fp32."""
    a = with_curves(copy(trained()), [2.37419, 1.43679], [0.46982, 0.29498])
    b = with_curves(copy(trained()), [2.37527, 1.43304], [0.46940, 0.28837])
    assert judged(a, b)["agree"]
    for bias in (0.99, 1.01):
        assert not judged(a, with_curves(b, [2.37527 * bias, 1.43304 * bias], [0.46940, 0.28837]))["agree"]


@pytest.mark.slow
@pytest.mark.parametrize("precision", PRECISIONS)
def test_a_tenth_more_learning_rate_fails(trained, precision):
    result = judged(trained(), trained(precision=precision, lr=1.1e-3))
    assert result["first_departure"] == 1
    assert "learning rate" in result["reasons"][0]
    assert {"name": "lr", "a": 1e-3, "b": 1.1e-3, "hardware": False} in result["settings"]


def test_the_logged_learning_rate_alone_tells(trained, copy):
    other = with_lines(copy(trained()), lambda line: {"lr": line["lr"] * 1.1} if line["step"] >= 3 else {})
    assert judged(trained(), other)["first_departure"] == 3


def test_a_longer_update_alone_tells(trained, copy):
    a, b = copy(trained()), copy(trained(precision="bf16"))
    assert judged(with_record(a, update_norm=0.3), with_record(b, update_norm=0.301))["agree"]
    assert says(judged(a, with_record(b, update_norm=0.33)), "farther")


@pytest.mark.slow
@pytest.mark.parametrize("shuffle", [True, False])
def test_another_seed_fails(trained, shuffle):
    result = judged(trained(shuffle=shuffle), trained(shuffle=shuffle, seed=1, precision="bf16"))
    assert says(result, "final weights")
    assert says(result, "other records") == shuffle


@pytest.mark.slow
@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize(("steps", "bias"), [(2, 0.99), (2, 1.01), (12, 1.01)])
@pytest.mark.sampled(every=4)
def test_a_loss_biased_by_a_hundredth_fails(trained, sft, monkeypatch, precision, steps, bias):
    sound = trained(steps=steps)
    monkeypatch.setattr(Sft, "loss_weights", {"nll": bias})
    result = judged(sound, sft(steps=steps, precision=precision).path)
    assert result["first_departure"] == 1
    assert says(result, f"loss drifts {'above' if bias > 1 else 'below'}")


def test_gaps_on_both_sides_are_no_drift(trained, copy):
    flat = with_curves(copy(trained()), [2.0] * 40)
    assert judged(flat, with_curves(copy(trained()), [2.02, 1.98] * 20))["agree"]
    assert judged(flat, with_curves(copy(trained()), [2.0] * 10 + [2.02] * 30))["first_departure"] == 11


def test_a_loss_near_zero_is_held_to_an_absolute_gap(trained, copy):
    assert judged(with_curves(copy(trained()), [0.002, 0.0]), with_curves(copy(trained()), [0.003, 0.0]))["agree"]


@pytest.mark.parametrize("name", ["loss", "grad_norm", "tokens", "trained_tokens"])
def test_the_first_step_that_departs_is_named(trained, copy, capsys, name):
    other = with_lines(copy(trained()), lambda line: {name: line[name] * 2} if line["step"] >= 3 else {})
    assert judged(trained(), other)["first_departure"] == 3
    assert "first depart at step 3" in capsys.readouterr().out


def test_a_skipped_step_must_be_skipped_in_both(trained, copy):
    skip = {"loss": None, "grad_norm": None, "skipped": True}
    other = with_lines(copy(trained()), lambda line: skip if line["step"] == 2 else {})
    assert judged(trained(), other)["first_departure"] == 2
    assert judged(other, other)["agree"]


@pytest.mark.slow
def test_evaluations_are_compared_at_common_steps(trained, records, copy):
    a, b = trained(eval_data=records), trained(eval_data=records, eval_every=1)
    result = judged(a, b)
    assert result["agree"]
    assert [row["step"] for row in result["evaluations"]] == [0, 4]
    assert result["settings"] == [{"name": "eval_every", "a": None, "b": 1, "hardware": False}]

    other = with_lines(copy(b), lambda line: {"loss": 1.0} if line["split"] == "eval" else {})
    assert judged(a, other)["first_departure"] == 0
    assert judged(a, with_record(other, eval_data={"fingerprint": "other"}))["agree"]


def test_a_shorter_run_is_compared_as_far_as_it_goes(trained):
    result = judged(trained(schedule="constant"), trained(schedule="constant", steps=2))
    assert result["first_departure"] == 3
    assert [row["loss"]["gap"] for row in result["steps"]] == [0, 0]


def test_an_unfinished_run_agrees_with_none(trained, copy):
    other = with_record(copy(trained()), status="running")
    shutil.rmtree(other / "model")
    assert judged(trained(), other)["reasons"] == ["B did not finish: its status is running."]
    (other / "metrics.jsonl").write_text('{"step": 1, "spl')
    assert judged(trained(), other)["steps"] == []


@pytest.mark.parametrize(
    ("change", "words"), [({"data": {"fingerprint": "0"}}, "fingerprints"), ({"method": "dpo"}, "methods")]
)
def test_other_data_or_another_method_fails(trained, copy, change, words):
    assert says(judged(trained(), with_record(copy(trained()), **change)), words)


def test_the_weight_gap_is_relative_to_the_update(trained, copy):
    a = with_record(copy(trained()), update_norm=2.0)
    b = with_weights(copy(a), lambda weight: weight + np.float32(0.01))
    count = sum(weight.size for weight in load_file(a / "model/adapter_model.safetensors").values())
    result = judged(a, b)
    assert (result["agree"], result["first_departure"]) == (False, None)
    assert result["weights"]["gap"] == pytest.approx(0.01 * count**0.5 / 2, rel=1e-4)

    weights = judged(with_record(a, update_norm=None), with_record(b, update_norm=None))["weights"]
    assert weights["relative_to"] == "learning_rates"
    assert weights["gap"] == pytest.approx(0.01 / sum(line["lr"] for line in tunefork.Run(a).metrics), rel=1e-4)


@pytest.mark.slow
def test_weights_that_cannot_be_measured_fail(trained, copy):
    assert says(judged(trained(), with_weights(copy(trained()), lambda weight: weight * np.nan)), "not finite")
    assert says(judged(trained(), trained(rank=4)), "other tensors")
    assert judged(trained(lr=0), trained(lr=0, plain=True))["agree"]
    assert says(judged(trained(lr=0), trained(lr=0, seed=1)), "neither run moved")


def test_weights_may_be_sharded(trained, copy):
    other = copy(trained())
    whole = other / "model/adapter_model.safetensors"
    for number, (name, weight) in enumerate(load_file(whole).items()):
        save_file({name: weight}, other / f"model/shard-{number}.safetensors")
    whole.unlink()
    assert judged(trained(), other)["weights"]["gap"] == 0


def test_cost_and_circumstances_are_shown_as_text(trained, copy, capsys):
    other = with_lines(copy(trained()), lambda line: {"seconds": line["seconds"] * 2, "peak_memory_bytes": None})
    info = tunefork.Run(other).info
    with_record(other, device=info["device"] | {"name": "[red]\x1b[2J"}, versions=info["versions"] | {"torch": "9"})
    result = judged(trained(), other)
    assert result["agree"]
    assert result["tokens_per_second"]["a"] == pytest.approx(2 * result["tokens_per_second"]["b"])
    assert result["peak_memory_bytes"]["b"] is None
    assert [setting["name"] for setting in result["settings"]] == ["device.name", "versions.torch"]
    assert r"[red]\x1b[2J" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("entry", "text", "cause"),
    [
        ("run.json", None, "not a run"),
        ("run.json", "{", "Cannot read run.json"),
        ("run.json", "[]", "Cannot read run.json"),
        ("run.json", '{"format": 99}', "format 99"),
        ("run.json", '{"format": 1}', "status"),
        ("config.yaml", "a: [", "Cannot read config.yaml"),
        ("config.yaml", "", "Cannot read config.yaml"),
        ("metrics.jsonl", None, "No such file"),
        ("metrics.jsonl", "", "no step"),
        ("metrics.jsonl", '{"step": 1, "split": "train", "loss": "low"}\n', "loss"),
        ("metrics.jsonl", '{"step": 2, "split": "train", "loss": 1}\n', "where step 1 should"),
        ("model/adapter_model.safetensors", "junk", "Cannot read the model"),
        ("model/adapter_model.safetensors", None, "no weights"),
    ],
)
def test_a_damaged_run_is_refused(trained, copy, entry, text, cause):
    other = copy(trained())
    (other / entry).unlink()
    if text is not None:
        (other / entry).write_text(text)
    with pytest.raises(RefusedError, match=cause):
        compare_runs(trained(), other)


@pytest.mark.slow
def test_comparing_needs_no_torch(trained):
    code = "import sys, tunefork._runs.compare as c; c.compare_runs(*sys.argv[1:]); sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code, trained(), trained()], check=True)
