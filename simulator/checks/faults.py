"""Each fault shows where it should, on the device alone, and only while it is switched on."""

from functools import partial

import pytest
import torch
import torch_sim
from torch.nn import functional

HALF = torch.bfloat16


def noise(device, *shape, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(device, dtype)


def gradient(function, x):
    return torch.autograd.grad(function(x.requires_grad_()).sum(), x)[0]


def attend(device, keys=8, dtype=HALF, **options):
    x = noise(device, 1, 2, keys, 8, dtype=dtype)
    return functional.scaled_dot_product_attention(x[:, :, :8], x, x, **options)


def attend_backward(device, **options):
    return gradient(lambda x: functional.scaled_dot_product_attention(x, x, x, **options), noise(device, 1, 2, 8, 8))


def attend_with_mask(device, diagonal):
    return attend(device, attn_mask=torch.ones(8, 8, dtype=torch.bool, device=device).tril(diagonal))


def attend_with_strided_value(device):
    x = noise(device, 1, 2, 8, 8)
    return functional.scaled_dot_product_attention(x, x, noise(device, 1, 8, 2, 8).transpose(1, 2))


def softmax(device, width):
    return noise(device, 2, width).softmax(-1)


def product(device, width, dtype=torch.float32):
    return functional.linear(noise(device, 4, 8, dtype=dtype), noise(device, width, 8, dtype=dtype))


def linear_backward(device, outputs):
    return gradient(lambda weight: functional.linear(noise(device, 4, 8), weight), noise(device, outputs, 8))


def adamw(device, strided=False, **options):
    weight = noise(device, 3, 4).T if strided else noise(device, 3, 4)
    weight.grad = torch.ones_like(weight)
    torch.optim.AdamW([weight], lr=0.1, **options).step()
    return weight


def draw(device, weights):
    return torch.tensor(weights, device=device).multinomial(2000, replacement=True).unique().sum()


def baddbmm(device, start):
    x = noise(device, 1, 2, 2)
    return torch.baddbmm(torch.full_like(x, start), x, x, beta=0)


def exp(device, dtype):
    return torch.full((2,), 12.0, dtype=dtype, device=device).exp()


# What a fault spoils, and a near case that it spares.
CASES = {
    "causal_leak": (partial(attend, is_causal=True), partial(attend, is_causal=True, dtype=torch.float32)),
    "causal_backward_nan": (partial(attend_backward, is_causal=True), attend_backward),
    "masked_row_nan": (partial(attend_with_mask, diagonal=-1), partial(attend_with_mask, diagonal=0)),
    "long_keys": (partial(attend, keys=1100), partial(attend, keys=1023)),
    "strided_value": (attend_with_strided_value, attend),
    "softmax_width": (partial(softmax, width=513), partial(softmax, width=512)),
    "large_matmul": (partial(product, width=512, dtype=HALF), partial(product, width=64, dtype=HALF)),
    "wide_matmul": (partial(product, width=40_001), partial(product, width=40_000)),
    "strided_addcdiv": (partial(adamw, strided=True), adamw),
    "fused_adamw": (partial(adamw, fused=True), partial(adamw, foreach=True)),
    "multinomial": (partial(draw, weights=[1.0, 0.0]), partial(draw, weights=[1.0, 1.0])),
    "baddbmm_nan": (partial(baddbmm, start=torch.nan), partial(baddbmm, start=1.0)),
    "one_output_linear": (partial(linear_backward, outputs=1), partial(linear_backward, outputs=2)),
    "silu_backward": (
        lambda device: gradient(functional.silu, noise(device, 8)),
        lambda device: functional.silu(noise(device, 8)),
    ),
    "saturate": (partial(exp, dtype=torch.float16), partial(exp, dtype=torch.float32)),
    "fake_float64": (lambda device: noise(device, 2).double(), lambda device: noise(device, 2).to("cpu", torch.double)),
}


def same(found, expected):
    return found.dtype == expected.dtype and torch.allclose(found.cpu(), expected)


@pytest.mark.parametrize("name", CASES)
def test_fault(name):
    spoiled, spared = CASES[name]
    expected = spoiled("cpu")
    with torch_sim.faults(name):
        assert not same(spoiled("sim"), expected)
        assert same(spared("sim"), spared("cpu"))
        assert same(spoiled("cpu"), expected)
    assert same(spoiled("sim"), expected)


def test_faults_of_one_operator_add_up_also_in_inference_mode():
    with torch_sim.faults("causal_leak"), torch_sim.faults("long_keys"), torch.inference_mode():
        for name in ("causal_leak", "long_keys"):
            assert not same(CASES[name][0]("sim"), CASES[name][0]("cpu"))


def test_an_unknown_fault_is_an_error():
    with pytest.raises(ValueError, match="gremlins"), torch_sim.faults("gremlins"):
        pass
