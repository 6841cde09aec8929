"""NF4, against bitsandbytes and against plain peft on the rounded weights."""

import gc

import bitsandbytes.functional as bnb
import pytest
import torch
from nf4_oracle import bitsandbytes_rounding
from oracles import column, eager_logprobs, flat, relative_gap, saved_weights, sequence
from peft import LoraConfig, PeftModel, get_peft_model
from spies import ALL_OF_A_FORWARD, CHECKPOINTING, FOREST, HEAD, LAYER, PROJECTION
from tiny import tiny_model, tiny_tokenizer, uneven_pairs, write_jsonl
from transformers import AutoModelForCausalLM
from transformers.pytorch_utils import Conv1D

import tunefork
from tunefork._checks import preflight
from tunefork._checks.probes.catalogue import run_probe
from tunefork._config import ModelSettings
from tunefork._devices import Capability, Cpu, Precision, base, choose_device
from tunefork._devices.ascend import Ascend
from tunefork._kernels.candidates import Operator, candidate_named
from tunefork._kernels.native import nf4 as native
from tunefork._kernels.nf4 import BITSANDBYTES, PORTABLE
from tunefork._models.adapters.lora import keep_new_dora_neutral
from tunefork._models.fast.patches import FastPath
from tunefork._models.flops import FlopCounter
from tunefork._models.memory.fake_model import LiveBytes
from tunefork._models.moving import move_to
from tunefork._models.nf4 import nf4_weights, quantise, quantised_layers
from tunefork._models.policy import Policy
from tunefork._models.source import open_model_source

FP32 = Precision("fp32")
TEXT = sequence(list(range(5, 25)))
WIDE = {"hidden_size": 128, "intermediate_size": 384}
WHY_NOT_NATIVE = Cpu().lacks(Capability.NATIVE_KERNELS)
needs_native_kernels = pytest.mark.skipif(bool(WHY_NOT_NATIVE), reason=str(WHY_NOT_NATIVE))


def rounded(model):
    """The same model, whose layers hold what bitsandbytes makes of their weights."""
    for layer in model.base_model.modules():
        if type(layer) is torch.nn.Linear:
            layer.weight.data = bitsandbytes_rounding(layer.weight.data)
        elif type(layer) is Conv1D:
            layer.weight.data = bitsandbytes_rounding(layer.weight.data.T.contiguous()).T
    return model


def adapted(model, **options):
    torch.manual_seed(1)
    is_gpt2 = model.config.model_type == "gpt2"
    targets = ["c_attn"] if is_gpt2 else ["q_proj", "down_proj"]
    return get_peft_model(model, LoraConfig(r=4, target_modules=targets, fan_in_fan_out=is_gpt2, **options)).eval()


def awake(model):
    torch.manual_seed(2)
    for name, weight in model.named_parameters():
        if "lora_B" in name:
            weight.data.normal_(std=0.1)
    return model


def gradients(model):
    return flat({name: weight.grad for name, weight in model.named_parameters() if weight.requires_grad})


def test_the_layers_take_under_three_tenths_of_bf16(device):
    model, module = tiny_model(**WIDE).bfloat16(), torch.get_device_module(device.type)
    names = quantised_layers(model)
    assert len(names) == 14
    whole = sum(model.get_submodule(name).weight.nbytes for name in names)
    quantise(model, Cpu())
    layers = torch.nn.ModuleList(model.get_submodule(name) for name in names)
    if device.type == "cpu":
        held = sum(tensor.untyped_storage().nbytes() for tensor in layers.state_dict().values())
    else:
        gc.collect()
        before = module.memory_allocated()
        move_to(layers, choose_device(device.type).value)
        held = module.memory_allocated() - before
    assert 0.25 < held / whole <= 0.3


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {}),
        ("qwen2", {"use_rslora": True, "bias": "all"}),
        ("llama", {"use_dora": True}),
        ("gpt2", {}),
        ("gpt2", {"use_dora": True}),
    ],
    ids=["lora", "rslora-biases", "dora", "conv1d", "conv1d-dora"],
)
def test_loss_and_gradients_are_those_of_peft_on_rounded_weights(device, family, options, ran):
    plain = awake(adapted(rounded(tiny_model(family)), **options))
    expected = eager_logprobs(plain, TEXT.ids, TEXT.trained)
    expected.sum().backward()
    model, chosen = adapted(tiny_model(family), **options), choose_device(device.type).value
    quantise(model, chosen)
    keep_new_dora_neutral(model.modules())
    policy = Policy(awake(model), chosen, FP32)
    move_to(policy, chosen)
    for paths, recompute in (([], False), (list(FastPath), False), (list(FastPath), True)):
        policy.patches.use(paths)
        policy.patches.set_gradient_checkpointing(recompute)
        policy.zero_grad()
        ran.clear()
        found = policy([TEXT])
        found.sum().backward()
        # A quantised Conv1D is a linear layer.
        fused = {FOREST, HEAD, PROJECTION} if family == "gpt2" else ALL_OF_A_FORWARD
        assert set(ran) - {CHECKPOINTING} == (fused if paths else set())
        assert (CHECKPOINTING in ran) == recompute
        assert relative_gap(found.cpu(), expected) < 1e-5
        assert relative_gap(gradients(model), gradients(plain)) < 1e-4


@pytest.mark.parametrize("precision", [Precision("bf16"), Precision("fp16")], ids=str)
@pytest.mark.parametrize("paths", [[], list(FastPath)], ids=["plain", "fast"])
def test_half_precision_equals_that_on_rounded_weights(device, precision, paths, ran):
    chosen, outcomes = choose_device(device.type).value, []
    whole = awake(adapted(rounded(tiny_model("qwen2").to(precision.dtype))))
    packed = awake(adapted(tiny_model("qwen2").to(precision.dtype)))
    quantise(packed, chosen)
    for model in (whole, packed):
        policy = Policy(model, chosen, precision)
        move_to(policy, chosen)
        policy.patches.use(paths)
        ran.clear()
        logprobs = policy([TEXT])
        assert set(ran) == (ALL_OF_A_FORWARD if paths else set())
        logprobs.sum().backward()
        outcomes.append(torch.cat([logprobs.detach().cpu(), gradients(model)]))
    assert relative_gap(*outcomes) < 1e-3


@pytest.mark.parametrize("paths", [[], list(FastPath)], ids=["plain", "fast"])
@pytest.mark.parametrize("use_dora", [False, True], ids=["lora", "dora"])
def test_the_backward_pass_keeps_no_whole_weight(paths, use_dora, ran):
    kept = []
    for quantises in (False, True):
        model = adapted(tiny_model(**WIDE), use_dora=use_dora)
        if quantises:
            quantise(model, Cpu())
        policy = Policy(model, Cpu(), FP32)
        policy.patches.use(paths)
        ran.clear()
        with LiveBytes() as live:
            loss = policy([TEXT]).sum()
        assert (PROJECTION in ran) == (LAYER in ran) == bool(paths)
        assert loss.requires_grad
        kept.append(live.now)
    assert 0 < kept[1] <= kept[0]


def test_a_trained_dora_keeps_its_magnitudes():
    model = awake(adapted(tiny_model(), use_dora=True))
    before = {name: weight.clone() for name, weight in model.named_parameters() if "magnitude" in name}
    quantise(model, Cpu())
    assert len(before) == 4
    assert all(torch.equal(model.get_parameter(name), weight) for name, weight in before.items())


def test_quantised_weights_count_as_work():
    model = adapted(tiny_model())
    expected = FlopCounter(Policy(model, Cpu(), FP32))([TEXT])
    quantise(model, Cpu())
    assert FlopCounter(Policy(model, Cpu(), FP32))([TEXT]) == expected


def test_experts_are_packed_too():
    model = tiny_model("qwen3_moe")
    quantise(model, Cpu())
    assert [name for name, weight in model.model.layers.named_parameters() if weight.ndim == 3] == []


@pytest.mark.slow
def test_dora_on_layers_that_are_read_late_equals_dora_on_the_rounded_weights(sft, rounded_llama, device):
    settings = {"adapter": "dora", "steps": 2, "lr": 1e-2}
    found = sft(quantize="nf4", device=str(device), **settings)
    assert column(found, "loss") == pytest.approx(column(sft(model=rounded_llama, **settings), "loss"), rel=1e-4)


def test_an_adapter_that_takes_its_first_values_from_the_base_sees_that_base(sft, llama, records, tmp_path):
    config = LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj", "up_proj"], init_lora_weights="pissa")
    oracle = get_peft_model(AutoModelForCausalLM.from_pretrained(llama), config)
    oracle.save_pretrained(tmp_path / "pissa")
    for name, weight in oracle.named_parameters():
        if "_proj" in name and "lora_" not in name:
            weight.data = bitsandbytes_rounding(weight.data)
    rows = tunefork.preview(model=llama, data=records)
    expected = -torch.cat([eager_logprobs(oracle, row["ids"], row["trained"]) for row in rows]).mean().item()
    run = sft(model=tmp_path / "pissa", steps=1, quantize="nf4", eval_data=records)
    assert column(run, "loss", "eval")[0] == pytest.approx(expected, rel=1e-4)


@pytest.fixture(scope="module")
def rounded_llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rounded")
    rounded(tiny_model()).save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("adapter", ["lora", "dora"])
def test_a_run_equals_one_on_the_rounded_model_and_loads_with_peft(sft, llama, rounded_llama, device, adapter):
    run = sft(quantize="nf4", adapter=adapter, steps=2, device=device.type)
    expected = sft(model=rounded_llama, adapter=adapter, steps=2)
    assert column(run, "loss") == pytest.approx(column(expected, "loss"), rel=1e-5)
    ours, theirs = (
        PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(llama), each.model_path, torch_device="cpu")
        for each in (run, expected)
    )
    assert saved_weights(run).keys() == saved_weights(expected).keys()
    assert relative_gap(*(eager_logprobs(each, TEXT.ids, TEXT.trained) for each in (ours, theirs))) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("method", ["reward", "grpo"])
def test_other_methods_equal_those_on_the_rounded_model(llama, rounded_llama, records, tmp_path, method):
    settings = {"data": write_jsonl(tmp_path / "pairs.jsonl", uneven_pairs(8))}
    if method == "grpo":
        settings = {"data": records, "reward": [lambda completions, **_: list(map(len, completions))]}
        settings |= {"max_new_tokens": 5, "group_size": 2, "batch_size": 2}
    settings |= {"device": "cpu", "precision": "fp32", "steps": 2, "lr": 1e-3}
    run = getattr(tunefork, method)(model=llama, quantize="nf4", out=tmp_path / "packed", **settings)
    expected = getattr(tunefork, method)(model=rounded_llama, out=tmp_path / "whole", **settings)
    assert min(column(expected, "grad_norm")) > 0
    assert column(run, "grad_norm") == pytest.approx(column(expected, "grad_norm"), rel=1e-4)


def test_a_saved_adapter_tells_how_its_base_was_held(sft):
    for quantize in ("none", "nf4"):
        folder = sft(steps=1, quantize=quantize).model_path
        assert open_model_source(ModelSettings(model=str(folder))).quantize == quantize
    (folder / "base_quantization.json").write_text('{"quantize": "int3"}')
    with pytest.raises(tunefork.RefusedError, match="int3"):
        open_model_source(ModelSettings(model=str(folder)))


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_dry_run_counts_the_packed_bytes(sft):
    plans = [sft(dry_run=True, precision="bf16", quantize=quantize, steps=1) for quantize in ("none", "nf4")]
    count = 2 * 32 * (32 + 16 + 16 + 32 + 3 * 48)
    whole, packed = (plan["memory_bytes"] for plan in plans)
    assert whole["weights"] - packed["weights"] == 2 * count - (count // 2 + 4 * count // 64)
    assert packed["activations"] == whole["activations"] > 0


@pytest.fixture
def probes_in_process(monkeypatch, tmp_path):
    monkeypatch.setenv("TUNEFORK_CACHE", str(tmp_path))
    monkeypatch.setattr(
        preflight, "run_probes", lambda subject, tasks, _: [run_probe(t, Cpu(), subject) for t in tasks]
    )


def after_preflight(plain=False):
    """The choice, and whether the layers of a model then follow it."""
    device, model = Cpu(), tiny_model()
    found = preflight.run_preflight(device, FP32, plain, quantize="nf4")
    choice = found.choices["bitsandbytes"]
    quantise(model, found.applied_to(device, FP32))
    assert {layer.kernel for layer in nf4_weights(model)} == {BITSANDBYTES if choice.value else PORTABLE}
    return choice


def test_bitsandbytes_is_used_where_its_probe_passes(probes_in_process):
    assert after_preflight().value
    assert not after_preflight(plain=True).value
    model = tiny_model()
    quantise(model, Cpu())
    assert {layer.kernel for layer in nf4_weights(model)} == {PORTABLE}, "no probe has run on this device"


def test_wrong_values_lead_to_the_portable_path(probes_in_process, monkeypatch, capsys):
    sound = bnb.dequantize_4bit
    monkeypatch.setattr(bnb, "dequantize_4bit", lambda *arguments: sound(*arguments) * 1.001)
    choice = after_preflight()
    assert not choice.value
    assert "is off by" in choice.reason
    assert "portable NF4 path" in capsys.readouterr().err


@pytest.mark.slow
def test_a_crash_leads_to_the_portable_path(cold_probes, monkeypatch, tmp_path):
    (tmp_path / "bitsandbytes.py").write_text("import os\nos._exit(132)\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("TUNEFORK_CACHE", str(tmp_path / "cache"))
    choice = after_preflight()
    assert not choice.value
    assert "ended its process" in choice.reason


def test_without_bitsandbytes_the_reason_says_how_to_get_it(probes_in_process, monkeypatch):
    monkeypatch.setattr(base, "find_spec", lambda name: None)
    assert "tunefork[bitsandbytes]" in after_preflight().reason
    assert "kind of device" in Ascend("cpu").lacks(Capability.BITSANDBYTES)


def test_a_run_that_is_slow_for_want_of_bitsandbytes_says_so(sft, monkeypatch, capsys):
    monkeypatch.setattr(Cpu, "best_known_kernels", lambda device, precision: ())
    monkeypatch.setattr(base, "find_spec", lambda name: None)
    choice = sft(steps=1, quantize="nf4").info["choices"]["nf4_kernel"]
    assert choice["value"] == "portable"
    assert "tunefork[bitsandbytes]" in choice["reason"]
    assert "several times as long" in capsys.readouterr().err


@pytest.fixture
def native_calls(monkeypatch):
    calls, call = [], native._call
    monkeypatch.setattr(native, "_call", lambda name, *others: calls.append(name) or call(name, *others))
    return calls


@needs_native_kernels
@pytest.mark.parametrize("paths", [[], list(FastPath)], ids=["plain", "fast"])
@pytest.mark.parametrize("options", [{"bias": "all"}, {"use_dora": True}], ids=["biases", "dora"])
def test_few_rows_are_multiplied_in_four_bits(options, paths, native_calls):
    plain = awake(adapted(rounded(tiny_model("qwen2", **WIDE)), **options))
    expected = eager_logprobs(plain, TEXT.ids, TEXT.trained)
    expected.sum().backward()
    device = Cpu().with_kernels({Operator.NF4: candidate_named(Operator.NF4, "native").target})
    model = adapted(tiny_model("qwen2", **WIDE), **options)
    quantise(model, device)
    keep_new_dora_neutral(model.modules())
    policy = Policy(awake(model), device, FP32)
    policy.patches.use(paths)
    found = policy([TEXT])
    assert "nf4_product" in native_calls
    found.sum().backward()
    assert relative_gap(found, expected) < 1e-5
    assert relative_gap(gradients(model), gradients(plain)) < 1e-4


@needs_native_kernels
def test_a_few_tokens_of_a_mixture_of_experts_unpack_nothing(native_calls):
    device = Cpu().with_kernels({Operator.NF4: candidate_named(Operator.NF4, "native").target})
    sizes = {**WIDE, "moe_intermediate_size": 64, "head_dim": 32}
    plain, model = rounded(tiny_model("qwen3_moe", **sizes)), tiny_model("qwen3_moe", **sizes).requires_grad_(False)
    for name, weight in plain.named_parameters():
        if ".experts." in name:
            weight.data = bitsandbytes_rounding(weight.data)
    quantise(model, device)
    policy, text = Policy(model, device, FP32), sequence([5, 6, 7])
    policy.patches.use(list(FastPath))
    with torch.no_grad():
        assert relative_gap(policy([text]), eager_logprobs(plain, text.ids, text.trained)) < 1e-5
    assert set(native_calls) == {"nf4_product"}


@pytest.mark.slow
@needs_native_kernels
def test_in_bf16_a_cpu_starts_from_the_native_kernel_and_does_not_miss_bitsandbytes(sft, monkeypatch, capsys):
    monkeypatch.setattr(base, "find_spec", lambda name: None)
    run = sft(steps=1, quantize="nf4", precision="bf16")
    assert run.info["choices"]["nf4_kernel"]["value"] == "native"
    assert "bitsandbytes" not in capsys.readouterr().err
