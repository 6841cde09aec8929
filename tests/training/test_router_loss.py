"""The load-balancing loss, against transformers' own on the whole step as one padded batch."""

import pytest
import torch
from families import save_family
from oracles import assert_same_training, column, saved_weights
from ranks import run_on_ranks
from tiny import save_tiny_model, uneven_pairs
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM

import tunefork

FULL = {"adapter": "none", "batch_size": 13, "steps": 2, "max_grad_norm": 0, "precision": "fp32"}


def with_transformers(model, records, weight):
    """The loss, the router's part of it, and the gradient's norm."""
    rows = tunefork.preview(model=model, data=records)
    ids, trained = (pad_sequence([torch.tensor(row[key]) for row in rows], True) for key in ("ids", "trained"))
    mask = pad_sequence([torch.ones(len(row["ids"]), dtype=int) for row in rows], True)
    loaded = AutoModelForCausalLM.from_pretrained(model).eval()
    output = loaded(input_ids=ids, attention_mask=mask, output_router_logits=True)
    losses = torch.nn.functional.cross_entropy(output.logits[:, :-1].transpose(1, 2), ids[:, 1:], reduction="none")
    (loss := losses[trained[:, 1:]].mean() + weight * output.aux_loss).backward()
    norm = torch.stack([each.grad.norm() for each in loaded.parameters() if each.grad is not None]).norm()
    return loss.item(), output.aux_loss.item(), norm.item()


@pytest.mark.parametrize("options", [{}, {"micro_tokens": 40, "recompute": True}, {"plain": True}], ids=str)
@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe", "gpt_oss", "qwen3_5_moe"])
@pytest.mark.sampled(every=2)
def test_the_loss_and_its_gradient_are_those_of_transformers(sft, records, tmp_path, family, options):
    model = (save_tiny_model if family == "qwen3_moe" else save_family)(tmp_path, family)
    run = sft(model=model, **FULL | {"steps": 1}, router_loss=2, **options)
    found = [column(run, name)[0] for name in ("loss", "router_loss", "grad_norm")]
    assert found == pytest.approx(with_transformers(model, records, 2), rel=1e-5)


@pytest.mark.slow
def test_the_models_own_weight_applies_only_where_routers_train(sft, records, tmp_path):
    model = save_tiny_model(tmp_path, "qwen3_moe", router_aux_loss_coef=0.02)
    assert column(sft(model=model, **FULL), "loss")[0] == pytest.approx(
        with_transformers(model, records, 0.02)[0], 1e-5
    )
    for options in ({"adapter": "lora"}, {"router_loss": 0}):
        assert "router_loss" not in sft(model=model, **FULL | options).metrics[0]


def test_a_weight_that_is_asked_for_applies_under_frozen_routers_or_is_refused(sft, records, tmp_path):
    model = save_tiny_model(tmp_path / "model", "qwen3_moe")
    run = sft(model=model, **FULL | {"adapter": "lora", "router_loss": 0.5})
    assert column(run, "loss")[0] == pytest.approx(with_transformers(model, records, 0.5)[0], 1e-5)
    with pytest.raises(tunefork.RefusedError, match="no routers"):
        sft(router_loss=0.5)


@pytest.mark.slow
@pytest.mark.sampled(every=2)
def test_it_is_equal_on_two_ranks_and_any_micro_batches(sft, records, device, tmp_path):
    job = {"model": save_family(tmp_path / "model", "mixtral"), "data": records, "lr": 1e-3, "router_loss": 1, **FULL}
    job |= {"batch_size": 12}  # So that the second step leaves a rank without work.
    cases = {"ddp": {}, "ddp-cut": {"micro_tokens": 40}, "fsdp-cut": {"micro_tokens": 60, "parallel": "fsdp"}}
    jobs = {name: job | own | {"device": device.type, "out": tmp_path / name} for name, own in cases.items()}
    alone, start = sft(**job), saved_weights(sft(**job | {"lr": 0}))
    for run in (*run_on_ranks(2, device.type, jobs, tmp_path)[0].values(), sft(**job, micro_tokens=30)):
        assert_same_training(run, alone, start)
        assert column(run, "router_loss") == pytest.approx(column(alone, "router_loss"), rel=1e-5)


@pytest.mark.parametrize("method", ["dpo", "kto", "reward", "grpo", "ppo", "distill"])
@pytest.mark.sampled(every=3)
def test_every_method_adds_it(method, llama, tmp_path):
    job = {"model": save_tiny_model(tmp_path / "model", "qwen3_moe"), "data": uneven_pairs(4), **FULL, "device": "cpu"}
    job |= {"reward": "pattern:a", "max_new_tokens": 3} if method in ("grpo", "ppo") else {}
    job |= {"teacher": llama, "on_policy": True, "max_new_tokens": 3} if method == "distill" else {}
    whole, cut = (getattr(tunefork, method)(**job, micro_tokens=n, out=tmp_path / str(n)) for n in (2000, 30))
    assert column(cut, "router_loss") == pytest.approx(column(whole, "router_loss"), rel=1e-5)
