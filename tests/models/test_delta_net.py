"""The fused linear attention, over more chunks than the start-up check reaches."""

import pytest
import torch
from families import family_model
from oracles import relative_gap

from tunefork._devices import Cpu
from tunefork._kernels.delta_rule import CHUNK, gated_delta_rule
from tunefork._models.fast.layers import FusedModel
from tunefork._models.fast.projections import OperandCache
from tunefork._models.fast.savings import Tiles


def token_by_token(query, key, value, log_decay, beta):
    state, outputs = torch.zeros(*key[:, 0].shape, value.shape[-1], dtype=value.dtype), []
    for q, k, v, g, b in zip(*(each.unbind(1) for each in (query, key, value, log_decay, beta)), strict=True):
        state = state * g.exp()[..., None, None]
        error = v - torch.einsum("bhk,bhkv->bhv", k, state)
        state = state + torch.einsum("bh,bhk,bhv->bhkv", b, k, error)
        outputs.append(torch.einsum("bhk,bhkv->bhv", q, state))
    return torch.stack(outputs, 1)


@pytest.mark.parametrize("decay", [0.001, 0.3, 10])
@pytest.mark.parametrize("spread", [0.01, 1], ids=["keys alike", "keys apart"])
def test_chunks_equal_the_recurrence(decay, spread, device):
    torch.manual_seed(0)
    shape = 2, 3 * CHUNK, 3
    key = torch.nn.functional.normalize(0.5 + spread * torch.randn(*shape, 8), dim=-1)
    given = torch.randn(*shape, 8), key, torch.randn(*shape, 4), -decay * torch.rand(shape), torch.rand(shape)
    results = []
    for rule, place in ((gated_delta_rule, device), (token_by_token, torch.float64)):
        inputs = [each.to(place, copy=True).requires_grad_() for each in given]
        output = rule(*inputs)
        results.append([each.cpu().float() for each in (output, *torch.autograd.grad(output.square().sum(), inputs))])
    assert max(relative_gap(found, expected) for found, expected in zip(*results, strict=True)) < 3e-5


@pytest.mark.parametrize("length", [1, CHUNK, 2 * CHUNK + 5])
@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_5_moe"])
def test_the_fused_mixer_equals_transformers_own(family, length):
    model = family_model(family)
    mixer = model.model.language_model.layers[0].linear_attn
    mixer.A_log.data.fill_(-4)  # So that a chunk remembers those before it.
    x, results = torch.randn(2, length, mixer.hidden_size, requires_grad=True), []
    for forward in (FusedModel(model, Cpu(), torch.float32, OperandCache(), Tiles()).parts[mixer], mixer):
        output = forward(hidden_states=x)
        gradients = torch.autograd.grad(output.square().sum(), [x, *mixer.parameters()])
        results.append([output, torch.cat([each.flatten() for each in gradients])])
    assert max(relative_gap(found, expected) for found, expected in zip(*results, strict=True)) < 3e-5
