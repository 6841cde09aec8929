"""Every fast path against a plain eager transformers forward on each record alone."""

import copy
from functools import partial
from unittest.mock import patch

import numpy as np
import pytest
import torch
from oracles import eager_logprobs, flat, relative_gap, sequence
from peft import LoraConfig, get_peft_model
from spies import ALL_OF_A_FORWARD, CHECKPOINTING, FOREST, LAYER, paths_of
from tiny import FAMILIES, VOCABULARY, WINDOW, save_tiny_model, tiny_model

from tunefork import RefusedError
from tunefork._checks.cache import CheckCache
from tunefork._checks.fast_paths import FastPathCheck, layer_gaps, make_probe
from tunefork._core.forest import cut_micro_batches
from tunefork._core.private_api import TorchDispatchMode, tree_leaves
from tunefork._devices import Cpu, Precision, choose_device
from tunefork._distributed.parallel import Parallel
from tunefork._distributed.ranks import ALONE
from tunefork._kernels import head, pointwise
from tunefork._kernels.attention import sdpa, tiles
from tunefork._kernels.attention.sdpa import SdpaAttention
from tunefork._kernels.head import ChunkedHead
from tunefork._kernels.softmax import Scaling
from tunefork._models.fast import projections
from tunefork._models.fast.attention import _HARMLESS_ARGUMENTS
from tunefork._models.fast.layers import _DecoderLayer, _project
from tunefork._models.fast.patches import FastPath
from tunefork._models.moving import move_to
from tunefork._models.policy import Policy
from tunefork._training.loop import Loop

EQUAL = 1e-5
TEXT = np.random.RandomState(0).randint(3, VOCABULARY, 200)
# A deep shared prefix, branches both longer and shorter than it, a duplicate, a whole prefix, and strangers.
SEQUENCES = [
    sequence([*TEXT[:12], *TEXT[20:50]], 5),
    sequence(TEXT[100:103]),
    sequence([*TEXT[:12], *TEXT[60:65]], 12),
    sequence([*TEXT[:3], *TEXT[70:90]], 2),
    sequence(TEXT[:9], 4),
    sequence([*TEXT[:12], *TEXT[60:65]], 10),
    sequence(TEXT[110:145], 20),
]
assert max(map(len, SEQUENCES)) > 4 * WINDOW


def with_lora(model):
    config = LoraConfig(r=4, lora_alpha=8, target_modules="all-linear", fan_in_fan_out=model.name_or_path == "gpt2")
    model = get_peft_model(model, config)
    for name, weight in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(weight, std=0.1)
    return model.eval()


def gaps(model, prepare, budget=10_000, device=None):
    """How far tunefork's log-probabilities and gradients are from the oracle's, under an uneven loss."""
    oracle = copy.deepcopy(model)
    expected = [eager_logprobs(oracle, each.ids, each.trained) for each in SEQUENCES]
    torch.cat(expected).square().sum().backward()

    move_to(model, device or Cpu())
    policy = Policy(model, device or Cpu(), Precision("fp32"))
    prepare(policy)
    found, order = [], []
    for cut in cut_micro_batches([[each] for each in SEQUENCES], budget, policy.rope_regime):
        found.append(policy([SEQUENCES[index] for index in cut]))
        found[-1].square().sum().backward()
        order += cut

    def gradients(module):
        return flat({name: weight.grad for name, weight in module.named_parameters() if weight.requires_grad})

    logprob_gap = relative_gap(torch.cat(found), torch.cat([expected[index] for index in order]))
    return logprob_gap, relative_gap(gradients(model), gradients(oracle))


def checked(policy):
    plan = FastPathCheck(policy, Parallel(policy, ALONE), TEXT, CheckCache(None)).choose_paths(plain_only=False)
    plan.apply(policy)
    return plan.paths


def unchecked(policy):
    policy.patches.use(FastPath)


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize(
    "budget", [pytest.param(1, marks=pytest.mark.slow), 48, pytest.param(10_000, marks=pytest.mark.slow)]
)
@pytest.mark.parametrize("adapt", [with_lora, lambda model: model], ids=["lora", "full"])
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.sampled(every=5)
def test_logprobs_and_gradients_equal_the_eager_forward(family, adapt, budget, device, ran):
    def prepare(policy):
        checked(policy)
        ran.clear()
        assert policy.fast_paths == set(FastPath)

    assert max(gaps(adapt(tiny_model(family)), prepare, budget, choose_device(str(device)).value)) < EQUAL
    assert set(ran) == paths_of(family, adapt is with_lora)


@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
@pytest.mark.parametrize(
    "traits",
    [
        {"attention_span": 0},
        {"attention_span": 30, "attends_with_grouped_keys": False},
        {"attention_span": 0, "why_no_causal_flag": lambda _: "no", "needs_boolean_mask": True},
        {"head_chunk_elements": 7 * VOCABULARY},
        {"_prefers_onednn": False},
    ],
    ids="+".join,
)
def test_a_devices_traits_change_nothing(family, traits, monkeypatch, ran):
    monkeypatch.setattr(sdpa, "_LONGEST_MASKED_BLOCK", 11)
    monkeypatch.setattr(head, "_MIN_ROWS", 1)
    device = type("Other", (Cpu,), traits)()
    for model in (tiny_model(family), with_lora(tiny_model(family))):
        ran.clear()
        assert max(gaps(model, unchecked, device=device)) < EQUAL
        assert set(ran) == paths_of(family)


@pytest.mark.parametrize("paths", [[], FastPath], ids=["plain", "fast"])
def test_recomputing_activations_changes_nothing(paths, ran):
    def prepare(policy):
        policy.patches.use(paths)
        policy.patches.set_gradient_checkpointing(True)

    assert max(gaps(with_lora(tiny_model()), prepare)) < EQUAL
    assert set(ran) == {CHECKPOINTING, *(ALL_OF_A_FORWARD if paths else ())}
    if paths:
        assert ran[LAYER] == 2 * ran[CHECKPOINTING]


def test_a_head_with_a_bias(ran):
    assert max(gaps(tiny_model("phi"), unchecked)) < EQUAL
    assert set(ran) == paths_of("phi")


@pytest.mark.parametrize("threshold", [16, 17, 22])
def test_rows_on_two_sides_of_a_rope_threshold_keep_their_own_angles(threshold, ran):
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 4, "long_factor": [4.0] * 4}
    model = tiny_model("phi3", rope_parameters=rope, original_max_position_embeddings=threshold)

    def prepare(policy):
        checked(policy)
        ran.clear()
        assert FastPath.FOREST in policy.fast_paths

    assert max(gaps(model, prepare)) < EQUAL
    assert set(ran) == paths_of("phi3")


@pytest.mark.parametrize("own_attention", ["eager", "sdpa"])
def test_packed_records_do_not_see_each_other(own_attention, ran):
    model = tiny_model()
    second = sequence([255, *TEXT[50:70]])
    alone = eager_logprobs(model, second.ids, second.trained)
    model.set_attn_implementation(own_attention)
    policy = Policy(model, Cpu(), Precision("fp32"))
    checked(policy)
    for first in (sequence([3, *TEXT[:10]]), sequence([4, *TEXT[20:30]])):
        ran.clear()
        packed = policy([first, second])
        assert ran[FOREST] == len(policy.layers), "both records must be in one row"
        assert len(packed) == first.target_count + second.target_count
        assert relative_gap(packed[first.target_count :], alone) < EQUAL


def without_the_mask(monkeypatch):
    monkeypatch.setattr(SdpaAttention, "_mask", lambda _, asking, keys, *__: torch.tensor(keys <= asking[:, None]))


def with_a_leaking_causal_flag(monkeypatch):
    attend = torch.nn.functional.scaled_dot_product_attention
    leaking = lambda *tensors, is_causal=False, **options: attend(*tensors, **options)  # noqa: E731
    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", leaking)
    monkeypatch.setattr(Cpu, "attention_span", 50)


def without_the_window(monkeypatch):
    lay_out = SdpaAttention._lay_out
    monkeypatch.setattr(SdpaAttention, "_lay_out", lambda self, _, dtype: lay_out(self, None, dtype))


def without_the_attention_cap(monkeypatch):
    monkeypatch.setattr("tunefork._models.fast.attention._HARMLESS_ARGUMENTS", {*_HARMLESS_ARGUMENTS, "softcap"})


def without_the_logit_cap(monkeypatch):
    monkeypatch.setattr(ChunkedHead, "of", lambda _, device, dtype: ChunkedHead(device, dtype, Scaling()))


def with_a_wrong_adapter_gradient(monkeypatch):
    backward = projections._Projections.backward

    def wrong(ctx, *grads):
        *first, down_grad, up_grad = backward(ctx, *grads)
        return (*first, None if down_grad is None else down_grad * 1.1, up_grad)

    monkeypatch.setattr(projections._Projections, "backward", staticmethod(wrong))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "break_it", "broken_path"),
    [
        ("llama", without_the_mask, FastPath.FOREST),
        ("llama", with_a_leaking_causal_flag, FastPath.FOREST),
        ("mistral", without_the_window, FastPath.FOREST),
        ("gemma3_text", without_the_window, FastPath.FOREST),
        ("gemma2", without_the_attention_cap, FastPath.FOREST),
        ("gemma3_text", without_the_logit_cap, FastPath.HEAD),
        ("llama", with_a_wrong_adapter_gradient, FastPath.LAYERS),
    ],
)
def test_a_broken_fast_path_fails_the_comparison_and_the_startup_check_avoids_it(
    family, break_it, broken_path, monkeypatch
):
    break_it(monkeypatch)
    assert max(gaps(with_lora(tiny_model(family)), unchecked)) > 100 * EQUAL

    def prepare(policy):
        choice = checked(policy)[broken_path]
        assert policy.patches.folds if broken_path is FastPath.FOREST else not choice.value
        assert "differ from the plain forward" in choice.reason

    assert max(gaps(with_lora(tiny_model(family)), prepare)) < EQUAL


def off_by_a_twentieth(monkeypatch, function, which):
    """In one of the gradients that an autograd function's backward pass gives."""
    backward = function.backward

    def wrong(ctx, *incoming):
        grads = list(backward(ctx, *incoming))
        place = [place for place, grad in enumerate(grads) if grad is not None][which]
        grads[place] = grads[place] * 1.05
        return tuple(grads)

    monkeypatch.setattr(function, "backward", staticmethod(wrong))


@pytest.mark.parametrize(
    ("function", "which", "path"),
    [
        (None, None, None),
        (projections._Projections, 0, FastPath.LAYERS),
        (projections._Projections, -1, FastPath.LAYERS),
        (pointwise.RmsNorm, 0, FastPath.LAYERS),
        (pointwise.Rotary, -1, FastPath.LAYERS),
        (tiles._Tiles, 1, FastPath.FOREST),
        (head._FrozenHead, 0, FastPath.HEAD),
    ],
    ids=["none", "input", "adapter", "norm", "rotary", "keys", "head"],
)
def test_the_startup_check_catches_a_backward_pass_that_is_5_percent_off_in_bf16(function, which, path, monkeypatch):
    monkeypatch.setattr(Cpu, "why_no_fused_attention", lambda _: "so that it takes the tiles")
    if function:
        off_by_a_twentieth(monkeypatch, function, which)
    policy = Policy(with_lora(tiny_model().bfloat16()), Cpu(), Precision("bf16"))
    choices = checked(policy)
    assert [each for each, choice in choices.items() if "is off by" in choice.reason] == ([path] if path else [])
    assert policy.patches.folds if path is FastPath.FOREST else path not in policy.fast_paths


def test_small_gradients_do_not_underflow_in_the_startup_check_in_fp16(monkeypatch):
    def paths():
        model = tiny_model("qwen2")
        # Logits that hardly depend on the layers give those gradients near fp16's smallest numbers.
        model.lm_head.weight.data *= 3e-4
        return checked(Policy(with_lora(model.half()), Cpu(), Precision("fp16")))

    assert all(choice.value for choice in paths().values())
    monkeypatch.setattr("tunefork._checks.fast_paths._FP16_LOSS_SCALE", 1)
    assert any("its gradients differ" in choice.reason for choice in paths().values())


def test_adapter_weights_are_cast_once_for_all_the_passes_of_a_step(sft):
    class Casts(TorchDispatchMode):
        count = 0

        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            result = operator(*args, **kwargs or {})
            if any(type(each) is torch.nn.Parameter and each.requires_grad for each in tree_leaves(args)):
                self.count += getattr(result, "dtype", None) == torch.bfloat16
            return result

    def casts(micro_tokens):
        step, counter = Loop._step, Casts()

        def counted(*arguments):
            with counter:
                return step(*arguments)

        with patch.object(Loop, "_step", counted):
            sft(precision="bf16", steps=1, micro_tokens=micro_tokens)
        return counter.count

    assert 0 < casts(micro_tokens=10_000) == casts(micro_tokens=64)


@pytest.mark.parametrize(
    ("family", "changes", "cause"),
    [
        ("gemma2", {"attn_logit_softcapping": 1e6}, "softcap"),
        ("lfm2", {}, "conv layers"),
        ("llama", {"sliding_window": 400}, "sliding window"),
        ("bloom", {}, "cannot be replaced"),
    ],
)
def test_what_a_short_check_could_miss_also_rules_out_the_flat_forest(family, changes, cause):
    policy = Policy(tiny_model(family, **changes), Cpu(), Precision("fp32"))
    choice = checked(policy)[FastPath.FOREST]
    assert policy.patches.folds
    assert cause in choice.reason


def test_the_check_leaves_a_new_adapter_as_it_found_it(ran):
    model = get_peft_model(tiny_model(), LoraConfig(target_modules="all-linear")).eval()
    before = flat(model.state_dict())
    checked(Policy(model, Cpu(), Precision("fp32")))
    assert set(ran) == ALL_OF_A_FORWARD
    assert torch.equal(flat(model.state_dict()), before)
    assert all(weight.grad is None for weight in model.parameters())


def test_the_check_in_half_precision_leaves_the_experts_as_parameters():
    config = LoraConfig(r=2, target_modules=[], target_parameters=["experts.gate_up_proj", "experts.down_proj"])
    policy = Policy(get_peft_model(tiny_model("qwen3_moe").bfloat16(), config).eval(), Cpu(), Precision("bf16"))
    policy.patches.use(FastPath)
    before = set(dict(policy.named_parameters()))
    assert layer_gaps(policy, make_probe(TEXT, policy))
    assert set(dict(policy.named_parameters())) == before


def test_a_model_that_sees_later_tokens_is_refused():
    with pytest.raises(RefusedError, match="later tokens"):
        checked(Policy(tiny_model("bert"), Cpu(), Precision("fp32")))


def test_a_small_update_is_not_rounded_away_in_bf16():
    torch.manual_seed(0)
    model = get_peft_model(torch.nn.Sequential(torch.nn.Linear(64, 512, bias=False)), LoraConfig(target_modules=["0"]))
    layer, x = model.base_model.model[0], torch.randn(512, 64)
    project = partial(_project, projections.Projections([layer], Cpu(), torch.bfloat16))
    with torch.no_grad():
        before = project(x).float()
        torch.nn.init.normal_(layer.lora_B["default"].weight, std=1e-4)
        update, found = layer(x) - layer.base_layer(x), project(x).float() - before
    assert float((found * update).sum() / update.square().sum()) == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_no_fused_layer_returns_a_view_which_fsdp_would_warn_of(family, sft, tmp_path, monkeypatch):
    call, are_views = _DecoderLayer.__call__, []

    def noting(*arguments, **keywords):
        output = call(*arguments, **keywords)
        are_views.append(output._is_view())
        return output

    monkeypatch.setattr(_DecoderLayer, "__call__", noting)
    sft(model=save_tiny_model(tmp_path, family), steps=1)
    assert set(are_views) == {False}
