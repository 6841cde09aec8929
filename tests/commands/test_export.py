"""`export`, against peft's own unmerged model and plain transformers."""

import gc
import json
import re
import shlex
import shutil
import signal
import sys
import weakref
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, PeftModel, PromptTuningConfig, get_peft_model
from peft.tuners import lora
from safetensors.torch import load_file
from tiny import CHATML, save_tiny_model, tiny_model, tiny_tokenizer, uneven_pairs, write_jsonl
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer, GenerationConfig

import tunefork
from tunefork._commands.export import print_export
from tunefork._config import AdapterSettings, ModelSettings
from tunefork._core.errors import RefusedError, RunFailedError
from tunefork._devices import Cpu, Precision, choose_device
from tunefork._export import exporting as command
from tunefork._export import measuring
from tunefork._models.adapters.building import load_frozen_model
from tunefork._models.adapters.lora import lora_config, with_lora
from tunefork._models.nf4 import quantise
from tunefork._models.source import open_model_source

TOKENS = torch.randint(3, 300, (1, 24), generator=torch.Generator().manual_seed(0))
TOKENS[0, :3] = torch.tensor([1, 5, 2])


def export(run, out, **settings):
    return tunefork.export(run, out=out, **{"device": "cpu", **settings})


@torch.no_grad()
def logits(model):
    return model.eval()(input_ids=TOKENS).logits


def load(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def adapted(model, adapter):
    return PeftModel.from_pretrained(model, adapter, torch_device="cpu")


def unmerged(base, adapter):
    return logits(adapted(load(base), adapter))


def gap(one, other):
    return float((one - other).abs().max())


def save_adapter(base, folder, size=0.1, **options):
    """One that peft alone made, with every trainable weight moved at random."""
    torch.manual_seed(0)
    model = get_peft_model(load(base), LoraConfig(task_type="CAUSAL_LM", **{"target_modules": "all-linear", **options}))
    with torch.no_grad():
        for weight in model.parameters():
            if weight.requires_grad:
                weight.add_(torch.randn_like(weight) * size)
    model.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def run(llama, records, tmp_path_factory):
    """It keeps every step."""
    folder = tmp_path_factory.mktemp("export")
    data = shutil.copy(records, folder / "<b>`odd`.jsonl")
    keeping = {"eval_share": 0.3, "eval_every": 1, "save_every": 1, "keep_last": 9, "out": folder / "run"}
    return tunefork.sft(model=llama, data=data, device="cpu", steps=4, lr=0.1, schedule="constant", **keeping)


@pytest.fixture(scope="module")
def half_llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("half")
    tiny_model().bfloat16().save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return folder


@pytest.mark.parametrize("adapter", ["lora", "dora", "eva"])
@pytest.mark.slow
def test_the_merged_model_is_the_trained_one(adapter, sft, llama, tmp_path, capsys):
    trained = sft(adapter=adapter, rank=4, steps=4, lr=0.02, save_every=4)
    expected = unmerged(llama, trained.model_path)
    assert gap(expected, logits(load(llama))) > 1

    exact = export(trained, tmp_path / "fp32")
    assert gap(logits(load(tmp_path / "fp32")), expected) < 1e-4
    assert exact["dtype"] == "fp32"
    assert exact["gap"] < 1e-4

    half = export(trained, tmp_path / "bf16", dtype="bf16")
    assert {weight.dtype for weight in load_file(tmp_path / "bf16/model.safetensors").values()} == {torch.bfloat16}
    assert 1 / 3 < half["gap"] / gap(logits(load(tmp_path / "bf16")), expected) < 3
    print_export(half)
    assert f"{half['gap']:.2e}" in capsys.readouterr().out

    shutil.rmtree(trained.model_path)
    export(trained, tmp_path / "rebuilt", checkpoint="last")
    assert gap(logits(load(tmp_path / "rebuilt")), expected) < 1e-4


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize(
    ("family", "options"),
    [
        pytest.param("llama", {"use_rslora": True, "rank_pattern": {"q_proj": 2}}, id="rslora"),
        pytest.param("gpt2", {"use_dora": True, "fan_in_fan_out": True}, id="transposed-dora"),
        pytest.param("llama", {"trainable_token_indices": [1, 5]}, id="tied-rows"),
        pytest.param("qwen2", {"trainable_token_indices": {"embed_tokens": [1], "lm_head": [2]}}, id="untied-rows"),
        pytest.param("llama", {"target_modules": ["q_proj", "lm_head"]}, id="lora-on-a-tied-head"),
        pytest.param("llama", {"modules_to_save": ["lm_head"]}, id="own-head"),
    ],
)
def test_an_adapter_that_peft_saved(family, options, tmp_path):
    base = save_tiny_model(tmp_path / "base", family)
    adapter = save_adapter(base, tmp_path / "adapter", **options)
    export(adapter, tmp_path / "out")
    assert gap(logits(load(tmp_path / "out")), unmerged(base, adapter)) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_qlora_is_merged_into_the_rounded_weights(family, sft, tmp_path):
    base = save_tiny_model(tmp_path / "base", family)
    trained = sft(model=base, quantize="nf4", steps=1, lr=0.02)
    model = adapted(load(base), trained.model_path)
    on_whole_weights = logits(model)
    quantise(model, Cpu())
    export(trained, tmp_path / "out")
    assert gap(logits(load(tmp_path / "out")), logits(model)) < 1e-4 < 0.1 < gap(on_whole_weights, logits(model))


def served(result):
    """The model that vLLM's printed command names, in the dtype that it names, by transformers and peft."""
    words = shlex.split(result["serve"][0])
    model = AutoModelForCausalLM.from_pretrained(words[2], dtype=words[words.index("--dtype") + 1]).float()
    if "--lora-modules" not in words:
        return model
    return adapted(model, words[words.index("--lora-modules") + 1].partition("=")[2])


@pytest.mark.slow
def test_the_printed_command_keeps_the_effect_of_a_short_last_stage(sft, half_llama, tmp_path):
    first = sft(model=half_llama, steps=2, lr=0.02, plain=True)
    cpu = {"device": "cpu", "precision": "fp32", "plain": True}
    second = tunefork.dpo(model=first.path, data=uneven_pairs(4), steps=1, lr=5e-6, out=tmp_path / "dpo", **cpu)
    before, after = (unmerged(half_llama, each.model_path) for each in (first, second))
    merged = served(export(second, tmp_path / "out"))
    assert gap(logits(merged), after) < gap(before, after) / 10 < gap(logits(merged.half().float()), after)


@pytest.mark.slow
def test_a_qlora_adapter_is_served_on_the_rounded_weights(sft, llama, tmp_path):
    trained = sft(quantize="nf4", steps=1, lr=0.02, plain=True)
    model = adapted(load(llama), trained.model_path)
    on_whole_weights = logits(model)
    quantise(model, Cpu())
    result = export(trained, tmp_path / "out", format="adapter")
    assert gap(logits(served(result)), logits(model)) < gap(on_whole_weights, logits(model)) / 10
    assert 1 / 3 < result["gap"] / gap(logits(served(result)), logits(model)) < 3


@pytest.mark.slow
def test_an_adapter_on_another_runs_model_outlives_that_run(sft, tmp_path):
    first = sft(adapter="none", steps=1, lr=0.01, plain=True)
    second = sft(model=first.path, steps=1, lr=0.02, plain=True)
    expected = unmerged(first.model_path, second.model_path)
    (first.model_path / "customers.jsonl").write_text("private")
    export(second, tmp_path / "out", format="adapter")
    assert not (tmp_path / "out/base/customers.jsonl").exists()
    shutil.rmtree(first.path)
    base = json.loads((tmp_path / "out/adapter_config.json").read_text())["base_model_name_or_path"]
    assert gap(unmerged(base, tmp_path / "out"), expected) < 1e-5
    moved = (tmp_path / "out").rename(tmp_path / "moved")
    assert tunefork.preview(model=moved, data=[{"prompt": "Q", "completion": "A"}])


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.slow
def test_an_adapter_gets_a_vllm_command_that_fits_it_or_none(llama, tmp_path):
    def exported(name, **options):
        return export(save_adapter(llama, tmp_path / name, **options), tmp_path / f"{name}-out", format="adapter")

    # vLLM takes ranks of 1, 8, 16, 32, 64 and so on, and 16 by default.
    (command,) = exported("wide", r=8, rank_pattern={"q_proj": 24})["serve"]
    assert "--max-lora-rank 32 " in command
    assert Path(command.partition("--chat-template ")[2]).read_text() == CHATML
    for cause, options in {"DoRA": {"use_dora": True}, "token rows": {"trainable_token_indices": [1]}}.items():
        result = exported(cause, **options)
        assert result["serve"] == []
        assert re.search(f"vLLM cannot serve this adapter: .*{cause}", result["notes"][-1])


def test_sigterm_leaves_nothing_behind(llama, tmp_path, monkeypatch):
    adapter = save_adapter(llama, tmp_path / "adapter")
    monkeypatch.setattr("tunefork._export.exporting.judge", lambda *_: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(tunefork.RunStoppedError) as stop:
        export(adapter, tmp_path / "out")
    assert (stop.value.exit_status, list(tmp_path.glob("*out*"))) == (143, [])


def test_a_full_fine_tune(sft, tmp_path):
    trained = sft(adapter="none", steps=1)
    result = export(trained, tmp_path / "out")
    assert torch.equal(logits(load(tmp_path / "out")), logits(load(trained.model_path)))
    assert result["share_of_effect"] is None


def test_a_reward_model(llama, tmp_path):
    data = write_jsonl(tmp_path / "pairs.jsonl", uneven_pairs(8))
    trained = tunefork.reward(model=llama, data=data, device="cpu", steps=2, lr=0.02, out=tmp_path / "run")
    assert export(trained, tmp_path / "out")["compared"] == "scores"
    base = AutoModelForSequenceClassification.from_pretrained(llama, num_labels=1)
    expected = logits(adapted(base, trained.model_path))
    exported = AutoModelForSequenceClassification.from_pretrained(tmp_path / "out")
    assert gap(logits(exported), expected) < 1e-4 < 0.01 < expected.abs()
    assert exported.config.pad_token_id != 2


@pytest.mark.slow
def test_half_precision_is_kept_unless_it_blurs_the_update(half_llama, tmp_path, capsys):
    large = save_adapter(half_llama, tmp_path / "large", size=0.3, use_dora=True)
    assert export(large, tmp_path / "kept")["dtype"] == "bf16"
    once_rounded = adapted(load(half_llama), large).merge_and_unload().bfloat16().state_dict()
    for name, weight in load_file(tmp_path / "kept/model.safetensors").items():
        assert torch.equal(weight, once_rounded[name])

    small = save_adapter(half_llama, tmp_path / "small", size=2e-4)
    assert export(small, tmp_path / "widened")["dtype"] == "fp32"
    assert gap(logits(load(tmp_path / "widened")), unmerged(half_llama, small)) < 1e-4
    assert "warning" not in capsys.readouterr().err
    assert export(small, tmp_path / "blurred", dtype="bf16")["share_of_effect"] > 0.1
    assert "of the adapter's effect" in capsys.readouterr().err


@pytest.mark.parametrize(("dtype", "factor"), [("fp32", 1.001), ("bf16", 1.5), ("fp32", float("nan"))])
@pytest.mark.slow
def test_a_wrong_merge_fails_and_leaves_nothing(dtype, factor, llama, tmp_path_factory, tmp_path, monkeypatch):
    adapter = save_adapter(llama, tmp_path_factory.mktemp("adapter"))
    right = lora.Linear.get_delta_weight
    monkeypatch.setattr(lora.Linear, "get_delta_weight", lambda *arguments: right(*arguments) * factor)
    with pytest.raises(RunFailedError, match="differ from the trained model's"):
        export(adapter, tmp_path / "out", dtype=dtype)
    assert not list(tmp_path.iterdir())


def test_the_first_model_is_gone_before_the_second_loads(run, tmp_path, monkeypatch):
    saved, alive = [], []
    save, reload = command.save_model, command.reload_model

    def watched_save(model, *arguments):
        saved.extend(weakref.ref(weight) for weight in model.parameters())
        save(model, *arguments)

    def watched_reload(*arguments):
        alive.extend(weight() is not None for weight in saved)
        return reload(*arguments)

    monkeypatch.setattr(command, "save_model", watched_save)
    monkeypatch.setattr(command, "reload_model", watched_reload)
    export(run, tmp_path / "out")
    assert set(alive) == {False}


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
@pytest.mark.parametrize("kind", ["lora", "qlora", "experts", "checkpoint", "full checkpoint", "gguf"])
@pytest.mark.sampled(every=6)
def test_no_pass_of_an_export_finds_its_layers_in_memory(kind, sft, tmp_path, monkeypatch):
    options = {"qlora": {"quantize": "nf4"}, "full checkpoint": {"adapter": "none"}}.get(kind, {})
    base = save_tiny_model(tmp_path / "base", "qwen3_moe" if kind == "experts" else "llama")
    trained, in_fp32, in_memory = sft(model=base, steps=2, save_every=1, **options), measuring.computing_in_fp32, []

    def watched(model, upcast):
        matrices = {name: each for name, each in model.named_parameters() if ".layers." in name and each.ndim > 1}
        in_memory.append([name for name, each in matrices.items() if "lora_" not in name and not is_in_a_file(each)])
        return in_fp32(model, upcast)

    monkeypatch.setattr(measuring, "computing_in_fp32", watched)
    monkeypatch.setenv("PATH", "")
    if "checkpoint" in kind:
        shutil.rmtree(trained.model_path)
    asked = {"checkpoint": "last"} if "checkpoint" in kind else {"format": "gguf"} if kind == "gguf" else {}
    export(trained, tmp_path / "exports" / "out", **asked)
    assert len(in_memory) > 2
    assert not any(in_memory)
    assert [path.name for path in (tmp_path / "exports").iterdir()] == ["out"]


def is_in_a_file(tensor):
    """As the kernel has it: in a mapping of a file, of which no page has become the process's own."""
    for mapping in re.split(r"\n(?=[0-9a-f]+-[0-9a-f]+ )", Path("/proc/self/smaps").read_text()):
        addresses, *_, inode = mapping.split()[:5]
        start, end = (int(each, 16) for each in addresses.split("-"))
        if start <= tensor.data_ptr() < end:
            return inode != "0" and bool(re.search(r"Anonymous:\s+0 kB", mapping))
    return False


@pytest.mark.slow
def test_added_tokens_get_their_rows(sft, tmp_path):
    base = save_tiny_model(tmp_path / "base")
    tokenizer = tiny_tokenizer(CHATML.replace("<|im_start|>", "<|turn|>"))
    tokenizer.add_tokens([f"<|spare{number}|>" for number in range(40)] + ["<|turn|>"], special_tokens=True)
    tokenizer.save_pretrained(base)
    trained = sft(model=base, steps=2, lr=0.02, save_every=2)
    export(trained, tmp_path / "out")
    exported = load(tmp_path / "out")
    assert exported.config.vocab_size >= len(tokenizer) > load(base).config.vocab_size
    assert exported.lm_head.weight is exported.model.embed_tokens.weight
    model = load_frozen_model(open_model_source(ModelSettings(model=trained.path)), Cpu(), Precision("fp32"))
    tokens = torch.tensor([tokenizer.encode("<|turn|>user\nYes<|im_end|>")])
    torch.testing.assert_close(exported(tokens).logits, model(tokens).logits, rtol=0, atol=1e-4)

    shutil.rmtree(trained.model_path)
    export(trained, tmp_path / "rebuilt", checkpoint="last")
    torch.testing.assert_close(load(tmp_path / "rebuilt").state_dict(), exported.state_dict(), rtol=0, atol=1e-6)


def test_the_card_the_template_and_the_stop_tokens(run, llama, tmp_path):
    out = tmp_path / "out"
    result = export(run, out)
    assert AutoTokenizer.from_pretrained(out).chat_template == CHATML
    assert GenerationConfig.from_pretrained(out).eos_token_id == [2]
    assert not list(out.glob("adapter*"))
    assert json.loads(json.dumps(result)) == result
    card = (out / "README.md").read_text()
    facts = [f"`{llama.name}`", "`sft`", "LoRA, rank 16", "13 rows", "`` <b>`odd`.jsonl ``", f"{result['gap']:.2e}"]
    for fact in (*facts, run.info["data"]["fingerprint"], f"`loss` {run.metrics[-1]['loss']:.4g}"):
        assert fact in card
    for path in (*out.glob("*.json"), out / "README.md"):
        assert str(tmp_path.parent) not in path.read_text()


def test_the_best_checkpoint(sft, llama, tmp_path):
    # At this rate the third step overshoots.
    run = sft(steps=3, lr=0.1, schedule="constant", eval_share=0.3, eval_every=1)
    losses = {line["step"]: line["loss"] for line in run.metrics if line["split"] == "eval" and line["step"]}
    best = min(losses, key=losses.get)
    assert best == 2
    assert export(run, tmp_path / "out", checkpoint="best")["step"] == best
    model = adapted(load(llama), run.model_path)
    saved = load_file(run.path / f"checkpoints/step-{best}/tensors-1.safetensors")
    model.load_state_dict({name.removeprefix("weight."): weight for name, weight in saved.items()}, strict=False)
    assert gap(logits(load(tmp_path / "out")), logits(model)) < 1e-4


def test_a_folder_is_replaced_only_on_request(run, tmp_path):
    out = tmp_path / "out"
    out.mkdir()
    (out / "merges.txt").touch()
    with pytest.raises(RefusedError, match=r"merges\.txt, which tunefork did not write"):
        export(run, out, overwrite=True)
    (out / "merges.txt").unlink()
    export(run, out, format="adapter")
    with pytest.raises(RefusedError, match="--overwrite"):
        export(run, out)
    export(run, out, overwrite=True)
    assert (out / "model.safetensors").exists()
    assert not (out / "adapter_config.json").exists()
    assert list(tmp_path.iterdir()) == [out]


def test_what_an_export_needs_is_never_replaced(run, tmp_path):
    base = save_tiny_model(tmp_path / "models/base")
    adapter = save_adapter(base, tmp_path / "adapter")
    (tmp_path / "link").symlink_to(base)
    for out in (adapter, base, base.parent, tmp_path / "link", run.path, run.model_path, base / "config.json"):
        with pytest.raises(RefusedError, match="--out"):
            export(adapter, out, overwrite=True)
    assert {path.name for path in tmp_path.iterdir()} == {"models", "adapter", "link"}


def test_what_cannot_be_exported_is_refused(run, llama, tmp_path):
    prompt = get_peft_model(load(llama), PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))
    prompt.save_pretrained(tmp_path / "prompt")
    stopped = shutil.copytree(run.path, tmp_path / "stopped", ignore=shutil.ignore_patterns("model"))
    (stopped / "checkpoints/step-2/tensors-1.safetensors").write_bytes(b"torn")
    for origin, checkpoint, words in [
        (llama, None, "no run and no adapter"),
        (tmp_path / "prompt", None, "cannot be merged.*tunefork chat"),
        (tmp_path / "prompt", "last", "only a run has checkpoints"),
        (run, 9, "one of 1, 2, 3, 4"),
        (stopped, None, "--checkpoint last"),
        (stopped, 2, "damaged"),
    ]:
        with pytest.raises(RefusedError, match=words):
            export(origin, tmp_path / "out", checkpoint=checkpoint)
    assert not (tmp_path / "out").exists()


@pytest.fixture
def deep_llama(tmp_path):
    return save_tiny_model(tmp_path / "deep", num_hidden_layers=6)


@pytest.fixture
def capped(device, deep_llama):
    """The simulator, with room for a third of the model."""
    simulator = torch.get_device_module(device.type)
    if not hasattr(simulator, "set_memory_cap"):
        pytest.skip("only the simulator has a memory cap")
    gc.collect()
    total, before = simulator.mem_get_info()[1], simulator.memory_allocated()
    simulator.set_memory_cap(before + (deep_llama / "model.safetensors").stat().st_size // 3)
    try:
        with pytest.raises(torch.OutOfMemoryError):
            load(deep_llama).to(device)
        gc.collect()
        simulator.reset_peak_memory_stats()
        yield simulator
        assert simulator.max_memory_allocated() >= before + 2 * 32 * 48 * 4
    finally:
        simulator.set_memory_cap(total)


def test_dora_is_set_up_under_a_cap_smaller_than_the_model(capped, deep_llama, device):
    def set_up(on):
        model = load(deep_llama)
        return with_lora(model, lora_config(model, AdapterSettings(adapter="dora", rank=4)), on, seed=0)

    before = capped.memory_allocated()
    borrowed = set_up(choose_device(device.type).value)
    assert capped.memory_allocated() == before
    torch.testing.assert_close(borrowed.state_dict(), set_up(Cpu()).state_dict(), rtol=0, atol=1e-6)


def test_dora_is_exported_under_a_cap_smaller_than_the_model(capped, deep_llama, device, tmp_path):
    adapter = save_adapter(deep_llama, tmp_path / "adapter", use_dora=True, r=4, trainable_token_indices=[1])
    export(adapter, tmp_path / "borrowed", device=device.type)
    export(adapter, tmp_path / "host")
    borrowed, host = (load_file(tmp_path / name / "model.safetensors") for name in ("borrowed", "host"))
    torch.testing.assert_close(borrowed, host, rtol=0, atol=1e-6)
    assert gap(logits(load(tmp_path / "borrowed")), unmerged(deep_llama, adapter)) < 1e-4
