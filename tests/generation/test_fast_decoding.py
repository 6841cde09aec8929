"""What makes decoding fast changes no completion: graphs, few waits, refilled slots and joined weights."""

from copy import deepcopy

import numpy as np
import pytest
import torch
from oracles import relative_gap, stopping_after
from sampling import (
    REQUESTS,
    TEXT,
    assert_own_logprobs,
    decoding_plan,
    ids_of,
    policy_of,
    sampler_of,
    with_lora,
)
from tiny import VOCABULARY, tiny_model
from transformers import AutoConfig, AutoModelForCausalLM

import tunefork
from tunefork._core.private_api import READ_SCALAR, TorchDispatchMode, tree_leaves, tree_map
from tunefork._devices import Cpu, Precision
from tunefork._generation.sampling import SamplingRequest
from tunefork._generation.sampling.batching import Rows
from tunefork._generation.sampling.kv_budget import KvBudget
from tunefork._generation.sampling.paged_decoders import FastDecoder
from tunefork._models.fast.projections import JoinedWeights, Weights
from tunefork._models.policy import Policy


class Recording(TorchDispatchMode):
    """Like a graph, it repeats the operators on the tensors that they first had, and none of the Python between."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator is READ_SCALAR:
            raise RuntimeError("called a synchronizing operation")
        result = operator(*args, **kwargs or {})
        self.calls.append((operator, args, kwargs or {}, result))
        return result

    def replay(self, output):
        latest = {}
        with torch.autocast("cpu", enabled=False):
            for operator, args, kwargs, first in self.calls:
                args, kwargs = tree_map(lambda each: latest.get(id(each), each), (args, kwargs))
                results = zip(tree_leaves(first), tree_leaves(operator(*args, **kwargs)), strict=True)
                latest.update({id(old): new for old, new in results if isinstance(old, torch.Tensor)})
        return output.copy_(latest[id(output)])


class CpuWithGraphs(Cpu):
    tokens_between_waits = 8
    captures = replays = 0

    def why_no_graphs(self):
        return None

    def why_no_native_kernels(self):
        return "a recording cannot see them"

    why_no_native_fp32_kernels = why_no_native_kernels

    def capture(self, step):
        self.captures += 1
        first = step()
        with Recording() as recording:
            output = step()

        def replay():
            self.replays += 1
            return recording.replay(output)

        return first, replay


def reason_of(policy):
    plan = decoding_plan(policy, 16)
    return f"{plan.is_shared.reason}. {plan.joins_weights.reason}"


def many_requests(count):
    return [SamplingRequest(TEXT[n : n + 9 + n % 3], (n,), 1 + n % 3) for n in range(count)]


@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
def test_a_replayed_graph_gives_the_models_own_completions(family):
    model, device = with_lora(tiny_model(family)), CpuWithGraphs()
    expected = ids_of(sampler_of(policy_of(deepcopy(model)), plain=True)(REQUESTS))
    policy = policy_of(model, device)
    assert "It replays a graph" in reason_of(policy)
    sampler = sampler_of(policy)
    device.captures = device.replays = 0
    groups = sampler(REQUESTS)
    assert ids_of(groups) == expected
    assert device.replays > 2 * device.captures > 0
    policy.patches.use([])
    assert_own_logprobs(model, groups, 1.0)


def test_a_graph_sees_the_weights_of_the_next_step():
    model = with_lora(tiny_model())
    policy = policy_of(model, CpuWithGraphs())
    sampler = sampler_of(policy)
    before = ids_of(sampler(REQUESTS))
    with torch.no_grad():
        for weight in policy.trainable().values():
            weight.mul_(3)
    assert before != ids_of(sampler(REQUESTS)) == ids_of(sampler_of(policy, plain=True)(REQUESTS))


def test_a_step_that_a_graph_cannot_repeat_gets_none(monkeypatch):
    step = FastDecoder._step

    def from_the_host(decoder, tokens, positions, *others):
        return step(decoder, tokens, torch.tensor(np.resize(decoder._counts[:, 0] - 1, len(tokens))), *others)

    monkeypatch.setattr(FastDecoder, "_step", from_the_host)
    assert "It replays no graph: its log-probabilities differ" in reason_of(policy_of(tiny_model(), CpuWithGraphs()))


@pytest.mark.parametrize("kind", [Cpu, CpuWithGraphs])
@pytest.mark.slow
def test_a_finished_group_gives_its_place_to_a_waiting_one(kind, monkeypatch):
    requests, model = many_requests(24), with_lora(tiny_model("mistral"))
    expected = ids_of(sampler_of(policy_of(deepcopy(model)), plain=True, new=24)(requests))
    monkeypatch.setattr(kind, "saturating_tokens", 60)  # Twelve rows at a time.
    policy = policy_of(model, kind())
    sampler, steps, next_step = sampler_of(policy, new=24), [], FastDecoder._next_step
    monkeypatch.setattr(FastDecoder, "_next_step", lambda own, rows: steps.append(own) or next_step(own, rows))
    assert ids_of(sampler(requests)) == expected
    assert len(set(steps)) == 1
    with_refills = len(steps)
    steps.clear()
    monkeypatch.setattr(KvBudget, "can_add", lambda *_: False)
    assert ids_of(sampler(requests)) == expected
    assert with_refills < len(steps)


def test_the_device_is_read_once_in_eight_tokens(monkeypatch):
    monkeypatch.setattr(Cpu, "tokens_between_waits", 8)
    sampler, reads, extend = sampler_of(policy_of(tiny_model()), stops=[], new=64), [], Rows.extend
    monkeypatch.setattr(Rows, "extend", lambda rows, values: reads.append(values.shape[2]) or extend(rows, values))
    with Recording():  # It refuses any other wait.
        sampler(REQUESTS[:1])
    assert reads == [8] * 8


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_joining_the_adapter_leaves_every_weight_as_it_was(precision):
    policy = policy_of(with_lora(tiny_model("qwen2").to(Precision(precision).dtype)), precision=precision)
    before = {name: weight.clone() for name, weight in policy.state_dict().items()}
    assert "merged into a copy of the weights" in reason_of(policy)
    sampler_of(policy)(REQUESTS)
    assert all(torch.equal(weight, before[name]) for name, weight in policy.state_dict().items())


def test_an_adapter_too_small_to_merge_in_bf16_still_counts():
    layer = with_lora(tiny_model().bfloat16()).base_model.model.model.layers[0].mlp.down_proj
    weights, inputs = Weights.of(layer), torch.zeros(2, layer.in_features, dtype=torch.bfloat16)
    with torch.no_grad():
        # The base cancels on these inputs, which leaves the adapter's part alone in the result.
        inputs[:, 0], inputs[:, 1], weights.weight[:, :2] = 1, -1, 1
        weights.lora_b.mul_(1e-4)
        (found,) = JoinedWeights([weights], Cpu(), torch.bfloat16)(inputs)
        expected = inputs.float() @ weights.lora_a.T @ weights.lora_b.T * weights.scale
    assert relative_gap(found.float(), expected) < 2e-2


def test_no_copy_is_made_where_it_would_not_fit(monkeypatch):
    monkeypatch.setattr(Cpu, "free_memory", lambda _: 100_000)
    assert "a copy would take too much memory" in reason_of(policy_of(with_lora(tiny_model())))


def test_a_resumed_run_joins_as_it_did_whatever_is_free_now(llama, records, tmp_path, monkeypatch):
    settings = {"reward": "pattern:e", "steps": 2, "batch_size": 2, "max_new_tokens": 8, "device": "cpu"}
    with stopping_after(1):
        tunefork.grpo(model=llama, data=records, out=tmp_path / "run", **settings)
    monkeypatch.setattr(KvBudget, "why_no_copy", lambda _: "a copy would take too much memory")
    assert tunefork.resume(tmp_path / "run").info["choices"]["joined_weights"]["value"]


@pytest.mark.parametrize(("family", "reads_padding"), [("rwkv", True), ("lfm2", False)])
def test_a_model_that_reads_its_padding_is_found_out_in_bf16(family, reads_padding):
    torch.manual_seed(0)
    config = AutoConfig.for_model("rwkv", vocab_size=VOCABULARY, hidden_size=32, num_hidden_layers=2)
    model = AutoModelForCausalLM.from_config(config).eval() if family == "rwkv" else tiny_model(family)
    policy = Policy(model.bfloat16(), Cpu(), Precision("bf16"))
    assert ("does not ignore padding" in reason_of(policy)) == reads_padding
