"""The sampler against transformers' `generate` and the model's own probabilities."""

import copy
import math

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model
from sampling import (
    NEW,
    REQUESTS,
    STOPS,
    TEXT,
    assert_own_logprobs,
    decoding_plan,
    ids_of,
    next_logprobs,
    policy_of,
    sampler_of,
    tokens_in_forwards,
    with_lora,
)
from spies import DECODING, FOLDING, HEAD, LAYER, PADDED_DECODING, paths_of
from tiny import FAMILIES, VOCABULARY, tiny_model

from tunefork import RefusedError, RunFailedError
from tunefork._devices import Cpu, choose_device
from tunefork._distributed.parallel import Parallel
from tunefork._distributed.ranks import ALONE, Ranks
from tunefork._generation.sampling import Sampler, SamplingRequest
from tunefork._generation.sampling.batching import own_share
from tunefork._generation.sampling.gumbel import draw, seed_of
from tunefork._generation.sampling.paged_decoders import FastDecoder
from tunefork._kernels.attention.paged import GatheredAttention

both_decoders = pytest.mark.parametrize("plain", [False, True], ids=["fast", "plain"])


def decoding_of(family):
    return PADDED_DECODING if FOLDING in paths_of(family) else DECODING


def generated(model, prompt, stops):
    ids = torch.tensor(prompt, dtype=torch.long)[None]
    options = {"do_sample": False, "max_new_tokens": NEW, "eos_token_id": stops, "pad_token_id": 2}
    return model.generate(input_ids=ids, attention_mask=torch.ones_like(ids), **options)[0, len(prompt) :].tolist()


def assert_frequencies(tokens, probabilities):
    """Pearson's test at the 0.1% level, with the rare tokens pooled."""
    expected = probabilities * len(tokens)
    bins = np.where(expected >= 5, np.arange(len(expected)), expected.argmax())
    expected, found = np.bincount(bins, expected), np.bincount(bins[tokens], minlength=bins.max() + 1)
    expected, found = expected[expected > 0], found[expected > 0]
    assert len(expected) > 10
    statistic = ((found - expected) ** 2 / expected).sum()
    assert torch.special.gammaincc(torch.tensor((len(expected) - 1) / 2), torch.tensor(statistic / 2)) > 1e-3


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize("adapt", [with_lora, lambda model: model], ids=["lora", "full"])
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.sampled(every=3)
def test_greedy_equals_generate(family, adapt, device, ran):
    model = adapt(tiny_model(family))
    stops = STOPS[::3]
    expected = [[generated(model, request.prompt, stops)] * request.count for request in REQUESTS]
    policy = policy_of(model, choose_device(str(device)).value)

    def state():
        forwards = [vars(module).get("forward") for module in model.modules()]
        return policy.fast_paths, model.config._attn_implementation, forwards

    before = state()
    for plain in (False, True):
        sampler = sampler_of(policy, plain, stops, temperature=0)
        ran.clear()
        assert ids_of(sampler(REQUESTS)) == expected
        assert (decoding_of(family) in ran) == (not plain)
        if DECODING in ran:
            assert set(ran) == paths_of(family, adapt is with_lora) - {HEAD} | {DECODING}
        assert state() == before


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "qwen3_moe", "lfm2"])
@pytest.mark.slow
def test_sampled_logprobs_are_the_models_own_on_both_decoders_and_any_device(family, device, ran):
    model = tiny_model(family)
    policy = policy_of(copy.deepcopy(model), choose_device(str(device)).value)
    sampler = sampler_of(policy, temperature=0.7)
    ran.clear()
    groups = sampler(REQUESTS)
    assert decoding_of(family) in ran
    assert_own_logprobs(model, groups, 0.7)
    assert ids_of(groups) == ids_of(sampler_of(policy_of(model), plain=True, temperature=0.7)(REQUESTS))
    completions = [each for group in groups for each in group]
    assert len({len(each.ids) for each in completions}) > 3
    for each in completions:
        assert not set(each.ids[:-1]) & set(STOPS)
        assert each.has_stopped == (each.ids[-1] in STOPS)
        assert each.has_stopped or len(each.ids) == NEW


@both_decoders
def test_half_precision_stays_near_the_models_own_logprobs(plain, device, ran):
    model = with_lora(tiny_model())
    policy = policy_of(copy.deepcopy(model), choose_device(str(device)).value, "bf16")
    sampler = sampler_of(policy, plain)
    ran.clear()
    assert_own_logprobs(model, sampler(REQUESTS), 1.0, tolerance=0.15)
    assert (DECODING in ran) == (LAYER in ran) == (not plain)


def test_long_rope_is_right_below_across_and_above_its_threshold(ran):
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 4, "long_factor": [4.0] * 4}
    model = tiny_model("phi3", original_max_position_embeddings=12, rope_parameters=rope)
    sampler = sampler_of(policy_of(copy.deepcopy(model)), stops=[])
    ran.clear()
    groups = sampler(REQUESTS)
    assert DECODING in ran
    for request, (each, *_) in zip(REQUESTS, groups, strict=True):
        expected = [next_logprobs(model, [*request.prompt, *each.ids[:at]])[-1, each.ids[at]] for at in range(NEW)]
        assert each.logprobs == pytest.approx(expected, abs=2e-5)


@pytest.mark.slow
def test_frequencies_at_the_first_two_positions_are_the_models():
    model, prompt, temperature = tiny_model(), TEXT[:5], 0.6
    first = np.exp(next_logprobs(model, prompt, temperature)[-1])
    with torch.no_grad():
        pairs = torch.tensor([[*prompt, token] for token in range(VOCABULARY)], dtype=torch.long)
        second = (model(input_ids=pairs).logits[:, -1] / temperature).softmax(dim=1).numpy()
    sampler = sampler_of(policy_of(model), stops=[], new=2, temperature=temperature)
    ids = np.concatenate(ids_of(sampler([SamplingRequest(prompt, (0, step), 1000) for step in range(6)])))
    assert_frequencies(ids[:, 0], first)
    assert_frequencies(ids[:, 1], first @ second)


def test_noise_is_independent_between_positions_and_between_samples():
    logits = torch.linspace(0, 1.5, 11).expand(20_000, -1)
    seeds = torch.tensor([seed_of((3, 1), sample) for sample in range(len(logits))])
    first, second = (draw(logits, 1.0, seeds, position)[0].numpy() for position in (0, 1))
    joint = np.outer(*[logits[0].softmax(0).numpy()] * 2).ravel()
    assert_frequencies(first * 11 + second, joint)
    assert_frequencies(first[::2] * 11 + first[1::2], joint)


def test_logprobs_are_at_the_temperature():
    seeds = torch.tensor([seed_of((0,), sample) for sample in range(30)])
    tokens, logprobs = draw(torch.tensor([[0, math.log(2)]]).expand(30, -1), 0.5, seeds, 0)
    assert logprobs[tokens == 1].unique().tolist() == pytest.approx([-0.2231], abs=1e-4)
    assert logprobs[tokens == 0].unique().tolist() == pytest.approx([math.log(0.2)], abs=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    "limit", [("saturating_tokens", 8), ("saturating_tokens", 40), ("free_memory", lambda _: 10**5)]
)
def test_completions_do_not_depend_on_decode_batches_or_order(limit, monkeypatch):
    policy = policy_of(tiny_model())
    forwards = tokens_in_forwards(policy)
    expected, in_one_batch = ids_of(sampler_of(policy)(REQUESTS)), len(forwards)
    assert len({tuple(ids) for group in expected for ids in group}) == sum(request.count for request in REQUESTS)
    monkeypatch.setattr(Cpu, *limit)
    assert ids_of(sampler_of(policy)(REQUESTS[::-1]))[::-1] == expected
    assert len(forwards) > 2 * in_one_batch


def test_prompts_read_in_several_micro_batches_give_the_same_completions(monkeypatch):
    policy = policy_of(tiny_model("mistral"))
    sampler = sampler_of(policy)
    expected = ids_of(sampler(REQUESTS))
    monkeypatch.setattr(Cpu, "saturating_tokens", 8)
    forwards = tokens_in_forwards(policy)
    assert ids_of(sampler(REQUESTS)) == expected
    assert forwards[:3] == [6, 6, 13]


def test_a_prefix_longer_than_a_pass_is_computed_once_for_many_prompts(monkeypatch):
    model = tiny_model()
    policy, prompts = policy_of(copy.deepcopy(model)), [np.append(TEXT[:30], [5 + n, 7]) for n in range(8)]
    sampler = sampler_of(policy, temperature=0)
    monkeypatch.setattr(Cpu, "saturating_tokens", 16)
    forwards = tokens_in_forwards(policy)
    found = sampler([SamplingRequest(prompt.astype(np.int32), (n,), 1) for n, prompt in enumerate(prompts)])
    assert [each.ids.tolist() for (each,) in found] == [generated(model, prompt, STOPS) for prompt in prompts]
    assert forwards[0] == 30 + 8 * 2


@pytest.mark.parametrize("size", [1, 2, 5, 16])
def test_ranks_share_the_samples_evenly(size):
    shares = [own_share(REQUESTS, Ranks(rank, size), {}) for rank in range(size)]
    taken = [(group.request, sample) for share in shares for group in share for sample in group.samples]
    assert taken == [(index, sample) for index, request in enumerate(REQUESTS) for sample in range(request.count)]
    assert np.ptp([sum(map(len, share)) for share in shares]) <= 1


@both_decoders
def test_each_prompt_is_computed_once_and_finished_rows_leave(plain, ran):
    policy = policy_of(tiny_model())
    sampler = sampler_of(policy, plain)
    forwards = tokens_in_forwards(policy)
    ran.clear()
    (group,) = sampler([SamplingRequest(TEXT[:13], (0,), 20)])
    assert (DECODING in ran) == (not plain)
    lengths = np.array([len(each.ids) for each in group])
    assert forwards == [13, *((lengths > step).sum() for step in range(1, lengths.max()))]


@both_decoders
def test_a_stream_tells_each_token_before_the_next_forward(plain):
    policy = policy_of(tiny_model())
    sampler = sampler_of(policy, plain, stops=[])
    ((expected,),) = ids_of(sampler([SamplingRequest(TEXT[:5], (7,), 1)]))
    forwards, told = tokens_in_forwards(policy), []
    completion = sampler.stream(SamplingRequest(TEXT[:5], (7,), 1), lambda token: told.append((len(forwards), token)))
    assert told == list(enumerate(expected, start=1))
    assert completion.ids.tolist() == expected


def test_running_out_of_memory_halves_the_decode_batch_until_one_row_is_too_many():
    policy = policy_of(tiny_model())
    sampler = sampler_of(policy)
    requests = [SamplingRequest(TEXT[:2], (0,), 12)]
    expected, most = ids_of(sampler(requests)), 4

    def allocate(_, ids):
        if ids[0].numel() > most:
            raise torch.OutOfMemoryError

    policy.language_model.get_input_embeddings().register_forward_pre_hook(allocate)
    assert ids_of(sampler(requests)) == expected
    most = 0
    with pytest.raises(RunFailedError, match=r"too little memory.*--max-new-tokens"):
        sampler(requests)


@pytest.mark.parametrize(("free", "asked", "emptied"), [(None, 1, 0), (10**10, 1, 0), (10**5, 3, 3)])
def test_the_devices_cache_is_emptied_only_where_memory_is_tight(free, asked, emptied, monkeypatch):
    calls = []
    monkeypatch.setattr(Cpu, "free_memory", lambda _: calls.append("ask") or free)
    monkeypatch.setattr(Cpu, "empty_cache", lambda _: calls.append("empty"))
    sampler = sampler_of(policy_of(tiny_model()), new=2)
    calls.clear()
    for _ in range(3):
        sampler(REQUESTS)
    assert (calls.count("ask"), calls.count("empty")) == (asked, emptied)


@pytest.mark.parametrize("temperature", [0, 1])
@pytest.mark.parametrize("damage", [math.nan, math.inf])
def test_logits_that_are_not_finite_end_the_run(damage, temperature):
    model = tiny_model("qwen2")
    sampler = sampler_of(policy_of(model), temperature=temperature)
    model.lm_head.weight.data[300, 0] = damage
    with pytest.raises(RunFailedError, match=r"not finite.*--lr"):
        sampler(REQUESTS)


def test_an_empty_prompt_is_refused_and_no_request_gets_nothing():
    sampler = sampler_of(policy_of(tiny_model()))
    assert sampler([]) == []
    with pytest.raises(RefusedError, match="no tokens"):
        sampler([SamplingRequest(TEXT[:0], (0,), 1)])


@pytest.mark.parametrize(
    ("mask", "reason"), [(lambda *_: None, "differ from the plain"), (lambda *_: torch.ones(99), "it fails on")]
)
def test_a_faulty_fast_decoder_gives_way_to_the_plain_one(mask, reason, monkeypatch):
    policy = policy_of(tiny_model())
    sampler = sampler_of(policy)
    expected = ids_of(sampler(REQUESTS))
    monkeypatch.setattr(GatheredAttention, "_mask", mask)
    plan = decoding_plan(policy)
    assert not plan.is_shared.value
    assert reason in plan.is_shared.reason
    sampler = Sampler(policy, Parallel(policy, ALONE), STOPS, NEW, 1.0, plan)
    assert ids_of(sampler(REQUESTS)) == expected


def test_the_check_sees_a_fault_in_a_new_adapters_arithmetic(monkeypatch):
    policy = policy_of(get_peft_model(tiny_model(), LoraConfig(r=4, target_modules="all-linear")).eval())
    start = FastDecoder.start

    def start_without_the_adapter(decoder):
        with policy.model.disable_adapter():
            return start(decoder)

    monkeypatch.setattr(FastDecoder, "start", start_without_the_adapter)
    assert "differ from the plain" in decoding_plan(policy).is_shared.reason
    assert not any(weight.any() for name, weight in policy.trainable().items() if "lora_B" in name)
