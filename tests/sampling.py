"""Requests, samplers and checks that the tests of sampling share."""

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model
from tiny import VOCABULARY, WINDOW

from tunefork._checks.cache import CheckCache
from tunefork._checks.decoding import choose_decoding
from tunefork._devices import Cpu, Precision
from tunefork._distributed.parallel import Parallel
from tunefork._distributed.ranks import ALONE
from tunefork._generation.sampling import Sampler, SamplingRequest
from tunefork._generation.sampling.sampler import DecodingPlan
from tunefork._models.fast.patches import FastPath
from tunefork._models.moving import move_to
from tunefork._models.policy import Policy

TEXT = np.random.RandomState(0).randint(3, VOCABULARY, 200).astype(np.int32)
# One token; a shared prefix; two of one length; and both sides of the sliding window.
PROMPTS = [TEXT[:13], TEXT[50:51], np.concatenate([TEXT[:4], TEXT[60:62]]), TEXT[70:76]]
REQUESTS = [SamplingRequest(prompt, (0, 1, index), (4, 3, 1, 4)[index]) for index, prompt in enumerate(PROMPTS)]
# So many that completions end at all lengths.
STOPS = list(range(0, VOCABULARY, 7))
NEW = WINDOW + 4


def with_lora(model):
    model = get_peft_model(model, LoraConfig(r=4, lora_alpha=8, target_modules="all-linear"))
    for name, weight in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(weight, std=0.1)
    return model.eval()


def policy_of(model, device=None, precision="fp32"):
    device = device or Cpu()
    move_to(model, device)
    policy = Policy(model, device, Precision(precision))
    has_no_forest = model.config.model_type in ("gemma2", "lfm2")
    policy.patches.use(set(FastPath) - {FastPath.FOREST} if has_no_forest else FastPath)
    return policy


def decoding_plan(policy, new=NEW, runs_tools=False, text=TEXT):
    return choose_decoding(policy, Parallel(policy, ALONE), text, CheckCache(None), new, runs_tools)


def sampler_of(policy, plain=False, stops=STOPS, new=NEW, temperature=1.0, runs_tools=False):
    plan = DecodingPlan.reference("plain") if plain else decoding_plan(policy, new, runs_tools)
    assert plan.is_shared.value == (not plain), plan.is_shared.reason
    assert not runs_tools or plan.keeps_turns.value
    return Sampler(policy, Parallel(policy, ALONE), stops, new, temperature, plan)


def ids_of(groups):
    return [[completion.ids.tolist() for completion in group] for group in groups]


@torch.no_grad()
def next_logprobs(model, ids, temperature=1.0):
    """After each token."""
    logits = model(input_ids=torch.tensor(np.array(ids), dtype=torch.long)[None], use_cache=False).logits[0]
    return (logits / temperature).log_softmax(dim=1).numpy()


def assert_own_logprobs(model, groups, temperature, tolerance=2e-5):
    for request, group in zip(REQUESTS, groups, strict=True):
        assert len(group) == request.count
        for each in group:
            expected = next_logprobs(model, [*request.prompt, *each.ids[:-1]], temperature)[len(request.prompt) - 1 :]
            assert each.logprobs == pytest.approx(expected[np.arange(len(each.ids)), each.ids], abs=tolerance)


def tokens_in_forwards(policy):
    counts = []
    policy.language_model.get_input_embeddings().register_forward_pre_hook(lambda _, ids: counts.append(ids[0].numel()))
    return counts
