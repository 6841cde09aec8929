"""The sound device behaves like an accelerator."""

import time

import pytest
import torch
import torch_sim
from safetensors.torch import load_file, save_file
from torch.nn import functional
from transformers import LlamaConfig, LlamaForCausalLM

MEGABYTE = 2**20


def test_tensors_of_two_devices_do_not_mix():
    x = torch.ones(3, device="sim")
    for other in (torch.ones(3), torch.ones(3, device="sim:1")):
        for operator in (torch.add, torch.dot, lambda a, b: torch.cat([a, b])):
            with pytest.raises(RuntimeError, match="same device"):
                operator(x, other)
    assert (x * torch.tensor(2.0))[torch.tensor([0, 2])].tolist() == [2, 2]
    assert x.to("sim:1").exp().device == torch.device("sim:1")
    with pytest.raises(RuntimeError, match="ordinal"):
        x.to("sim:4")


def test_views_alias_and_outputs_resize():
    x = torch.zeros(2, 3, device="sim")
    x.T[1].add_(1)
    assert x.tolist() == [[0, 1, 0]] * 2
    assert torch.nonzero(x, out=x.new_empty(0, dtype=torch.long)).tolist() == [[0, 1], [1, 1]]
    x.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="freed"):
        x.sum()


def test_memory_is_counted_and_capped():
    with torch.accelerator.device_index(2):
        x = torch.ones(MEGABYTE, dtype=torch.uint8, device="sim")
        x.flip(0)
        assert torch.accelerator.memory_allocated() == torch.sim.memory_allocated() == MEGABYTE
        assert torch.accelerator.max_memory_allocated() == 2 * MEGABYTE
        torch.accelerator.reset_peak_memory_stats()
        assert torch.sim.max_memory_allocated() == MEGABYTE
        free, total = torch.accelerator.get_memory_info()
        assert (free, total) == torch.sim.mem_get_info() == (8 * 2**30 - MEGABYTE, 8 * 2**30)
        torch_sim.set_memory_cap(MEGABYTE + 1)
        for allocate in (x.clone, x.nonzero, lambda: x.resize_(2 * MEGABYTE)):
            with pytest.raises(torch.OutOfMemoryError, match=r" out of memory\."):
                allocate()
        torch_sim.set_memory_cap(total)
        assert torch.sim.memory_allocated() == MEGABYTE


def test_counters_see_work_waits_and_float64():
    def counts():
        return torch.tensor([torch_sim.operator_calls(), torch_sim.synchronizations(), torch_sim.float64_operations()])

    def moved_by(work):
        before = counts()
        work()
        return (counts() > before).tolist()

    x = torch.ones(3, device="sim")
    assert moved_by(lambda: torch.ones(3).double().sum().item()) == [False, False, False]
    assert moved_by(lambda: (x * 0.5)[x.long()]) == [True, False, False]
    assert moved_by(x.double) == [True, False, True]
    for wait in (x.cpu, x[0].item, lambda: x[x > 0], torch.accelerator.synchronize):
        assert moved_by(wait)[1]


def test_events_streams_and_pinned_memory():
    start, end = (torch.Event("sim", enable_timing=True) for _ in range(2))
    with torch.Stream("sim") as stream:
        assert torch.accelerator.current_stream() == stream
        start.record()
        time.sleep(0.01)
        end.record()
    assert torch.accelerator.current_stream() != stream
    assert start.elapsed_time(end) >= 10
    assert torch.ones(4).pin_memory()[1:].is_pinned()
    assert not torch.ones(4).is_pinned()


def test_random_numbers_repeat_and_are_not_the_hosts():
    def draw():
        return functional.dropout(torch.rand(32, device="sim")).cpu()

    torch.manual_seed(1)
    state, host_state = torch.sim.get_rng_state(), torch.get_rng_state()
    first = draw()
    assert torch.equal(torch.get_rng_state(), host_state)
    torch.sim.set_rng_state(state)
    assert torch.equal(draw(), first)
    own = torch.rand(8, device="sim", generator=torch.Generator("sim").manual_seed(1))
    assert not torch.equal(own.cpu(), torch.rand(8))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast(dtype):
    weight = torch.ones(4, 4, device="sim", requires_grad=True)
    with torch.autocast("sim", dtype):
        product = functional.linear(weight, weight)
        loss = functional.cross_entropy(product, torch.arange(4, device="sim"))
        assert (product.dtype, product.softmax(-1).dtype, loss.dtype) == (dtype, torch.float32, torch.float32)
    torch.amp.GradScaler("sim").scale(loss).backward()
    assert weight.grad.dtype == torch.float32


def test_attention_is_the_cpus_and_takes_linear_memory():
    query, key = torch.randn(1, 4, 1024, 8), torch.randn(1, 2, 1024, 8)
    expected = functional.scaled_dot_product_attention(query, key, key, is_causal=True, enable_gqa=True)
    query, key = query.to("sim:3").requires_grad_(), key.to("sim:3")
    found = functional.scaled_dot_product_attention(query, key, key, is_causal=True, enable_gqa=True)
    found.sum().backward()
    assert torch.equal(found.cpu(), expected)
    assert torch.sim.max_memory_allocated(3) < 2 * MEGABYTE
    seen = query.new_ones(1024, 1024, dtype=torch.bool).tril()
    for mask in (seen, seen.float().log()):
        found = functional.scaled_dot_product_attention(query, key, key, mask, enable_gqa=True)
        torch.testing.assert_close(found.cpu(), expected)


def test_generation_saving_and_profiling(tmp_path):
    config = LlamaConfig(vocab_size=64, hidden_size=32, intermediate_size=8, num_hidden_layers=1, num_attention_heads=2)
    model, prompt = LlamaForCausalLM(config), torch.tensor([[5, 6, 7]])
    expected = model.generate(prompt, max_new_tokens=4)
    with torch.profiler.profile(profile_memory=True) as profile:
        found = model.to("sim").generate(prompt.to("sim"), max_new_tokens=4)
    assert torch.equal(found.cpu(), expected)
    assert any(event.name == "aten::mm" for event in profile.events())
    save_file(model.state_dict(), tmp_path / "weights")
    assert torch.equal(load_file(tmp_path / "weights")["lm_head.weight"], model.lm_head.weight.cpu())
