"""The dry run's plan, beside what the run then does."""

import gc
import json
from contextlib import contextmanager

import numpy as np
import pytest
import torch
from families import save_family
from tiny import save_tiny_model, tiny_tokenizer, write_jsonl
from transformers import AutoConfig, LlamaConfig

import tunefork
from tunefork._cli import main
from tunefork._devices import Cpu
from tunefork._models.memory import live_bytes

SIZES = {
    "small": {"hidden_size": 96, "intermediate_size": 256, "num_hidden_layers": 4},
    "medium": {"hidden_size": 160, "intermediate_size": 448, "num_hidden_layers": 5, "vocab_size": 4000},
    "large": {"hidden_size": 256, "intermediate_size": 704, "num_hidden_layers": 6, "tie_word_embeddings": False},
}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return {name: save_tiny_model(tmp_path_factory.mktemp(name), **shape) for name, shape in SIZES.items()}


@pytest.fixture(scope="module")
def long_records(tmp_path_factory):
    letters = np.random.default_rng(0).choice(list("abcdefgh "), (4, 200))
    rows = [
        {"prompt": "".join(row[:20]), "completion": "".join(row[20 : 200 - 40 * number])}
        for number, row in enumerate(letters)
    ]
    return write_jsonl(tmp_path_factory.mktemp("data") / "long.jsonl", rows)


@pytest.fixture(scope="module")
def llama_70b(tmp_path_factory):
    """A config and a tokenizer, and no weights."""
    folder = tmp_path_factory.mktemp("70b")
    shape = {"hidden_size": 8192, "intermediate_size": 28672, "num_attention_heads": 64, "num_key_value_heads": 8}
    LlamaConfig(vocab_size=128256, num_hidden_layers=80, **shape).save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return folder


@pytest.fixture
def simulator(device):
    module = torch.get_device_module(device.type)
    if not hasattr(module, "set_memory_cap"):
        pytest.skip("only the simulator counts every byte, and has a cap")
    return module


@contextmanager
def free_memory(simulator, size):
    total = simulator.mem_get_info()[1]
    simulator.set_memory_cap(simulator.memory_allocated() + size)
    try:
        yield
    finally:
        simulator.set_memory_cap(total)


@pytest.fixture(autouse=True)
def _no_earlier_model():
    """A finished run's modules refer to each other, so only the collector frees them."""
    gc.collect()


def train_lines(run):
    lines = map(json.loads, (run.path / "metrics.jsonl").read_text().splitlines())
    return [line for line in lines if line["split"] == "train"]


@pytest.mark.parametrize(
    ("size", "settings"),
    [
        ("small", {"precision": "fp32"}),
        ("small", {"precision": "bf16", "adapter": "none"}),
        ("small", {"precision": "fp32", "plain": True}),
        ("medium", {"precision": "bf16"}),
        ("medium", {"precision": "fp32", "adapter": "none", "micro_tokens": 256}),
        ("large", {"precision": "fp32", "recompute": True}),
        ("large", {"precision": "bf16", "adapter": "none"}),
    ],
    ids=str,
)
def test_the_estimate_is_within_a_fifth_of_the_measured_peak(
    sft, models, long_records, device, simulator, size, settings
):
    settings = {"model": models[size], "data": long_records, "device": device.type, "steps": 1, **settings}
    plan = sft(dry_run=True, **settings)
    before = simulator.memory_allocated()
    simulator.reset_peak_memory_stats()
    (line,) = train_lines(sft(**settings))
    assert plan["memory_bytes"]["total"] == pytest.approx(line["peak_memory_bytes"] - before, rel=0.2)


def test_the_last_layer_which_skips_the_prompt_does_not_stand_for_the_others(sft, models, device, simulator):
    rows = [{"prompt": letter * 300, "completion": "Yes"} for letter in "xz"]
    settings = {"model": models["large"], "data": rows, "device": device.type, "steps": 1}
    plan = sft(dry_run=True, **settings)
    assert plan["memory_bytes"]["total"] == pytest.approx(peak_of(simulator, sft, settings), rel=0.05)


@pytest.mark.exhaustive
def test_a_long_held_out_record_makes_the_evaluation_the_peak(sft, models, device, simulator):
    held_out = [{"prompt": "Yes", "completion": "x" * 490}]
    settings = {"model": models["medium"], "eval_data": held_out, "device": device.type, "steps": 1, "batch_size": 1}
    plan = sft(dry_run=True, **settings)
    assert plan["fullest_phase"] == "evaluation"
    assert plan["memory_bytes"]["total"] == pytest.approx(peak_of(simulator, sft, settings), rel=0.05)


def peak_of(simulator, train, settings):
    before = simulator.memory_allocated()
    simulator.reset_peak_memory_stats()
    train(**settings)
    return simulator.max_memory_allocated() - before


@pytest.mark.parametrize(
    ("settings", "fullest"),
    [
        ({"precision": "fp32"}, "training"),
        ({"precision": "bf16", "batch_size": 1, "rank": 2}, "checks"),
        ({"precision": "bf16", "batch_size": 1, "plain": True}, "training"),
    ],
    ids=str,
)
@pytest.mark.exhaustive
def test_quantised_experts_train_within_the_memory_that_the_dry_run_gave(
    sft, device, simulator, tmp_path, monkeypatch, settings, fullest
):
    monkeypatch.setenv("TUNEFORK_CACHE", str(tmp_path / "cache"))  # So that the checks run.
    # The experts are 96% of the weights, and in bf16 they alone would take more than the run has beside its own.
    shape = {"hidden_size": 128, "num_experts": 32, "moe_intermediate_size": 128, "num_hidden_layers": 6}
    model = save_tiny_model(tmp_path / "model", "qwen3_moe", **shape)
    settings = {"model": model, "device": device.type, "quantize": "nf4", "steps": 2, **settings}
    # peft's own forward would keep every expert, so that run must find out for itself that it has to recompute.
    plan = sft(dry_run=True, **settings, recompute=settings.get("plain"))
    assert plan["fullest_phase"] == fullest
    with free_memory(simulator, plan["memory_bytes"]["total"]):
        simulator.reset_peak_memory_stats()
        assert sft(**settings).info["status"] == "finished"
        assert simulator.max_memory_allocated() > 0.8 * plan["memory_bytes"]["total"]


@pytest.mark.exhaustive
def test_the_kv_cache_holds_each_prompt_once_and_shrinks_to_fit(tmp_path, monkeypatch):
    model = save_tiny_model(tmp_path, num_hidden_layers=24)
    settings = {"model": model, "data": [{"prompt": letter * 100, "answer": "1"} for letter in "xz"], "reward": "exact"}
    settings |= {"device": "cpu", "precision": "fp32", "group_size": 32, "max_new_tokens": 200, "recompute": True}
    plan = tunefork.grpo(dry_run=True, **settings)
    # Keys and values, of 24 layers with 2 heads of 8 numbers.
    token_bytes, prompt = 2 * 24 * 2 * 8 * 4, plan["tokens"] // plan["steps"] // 64 - 200
    assert plan["fullest_phase"] == "sampling"
    assert plan["memory_bytes"]["kv_cache"] == token_bytes * (2 * prompt + 64 * 200)
    monkeypatch.setattr(Cpu, "free_memory", lambda _: plan["memory_bytes"]["total"] // 2)
    assert tunefork.grpo(dry_run=True, **settings)["fits"]


def test_without_pages_each_row_holds_its_prompt(tmp_path):
    model = save_tiny_model(tmp_path, num_hidden_layers=24)
    settings = {"model": model, "data": [{"prompt": "x" * 100, "answer": "1"}], "reward": "exact", "plain": True}
    settings |= {"device": "cpu", "precision": "fp32", "group_size": 64, "max_new_tokens": 8, "recompute": True}
    assert tunefork.grpo(dry_run=True, **settings)["phase_bytes"]["sampling"] > 2 * 24 * 2 * 8 * 4 * 64 * 100


def test_a_cpu_holds_a_whole_layer_while_it_quantises(sft):
    plan = sft(dry_run=True, quantize="nf4")
    # Queries and outputs, keys and values, and the MLP, in fp32.
    assert plan["phase_bytes"]["loading"] - plan["memory_bytes"]["weights"] == 4 * 32 * (2 * 32 + 2 * 16 + 3 * 48)


@pytest.mark.exhaustive
def test_a_run_that_follows_the_advice_fits(sft, models, long_records, device, simulator):
    settings = {"model": models["large"], "data": long_records, "device": device.type, "steps": 1, "adapter": "none"}
    with free_memory(simulator, 50_000_000):
        plan = sft(dry_run=True, **settings)
        assert plan["fits"] is False
        advice = {option["flags"]: option["settings"] for option in plan["advice"]}
        assert any("--parallel fsdp" in flags for flags in advice)
        run = sft(**settings | advice["--adapter lora"])
        assert run.info["status"] == "finished"
        with pytest.raises(tunefork.RunFailedError, match="out of memory"):
            sft(**settings)


def test_the_plan_counts_what_the_run_then_does(sft, device):
    settings = {"device": device.type, "batch_size": 5, "epochs": 1.5}
    plan, run = sft(dry_run=True, **settings), sft(**settings)
    lines = train_lines(run)
    assert plan["steps"] == len(lines)
    for name in ("tokens", "trained_tokens"):
        assert plan[name] == sum(line[name] for line in lines)
    assert plan["largest_pass_tokens"] == max(line["computed_tokens"] for line in lines)
    assert plan["micro_tokens"] == run.info["choices"]["micro_tokens"]
    assert (plan["fits"], plan["advice"]) == (True, [])
    assert json.loads(json.dumps(plan)) == plan


@pytest.mark.parametrize("free", [4_000_000, 600_000])
def test_the_plan_and_the_run_choose_alike_when_memory_is_short(sft, monkeypatch, free):
    monkeypatch.setattr(Cpu, "free_memory", lambda _: free)
    plan = sft(dry_run=True, steps=1)
    # The run looks at the free memory with its weights loaded.
    monkeypatch.setattr(Cpu, "free_memory", lambda _: free - plan["memory_bytes"]["weights"])
    # A dry run counts what the reference kernels keep, and the native attention keeps less.
    choices = sft(steps=1, kernels="reference").info["choices"]
    assert plan["recompute"]["value"] == choices["recompute"]["value"] == (free == 600_000)
    assert plan["micro_tokens"]["value"] == pytest.approx(choices["micro_tokens"]["value"], rel=0.05)


@pytest.mark.exhaustive
def test_a_huge_model_is_planned_without_weights_and_nothing_is_written(
    llama_70b, records, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(Cpu, "free_memory", lambda _: 200 * 10**9)
    flags = ["--model", str(llama_70b), "--data", str(records), "--device", "cpu", "--precision", "fp32"]
    assert main(["sft", *flags, "--dry-run"]) == 0
    shown = capsys.readouterr().out
    assert "283.04 GB" in shown  # 70,553,706,496 weights and 207,093,760 of LoRA, in fp32.
    assert "It does not fit" in shown
    assert "--precision bf16" in shown
    assert not list(tmp_path.iterdir())


MOE_30B = {
    **{"model_type": "qwen3_moe", "vocab_size": 151936, "hidden_size": 2048, "num_hidden_layers": 48, "head_dim": 128},
    **{"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768},
}
HYBRID_27B = {
    **{"vocab_size": 248320, "hidden_size": 5120, "intermediate_size": 17408, "num_hidden_layers": 64},
    **{"num_attention_heads": 24, "linear_num_key_heads": 16, "linear_num_value_heads": 48},
}


@pytest.mark.parametrize(
    ("config", "billions", "card"),
    [(MOE_30B, 30.5, 32), ({"model_type": "qwen3_5", "text_config": HYBRID_27B}, 26.9, 80)],
    ids=["30B mixture of experts", "27B hybrid"],
)
@pytest.mark.exhaustive
def test_a_full_size_config_is_planned_for_a_card_that_is_not_here(config, billions, card, records, tmp_path):
    AutoConfig.for_model(**config).save_pretrained(tmp_path)
    tiny_tokenizer().save_pretrained(tmp_path)
    plan = tunefork.sft(model=tmp_path, data=records, rank=1, dry_run=True, memory=f"{card}GB")
    assert (plan["fits"], plan["precision"], plan["free_memory_bytes"]) == (card == 80, "bf16", (card - 1) * 10**9)
    assert plan["memory_bytes"]["weights"] == pytest.approx(2e9 * billions, rel=0.01)
    assert plan["why_no_activations"] is None
    assert plan["fits"] or "nf4" in [option["settings"].get("quantize") for option in plan["advice"]]


@pytest.mark.exhaustive
def test_the_budget_of_a_hybrid_counts_its_linear_attention(tmp_path):
    """The mixer pads to chunks of 64 tokens, so a short trial would not see its cost grow."""
    letters = np.random.default_rng(0).choice(list("abcdefgh "), (32, 128))
    rows = [{"prompt": "".join(row[:8]), "completion": "".join(row[8:])} for row in letters]
    model = save_family(tmp_path, "qwen3_5")
    plan = tunefork.sft(model=model, data=rows, batch_size=32, dry_run=True, memory=10**9 + 2 * 10**7)
    assert "fit in the free memory" in plan["micro_tokens"]["reason"]
    assert plan["fits"]


def test_memory_without_a_dry_run_is_refused(sft):
    with pytest.raises(tunefork.RefusedError, match="needs --dry-run"):
        sft(memory="24GB")


def test_ranks_divide_the_state_as_their_parallelism_does(sft, monkeypatch):
    monkeypatch.setattr(Cpu, "free_memory", lambda _: 10**9)
    layouts = [{}, {"nproc": 4}, {"nproc": 4, "parallel": "fsdp"}, {"nproc": 4, "parallel": "fsdp", "shard_size": 2}]
    plans = [sft(dry_run=True, adapter="none", **layout) for layout in layouts]
    whole = plans[0]["memory_bytes"]["weights"]
    assert [whole // plan["memory_bytes"]["weights"] for plan in plans] == [1, 1, 4, 2]
    assert all(plan["memory_bytes"]["optimizer"] == 2 * plan["memory_bytes"]["weights"] for plan in plans)
    assert [plan["free_memory_bytes"] for plan in plans[:2]] == [10**9, 10**9 // 4]
    with pytest.raises(tunefork.RefusedError, match="does not divide"):
        sft(dry_run=True, nproc=4, parallel="fsdp", shard_size=3)


def test_settings_that_hold_the_run_back_are_named_first(sft, models, long_records, monkeypatch):
    settings = {"model": models["small"], "data": long_records, "recompute": False, "micro_tokens": 1000}
    needed = sft(dry_run=True, **settings)["memory_bytes"]["total"]
    monkeypatch.setattr(Cpu, "free_memory", lambda _: needed - 1)
    (option,) = sft(dry_run=True, **settings)["advice"]
    assert option["flags"].startswith("--micro-tokens ")


@pytest.mark.parametrize("family", ["qwen3_moe", "gemma2", "gpt2", "lfm2"])
@pytest.mark.sampled(every=2)
def test_the_memory_of_other_families_is_traced(sft, tmp_path, family):
    plan = sft(dry_run=True, model=save_tiny_model(tmp_path, family))
    assert plan["why_no_activations"] is None
    assert plan["memory_bytes"]["activations"] > 0


def test_what_is_unknown_is_not_guessed(sft, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Cpu, "free_memory", lambda _: None)
        plan = sft(dry_run=True)
    assert (plan["fits"], plan["free_memory_bytes"]) == (None, None)
    monkeypatch.setattr(live_bytes, "_MAX_OPERATORS", 10)
    plan = sft(dry_run=True)
    assert (plan["fits"], plan["micro_tokens"]) == (None, None)
    assert "operators" in plan["why_no_activations"]
