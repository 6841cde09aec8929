"""A prefix is computed and kept once, memory goes only to tokens that exist, and no completion changes."""

from copy import deepcopy

import numpy as np
import pytest
from families import family_model
from sampling import TEXT, decoding_plan, ids_of, next_logprobs, policy_of, sampler_of, tokens_in_forwards, with_lora
from tiny import tiny_model

from tunefork._checks import decoding
from tunefork._devices import Capability, Cpu, choose_device
from tunefork._generation.sampling import SamplingRequest
from tunefork._generation.sampling.kv_budget import KvBudget
from tunefork._generation.sampling.kv_cache import KvCache
from tunefork._kernels.attention.paged import PAGE, GatheredAttention
from tunefork._kernels.candidates import Candidate
from tunefork._kernels.native.paged import NativePagedAttention


@pytest.fixture
def capacities(monkeypatch):
    """Of the KV cache before each forward pass, in tokens."""
    found, make_room = [], KvCache.make_room
    monkeypatch.setattr(KvCache, "make_room", lambda cache: make_room(cache) or found.append(cache.capacity * PAGE))
    return found


def under_one_prefix(length, count):
    prompts = (np.concatenate([TEXT[:length], TEXT[100 + n : 101 + n + n % 4]]) for n in range(count))
    return [SamplingRequest(prompt, (n,), 1 + n % 2) for n, prompt in enumerate(prompts)]


def assert_models_own(model, requests, groups):
    for request, group in zip(requests, groups, strict=True):
        for each in group:
            expected = next_logprobs(model, [*request.prompt, *each.ids[:-1]])[len(request.prompt) - 1 :]
            assert each.logprobs == pytest.approx(expected[np.arange(len(each.ids)), each.ids], abs=5e-5)


@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
def test_a_prefix_is_computed_and_kept_once_over_many_decode_batches(family, device, capacities, monkeypatch):
    model, requests = with_lora(tiny_model(family)), under_one_prefix(6 * PAGE, 16)
    policy = policy_of(deepcopy(model), choose_device(str(device)).value)
    sampler = sampler_of(policy, stops=[], new=2)
    sampler._kv_budget.most_rows = 6
    forwards = tokens_in_forwards(policy)
    groups = sampler(requests)
    assert_models_own(model, requests, groups)
    assert sum(forwards) < 2 * 6 * PAGE
    assert max(capacities) < 4 * 6 * PAGE


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.sampled(every=2)
def test_random_prompts_in_little_memory_get_the_models_own_logprobs(seed, monkeypatch):
    """Prompts branch anywhere, end on the edges of pages and begin each other, and pages are used again."""
    random, prompts = np.random.RandomState(seed), [TEXT[:70]]
    for _ in range(20):
        kept = prompts[random.randint(len(prompts))][: random.choice([1, 15, 16, 17, 32, 48, 60])]
        prompts.append(np.concatenate([kept, random.choice(TEXT, random.choice([0, 0, 1, 16, 20]))]).astype(np.int32))
    requests = [SamplingRequest(prompt, (n,), random.randint(1, 4)) for n, prompt in enumerate(prompts)]
    model = tiny_model(("llama", "mistral")[seed % 2])
    monkeypatch.setattr(Cpu, "saturating_tokens", 40)
    assert_models_own(model, requests, sampler_of(policy_of(deepcopy(model)), new=20)(requests))


def test_the_kv_cache_grows_with_the_replies_and_not_with_their_limit(capacities):
    requests = [SamplingRequest(TEXT[n : n + 30], (n,), 2, most_tokens=100) for n in range(4)]
    sampler_of(policy_of(tiny_model()), stops=[], new=4096)(requests)
    assert 4 * 200 < max(capacities) <= 1.5 * 4 * (30 + 200)


def test_replies_that_outgrow_the_memory_give_way_and_come_out_the_same(capacities, monkeypatch):
    policy, requests = policy_of(tiny_model()), [SamplingRequest(TEXT[n : n + 5], (n,), 2) for n in range(4)]
    expected = ids_of(sampler_of(policy, stops=[], new=70)(requests))
    unlimited = max(capacities)
    monkeypatch.setattr("tunefork._generation.sampling.kv_budget._FIRST_GUESS", 4)
    sampler = sampler_of(policy, stops=[], new=70)
    monkeypatch.setattr(KvBudget, "_room", sampler._kv_budget._bytes(20 * PAGE, 8) / 0.6)
    capacities.clear()
    assert ids_of(sampler(requests)) == expected
    assert max(capacities) < 0.8 * unlimited


@pytest.mark.parametrize("family", ["lfm2", "qwen3_5", "granitemoehybrid", "falcon_h1", "gemma2"])
@pytest.mark.sampled(every=2)
def test_a_hybrid_computes_a_long_prefix_once(family, device, monkeypatch):
    model, requests, own = family_model(family), under_one_prefix(90, 6), choose_device(str(device)).value
    monkeypatch.setattr(type(own), "saturating_tokens", 640)
    policy = policy_of(deepcopy(model), own)
    policy.patches.use([])
    sampler = sampler_of(policy, new=4)
    forwards = tokens_in_forwards(policy)
    assert_models_own(model, requests, sampler(requests))
    assert forwards[0] == 90
    assert sum(forwards) < 2 * 90


class WithoutWindows(GatheredAttention):
    def __call__(self, query, keys, values, scale, window):
        return super().__call__(query, keys, values, scale, None)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_cpu_decodes_with_its_native_kernel(precision):
    if reason := Cpu().lacks(Capability.NATIVE_KERNELS):
        pytest.skip(reason)
    assert sampler_of(policy_of(tiny_model(), precision=precision))._cache.kernel is NativePagedAttention


def test_a_wrong_decoding_kernel_gives_way_to_the_reference(monkeypatch):
    monkeypatch.setattr(decoding, "paged_candidate", lambda *_: Candidate("planted", f"{__name__}:WithoutWindows"))
    plan = decoding_plan(policy_of(tiny_model()))
    assert (plan.is_shared.value, plan.kernel) == (True, GatheredAttention)
    assert "The planted decoding kernel is out: it differs from its formula" in plan.is_shared.reason
