"""Training and sampling with images, against transformers' own processor and forward on each record alone."""

import json
import shutil
from collections import Counter
from functools import cache
from types import SimpleNamespace

import pytest
import torch
from families import published_class
from oracles import column, flat, relative_gap, saved_weights, stopping_after
from peft import PeftModel, get_peft_model_state_dict
from ranks import run_on_ranks
from tiny import write_jsonl
from vision import SEEING, noise, own_inputs, own_logprobs, own_processor, own_reply, prompts_with_images, save_seeing

import tunefork
from tunefork import RefusedError
from tunefork._cli import main
from tunefork._core.terminal import printable
from tunefork._models import vision

pytestmark = pytest.mark.slow

CPU = {"device": "cpu", "precision": "fp32"}
MAIN = ["idefics3", "qwen3_vl", "qwen3_5", "gemma3", "mistral3"]
# After one step of this, each weight has moved by its gradient.
DESCENT = "import torch\n\ndef descend(parameters, lr):\n    return torch.optim.SGD(parameters, lr)\n"


@pytest.fixture(scope="module")
def case(tmp_path_factory):
    """A family's model and records, and a first run, which leaves no LoRA B at zero."""

    @cache
    def make(family, targets=None):
        folder = tmp_path_factory.mktemp(family)
        base, prompts = save_seeing(folder / "base", family), prompts_with_images(folder)
        records = [{"prompt": prompt, "completion": "Red" + " or blue" * row} for row, prompt in enumerate(prompts)]
        data = write_jsonl(folder / "records.jsonl", records)
        (folder / "descent.py").write_text(DESCENT)
        learning = {"steps": 2, "lr": 1e-2, "targets": targets, "train_tokens": "none"}
        first = tunefork.sft(model=base, data=data, **learning, out=folder / "first", **CPU)
        step = {"model": first.path, "data": data, "steps": 1, "lr": 1, "warmup": 0, "max_grad_norm": 0}
        step |= {"optimizer": f"{folder / 'descent.py'}:descend", "precision": "fp32"}
        return SimpleNamespace(family=family, base=base, prompts=prompts, data=data, first=first, step=step)

    return make


def with_peft(case):
    model = published_class(case.family).from_pretrained(case.base, attn_implementation="eager")
    return PeftModel.from_pretrained(model, case.first.model_path, is_trainable=True, torch_device="cpu").eval()


def reply_of(row):
    return row["ids"][row["trained"].index(True) :]


def assert_is_transformers_step(run, case):
    model, processor = with_peft(case), own_processor(case.base)
    rows = zip(case.prompts, tunefork.preview(model=case.base, data=case.data), strict=True)
    loss = -torch.cat([own_logprobs(model, processor, prompt, reply_of(row)) for prompt, row in rows]).mean()
    loss.backward()
    gradients = {name: weight.grad for name, weight in model.named_parameters() if weight.requires_grad}
    expected = flat(get_peft_model_state_dict(model, gradients, save_embedding_layers=False))
    assert column(run, "loss") == pytest.approx([loss.item()], rel=1e-5)
    assert column(run, "grad_norm") == pytest.approx([expected.norm().item()], rel=1e-4)
    if ":" in run.config["optimizer"]:
        assert relative_gap(flat(saved_weights(case.first)) - flat(saved_weights(run)), expected) < 1e-4


@pytest.mark.parametrize("family", MAIN)
@pytest.mark.sampled(every=2)
def test_tokens_are_those_of_the_models_own_processor(case, family):
    case = case(family)
    processor, rows = own_processor(case.base), tunefork.preview(model=case.base, data=case.data)
    for prompt, row in zip(case.prompts, rows, strict=True):
        assert row["ids"][: row["trained"].index(True)] == own_inputs(processor, prompt)["input_ids"][0].tolist()
    assert [len(row.get("images", ())) for row in rows] == [1, 1, 1, 3, 0, 2]


@pytest.mark.parametrize("family", SEEING)
@pytest.mark.sampled(every=3)
def test_loss_and_gradients_are_transformers(case, family, device, tmp_path):
    case = case(family)
    run = tunefork.sft(**case.step, device=device.type, out=tmp_path)
    assert_is_transformers_step(run, case)
    forest = run.info["choices"]["prefix_forest"]
    assert (forest["value"], "folded" in forest["reason"]) == (True, family.startswith("qwen3_5")), forest
    assert run.info["choices"]["fused_layers"]["value"]
    image = tunefork.preview(model=case.base, data=case.data)[0]["images"][0]
    assert column(run, "tokens")[0] - column(run, "computed_tokens")[0] > image["tokens"]


@pytest.mark.parametrize(("family", "options"), [("qwen3_vl", {"plain": True}), ("gemma3", {"recompute": True})])
def test_so_they_are_on_other_paths(case, family, options, tmp_path):
    assert_is_transformers_step(tunefork.sft(**case(family).step, **options, device="cpu", out=tmp_path), case(family))


@pytest.mark.parametrize("families", [["qwen3_5"], pytest.param(MAIN, marks=pytest.mark.exhaustive)], ids="+".join)
@pytest.mark.sampled(every=2)
@pytest.mark.exhaustive
def test_so_they_are_on_two_ranks(case, families, device, tmp_path):
    cases = {family: case(family) for family in families} | {"sharded": case("qwen3_vl", "text,projector,tower")}
    cases["a rank with text alone"] = case("mistral3", "projector")
    jobs = {name: each.step | {"device": device.type, "out": tmp_path / name} for name, each in cases.items()}
    jobs["sharded"] |= {"parallel": "fsdp", "optimizer": "adamw"}
    jobs["a rank with text alone"] |= {"parallel": "fsdp", "optimizer": "adamw", "micro_tokens": 1}
    runs, _ = run_on_ranks(2, device.type, jobs, tmp_path)
    for name, each in cases.items():
        assert_is_transformers_step(runs[name], each)


@pytest.mark.parametrize(
    ("family", "targets", "parts"),
    [
        ("qwen3_vl", "text,projector,tower", {"language_model", "merger", "blocks"}),
        ("mistral3", "projector", {"multi_modal_projector"}),
    ],
)
@pytest.mark.exhaustive
def test_the_tower_and_the_projector_train_when_named_and_are_merged(case, family, targets, parts, tmp_path):
    case = case(family, targets)
    assert_is_transformers_step(tunefork.sft(**case.step, device="cpu", out=tmp_path / "run"), case)
    words = {word for name in saved_weights(case.first) for word in name.split(".")}
    assert words & {"language_model", "merger", "blocks", "multi_modal_projector", "vision_tower"} == parts

    tunefork.export(case.first, out=tmp_path / "merged", device="cpu")
    models = published_class(family).from_pretrained(tmp_path / "merged"), with_peft(case)
    found, expected = (own_logprobs(each, own_processor(case.base), case.prompts[3], [5, 6, 7]) for each in models)
    assert relative_gap(found, expected) < 1e-5


@pytest.mark.parametrize(("family", "plain"), [*((family, False) for family in MAIN), ("qwen3_vl", True)])
@pytest.mark.sampled(every=3)
def test_predictions_are_transformers_greedy_text(case, family, plain, device, tmp_path):
    case, out = case(family), tmp_path / "out.jsonl"
    options = {"max_new_tokens": 10, "plain": plain, "device": device.type, "precision": "fp32"}
    tunefork.predict(case.first.path, data=case.data, out=out, **options)
    model, processor = with_peft(case), own_processor(case.base)
    expected = [own_reply(model, processor, prompt, 10) for prompt in case.prompts]
    assert [json.loads(line)["prediction"] for line in out.read_text().splitlines()] == expected


@pytest.fixture
def tower_runs(monkeypatch):
    runs, run = Counter(), vision.Vision._run_tower
    monkeypatch.setattr(vision.Vision, "_run_tower", lambda self, image: runs.update([image.id]) or run(self, image))
    return runs


def test_dpo_reads_transformers_logprobs_and_runs_the_tower_once_for_an_image(case, tower_runs, tmp_path):
    case = case("qwen3_5")
    tower_runs.clear()
    pairs = [{"prompt": prompt, "chosen": "Red", "rejected": "Blue or red"} for prompt in case.prompts]
    run = tunefork.dpo(model=case.first.path, data=pairs, epochs=2, loss="simpo", beta=1, out=tmp_path, **CPU)
    # The start-up check has an image of its own, unless its result is already known.
    assert list(tower_runs.values()) in ([1] * 3, [1] * 4)
    model, processor = with_peft(case), own_processor(case.base)
    chosen = zip(case.prompts, tunefork.preview(model=case.base, data=pairs)[::2], strict=True)
    means = [own_logprobs(model, processor, prompt, reply_of(row)).mean().item() for prompt, row in chosen]
    assert column(run, "chosen_reward")[0] == pytest.approx(sum(means) / len(means), rel=1e-5)


@pytest.mark.parametrize("family", ["qwen3_vl", "qwen3_5", "gemma3"])
@pytest.mark.sampled(every=2)
def test_grpo_shares_an_image_and_takes_a_sampled_image_token_for_text(case, family, tower_runs, tmp_path):
    case = case(family)
    tower_runs.clear()
    token, seen = json.loads((case.base / "tokenizer_config.json").read_text())["image_token"], []

    def length(completions, **_):
        seen.extend(map(str, completions))
        return [len(str(each)) for each in completions]

    sampling = {"reward": length, "group_size": 8, "max_new_tokens": 24, "temperature": 3, "steps": 1}
    fast = tunefork.grpo(model=case.first.path, data=case.data, **sampling, out=tmp_path / "fast", **CPU)
    assert set(tower_runs.values()) == {1}
    assert fast.info["choices"]["shared_decoding"]["value"], fast.info["choices"]["shared_decoding"]
    assert any(token in text for text in seen)
    plain = tunefork.grpo(model=case.first.path, data=case.data, **sampling, plain=True, out=tmp_path / "plain", **CPU)
    for key in ("reward", "grad_norm"):
        assert column(fast, key) == pytest.approx(column(plain, key), rel=1e-4)


@pytest.mark.parametrize(
    ("method", "options"),
    [
        ("kto", {}),
        ("dpo", {"loss": "orpo"}),
        ("ppo", {"reward": "pattern:a", "max_new_tokens": 4}),
        ("dpo", {"targets": "tower"}),
        ("sft", {"adapter": "none", "columns": "prompt=prompt,completion=chosen"}),
        ("dpo", {"adapter": "dora", "quantize": "nf4"}),
    ],
)
@pytest.mark.sampled(every=2)
def test_other_methods_and_adapters_agree_with_the_plain_path(case, method, options, tmp_path):
    case = case("qwen3_vl")
    pairs = [{"prompt": prompt, "chosen": "Red", "rejected": "Blue or red"} for prompt in case.prompts]
    job = {"model": case.base, "data": pairs, "steps": 1, **options, **CPU}
    fast, plain = (getattr(tunefork, method)(**job, plain=each, out=tmp_path / str(each)) for each in (False, True))
    assert column(fast, "grad_norm") == pytest.approx(column(plain, "grad_norm"), rel=1e-3)


@pytest.mark.needs("bf16")
@pytest.mark.parametrize("family", ["qwen3_vl", "gemma3"])
def test_bf16_keeps_the_fast_paths_and_nearly_the_loss(case, family, device, tmp_path):
    half, full = (
        tunefork.sft(**case(family).step | {"precision": each}, device=device.type, out=tmp_path / each)
        for each in ("bf16", "fp32")
    )
    assert column(half, "loss") == pytest.approx(column(full, "loss"), rel=2e-2)
    assert all(half.info["choices"][path]["value"] for path in ("prefix_forest", "fused_layers"))


def test_a_cache_without_room_changes_nothing_but_the_towers_runs(case, tower_runs, monkeypatch, tmp_path):
    case = case("idefics3")
    job = {"model": case.base, "data": case.data, "epochs": 2, **CPU}
    roomy = tunefork.sft(**job, out=tmp_path / "roomy")
    tower_runs.clear()
    monkeypatch.setattr(vision, "CACHE_BYTES", 0)
    assert column(tunefork.sft(**job, out=tmp_path / "tight"), "loss") == column(roomy, "loss")
    assert min(tower_runs.values()) > 1


def test_a_resume_is_exact_and_notices_a_changed_image(case, tmp_path):
    base = case("qwen3_vl").base
    records = [{"prompt": prompt, "completion": "Red"} for prompt in prompts_with_images(tmp_path)]
    job = {"model": base, "data": write_jsonl(tmp_path / "d.jsonl", records), "batch_size": 2, **CPU}
    whole = tunefork.sft(**job, out=tmp_path / "whole")
    with stopping_after(1):
        tunefork.sft(**job, out=tmp_path / "stopped")
    original = shutil.copy(tmp_path / "one.png", tmp_path / "kept")
    noise(9, (100, 60)).save(tmp_path / "one.png")
    with pytest.raises(RefusedError, match=r"An image of .* is not what this run began with"):
        tunefork.resume(tmp_path / "stopped")
    shutil.copy(original, tmp_path / "one.png")
    assert torch.equal(flat(saved_weights(tunefork.resume(tmp_path / "stopped"))), flat(saved_weights(whole)))


@pytest.mark.parametrize(("family", "side"), [("idefics3", 28), ("qwen3_vl", 64), ("mistral3", 56)])
@pytest.mark.sampled(every=2)
def test_the_image_size_is_saved_and_serves_chat_eval_and_the_export(case, family, side, tmp_path, capsys):
    case, merged = case(family), tmp_path / "merged"
    run = tunefork.sft(model=case.base, data=case.data, image_size=side, lr=1e-2, out=tmp_path / "run", **CPU)
    small, large = (tunefork.preview(model=each, data=case.data)[0] for each in (run.path, case.base))
    assert small["images"][0]["tokens"] < large["images"][0]["tokens"]
    found = tunefork.eval(run.path, data=case.data, **CPU)
    assert found["base"]["loss"] == pytest.approx(column(run, "loss")[0], rel=1e-5)
    assert found["data"]["trained_on"] == found["data"]["kept"]

    tunefork.export(run, out=merged, device="cpu")
    expected = own_reply(published_class(family).from_pretrained(merged), own_processor(merged), case.prompts[0], 6)
    capsys.readouterr()
    image = case.prompts[0][0]["content"][0]["path"]
    assert (
        main(
            [
                "chat",
                str(run.path),
                "--image",
                image,
                "--prompt=What is the colour?",
                "--max-new-tokens=6",
                "--device=cpu",
            ]
        )
        == 0
    )
    assert capsys.readouterr().out == printable(expected) + "\n"


@pytest.mark.exhaustive
def test_a_dry_run_counts_the_tower(case):
    case = case("gemma3")
    text = [{"prompt": "What?", "completion": "Red"}]
    seeing, blind = (tunefork.sft(model=case.base, data=each, dry_run=True, **CPU) for each in (case.data, text))
    own = published_class("gemma3").from_pretrained(case.base).model
    tower, projector = (
        sum(map(torch.numel, each.parameters())) for each in (own.vision_tower, own.multi_modal_projector)
    )
    assert (seeing["images"], seeing["tower_weights"], seeing["why_no_activations"]) == (3, tower + projector, None)
    assert seeing["memory_bytes"]["weights"] - blind["memory_bytes"]["weights"] >= 4 * tower


def test_what_cannot_take_images_refuses_by_name(case, llama, tmp_path):
    case = case("gemma3")
    pairs = [{"prompt": case.prompts[0], "chosen": "Red", "rejected": "Blue"}]
    for method, options, cause in [
        ("sft", {"model": llama}, "images are read only for SmolVLM"),
        ("sft", {"model": llama, "image_size": 64}, "--image-size needs a model whose images are read"),
        ("sft", {"image_size": 28}, "sees every image at 56 pixels"),
        ("sft", {"adapter": "eva"}, "--adapter eva cannot train on images"),
        ("sft", {"targets": "projector"}, "no linear layer to adapt"),
        ("sft", {"targets": "text,twoer"}, "twoer names no linear layer"),
        ("sft", {"targets": "tower", "data": [{"text": "Red"}]}, "the data has no images"),
        ("reward", {"data": pairs}, "A reward model cannot be trained on images"),
        ("distill", {"teacher": case.base}, "A teacher does not work with images"),
        ("grpo", {"reward": "exact", "sampler": "http://127.0.0.1:9"}, "--sampler does not work with images"),
    ]:
        with pytest.raises(RefusedError, match=cause):
            getattr(tunefork, method)(**{"model": case.base, "data": case.data, "out": tmp_path, **CPU} | options)


def test_an_adapter_refuses_data_that_it_cannot_serve(case, tmp_path):
    case, text = case("gemma3"), [{"prompt": f"Is {row} red?", "completion": "Red"} for row in range(8)]
    job = {"steps": 1, "train_tokens": "none", **CPU}
    tower = tunefork.sft(model=case.base, data=case.data, targets="tower", out=tmp_path / "tower", **job)
    with pytest.raises(RefusedError, match="the data has no images"):
        tunefork.sft(model=tower.path, data=text, out=tmp_path / "more", **CPU)
    tuned = tunefork.sft(model=case.base, data=text, adapter="cpt", out=tmp_path / "cpt", steps=1, **CPU)
    with pytest.raises(RefusedError, match="CPT adapter does not work with images"):
        tunefork.eval(tuned, data=case.data, **CPU)


def test_mistral_3_takes_an_image_of_one_token(case, tmp_path):
    base, parts = case("mistral3").base, [{"type": "text", "text": "What?"}]
    for seed in range(2):
        noise(seed, (8, 8)).save(tmp_path / f"{seed}.png")
        parts.insert(0, {"type": "image", "path": str(tmp_path / f"{seed}.png")})
    # transformers itself fails on one such image alone.
    prompt = [{"role": "user", "content": parts}]
    job = {"model": base, "data": [{"prompt": prompt, "completion": "Red"}]}
    (row,) = tunefork.preview(**job)
    assert [image["tokens"] for image in row["images"]] == [1, 1]
    model = published_class("mistral3").from_pretrained(base)
    expected = -own_logprobs(model, own_processor(base), prompt, reply_of(row)).mean().item()
    assert column(tunefork.sft(**job, steps=1, out=tmp_path / "run", **CPU), "loss") == pytest.approx([expected])
