"""Whole runs, against a loop written with torch, transformers and peft alone."""

import json
import math

import pytest
import torch
from oracles import assert_same_training, column, eager_logprobs, flat, relative_gap, saved_weights
from peft import PeftConfig, PeftModel, get_peft_model_state_dict
from spies import ALL_OF_A_FORWARD, CHECKPOINTING, paths_of
from table_of_losses import train_table_of_losses
from tiny import FAMILIES, save_tiny_model, uneven_records, write_jsonl
from transformers import AutoModelForCausalLM, AutoTokenizer, get_scheduler

import tunefork
from tunefork._config import TrainSettings
from tunefork._devices import Cpu
from tunefork._kernels.head import ChunkedHead
from tunefork._models.policy import Policy
from tunefork._training.loop import Loop
from tunefork._training.optimizer import Counters, Optimizer
from tunefork._training.schedule import Schedule


def load(run, **options):
    if run.config["adapter"] == "none":
        return AutoModelForCausalLM.from_pretrained(run.model_path, attn_implementation="eager").eval()
    base = AutoModelForCausalLM.from_pretrained(
        PeftConfig.from_pretrained(run.model_path).base_model_name_or_path, attn_implementation="eager"
    )
    return PeftModel.from_pretrained(base, run.model_path, torch_device="cpu", **options).eval()


def mean_loss(model, rows):
    return -torch.cat([eager_logprobs(model, row["ids"], row["trained"]) for row in rows]).mean()


@pytest.mark.parametrize("schedule", ["cosine", "linear", "constant"])
@pytest.mark.parametrize("adapter", ["lora", "none"])
@pytest.mark.slow
@pytest.mark.sampled(every=2)
def test_a_run_equals_a_plain_loop(sft, llama, records, adapter, schedule, device, ran):
    start = sft(adapter=adapter, lr=0, steps=1)
    settings = {"batch_size": 5, "epochs": 2, "warmup": 2, "weight_decay": 0.5, "max_grad_norm": 0.7}
    run = sft(adapter=adapter, schedule=schedule, shuffle=False, micro_tokens=60, device=str(device), **settings)
    assert set(ran) == ALL_OF_A_FORWARD

    model = load(start, is_trainable=True) if adapter == "lora" else load(start)
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    groups = [{"params": [weight], "weight_decay": 0.5 * (weight.ndim > 1)} for weight in weights]
    optimizer = torch.optim.AdamW(groups, lr=1e-3)
    scheduler = get_scheduler(schedule.replace("constant", "constant_with_warmup"), optimizer, 2, 6)
    rows = tunefork.preview(model=llama, data=records)
    for line, first in zip(run.metrics, [0, 5, 10] * 2, strict=True):
        loss = mean_loss(model, rows[first : first + 5])
        loss.backward()
        assert line["loss"] == pytest.approx(loss.item(), rel=1e-5)
        assert line["grad_norm"] == pytest.approx(torch.nn.utils.clip_grad_norm_(weights, 0.7).item(), rel=1e-4)
        assert line["lr"] == pytest.approx(scheduler.get_last_lr()[0])
        assert line["tokens"] == sum(len(row["ids"]) for row in rows[first : first + 5])
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()

    expected = get_peft_model_state_dict(model) if adapter == "lora" else dict(model.named_parameters())
    origin = flat(saved_weights(start))
    assert relative_gap(flat(saved_weights(run)) - origin, flat(expected) - origin) < 1e-3


@pytest.mark.slow
@pytest.mark.parametrize("change", [{"micro_tokens": 1}, {"plain": True}, {"recompute": True}], ids=str)
def test_hardware_options_do_not_change_the_run(sft, change, device, ran):
    run = sft(epochs=2, device=str(device), **change)
    assert set(ran) - {CHECKPOINTING} == (set() if "plain" in change else ALL_OF_A_FORWARD)
    assert (CHECKPOINTING in ran) == ("recompute" in change)
    assert_same_training(run, sft(epochs=2), saved_weights(sft(lr=0, steps=1)))


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.sampled(every=3)
def test_every_family_trains_and_its_adapter_loads_with_peft_alone(sft, records, tmp_path, family, device, ran):
    model = save_tiny_model(tmp_path, family)
    run = sft(device=str(device), model=model, eval_data=records, steps=3, lr=3e-3)
    assert set(ran) == paths_of(family, has_lora=True)
    before, after = column(run, "loss", "eval")
    rows = tunefork.preview(model=model, data=records)
    assert after == pytest.approx(mean_loss(load(run), rows).item(), rel=1e-5)
    assert after < before
    assert run.info["choices"]["prefix_forest"]["value"]


@pytest.mark.slow
def test_the_seed_decides_the_run_and_the_precision_leaves_the_first_weights_alone(sft):
    assert torch.equal(flat(saved_weights(sft(seed=1))), flat(saved_weights(sft(seed=1))))
    assert column(sft(seed=1), "tokens") != column(sft(seed=2), "tokens")
    first = [flat(saved_weights(sft(lr=0, steps=1, precision=precision))) for precision in ("fp32", "bf16")]
    assert torch.equal(*first)


def test_each_epoch_takes_every_record_once_in_a_new_order():
    schedule = Schedule(TrainSettings(model="m", data="d", batch_size=5, epochs=2), 13)
    first, second = ([row for step in steps for row in schedule.rows(step)] for steps in ([1, 2, 3], [4, 5, 6]))
    assert schedule.steps == 6
    assert sorted(first) == sorted(second) == list(range(13))
    assert first != second


@pytest.mark.slow
def test_evaluation_runs_first_last_and_between_and_changes_nothing(sft, tmp_path):
    held_out = write_jsonl(tmp_path / "held_out.jsonl", uneven_records(70))
    run = sft(steps=5, eval_data=held_out, eval_every=2)
    assert column(run, "step", "eval") == [0, 2, 4, 5]
    assert column(run, "loss") == column(sft(steps=5), "loss")
    rows = tunefork.preview(model=run, data=held_out)
    assert column(run, "loss", "eval")[-1] == pytest.approx(mean_loss(load(run), rows).item(), rel=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("adapter", ["lora", "none"])
@pytest.mark.parametrize("earlier_adapter", ["lora", "none"])
def test_a_run_can_start_from_an_earlier_one(sft, records, earlier_adapter, adapter):
    earlier = sft(adapter=earlier_adapter, rank=4, eval_data=records)
    later = sft(model=earlier, adapter=adapter, eval_data=records)
    before, after = column(later, "loss", "eval")
    assert before == pytest.approx(column(earlier, "loss", "eval")[-1], rel=1e-5)
    assert after == pytest.approx(mean_loss(load(later), tunefork.preview(model=later, data=records)).item(), rel=1e-5)
    assert after < before


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("llama4_text", {"num_local_experts": 2, "intermediate_size_mlp": 48, "head_dim": 8}),
        ("mamba", {"state_size": 4}),
    ],
)
def test_lora_leaves_out_the_layers_that_cannot_take_it(sft, records, tmp_path, family, changes):
    before, after = column(sft(model=save_tiny_model(tmp_path, family, **changes), eval_data=records), "loss", "eval")
    assert after < before


@pytest.mark.parametrize("adapter", ["lora", "none"])
def test_the_trained_stop_token_is_saved_beside_a_published_generation_config(sft, tmp_path, adapter):
    save_tiny_model(tmp_path)
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": 0, "temperature": 0.6}')
    saved = json.loads((sft(model=tmp_path, adapter=adapter).model_path / "generation_config.json").read_text())
    assert saved == {"eos_token_id": [0, 2], "temperature": 0.6}


def test_a_model_that_overflows_fp16_is_refused_before_training(sft, tmp_path):
    model = AutoModelForCausalLM.from_pretrained(save_tiny_model(tmp_path))
    model.model.layers[0].mlp.down_proj.weight.data *= 1e5
    model.save_pretrained(tmp_path)
    with pytest.raises(tunefork.RefusedError, match="not finite in fp16"):
        sft(model=tmp_path, precision="fp16", plain=True)


def test_micro_batches_are_weighted_by_their_targets():
    assert train_table_of_losses() == (1.75, 1.75)


def test_a_short_last_step_is_not_scaled_down(sft, tmp_path):
    data = write_jsonl(tmp_path / "same.jsonl", uneven_records(2)[1:] * 5)
    run = sft(data=data, batch_size=2, micro_tokens=1, lr=0)
    for key in ("loss", "grad_norm"):
        assert column(run, key) == pytest.approx([column(run, key)[0]] * 3, rel=1e-5)


def test_the_model_learns_to_stop_though_padding_is_its_stop_token(sft, tmp_path):
    data = write_jsonl(tmp_path / "one.jsonl", [{"prompt": "Colour?", "completion": "red"}])
    run = sft(data=data, adapter="none", steps=40, lr=1e-2)
    tokenizer = AutoTokenizer.from_pretrained(run.model_path)
    assert tokenizer.pad_token_id == tokenizer.eos_token_id
    question = [{"role": "user", "content": "Colour?"}]
    prompt = tokenizer.apply_chat_template(question, add_generation_prompt=True, return_tensors="pt")
    answer = load(run).generate(**prompt, max_new_tokens=20)[0, prompt["input_ids"].shape[1] :]
    assert tokenizer.decode(answer) == "red<|im_end|>"


def test_a_record_with_no_target_left_is_counted_and_the_loss_stays_finite(sft, tmp_path, capsys):
    data = write_jsonl(tmp_path / "long.jsonl", [{"prompt": "q " * 40, "completion": "a"}, *uneven_records(1)])
    run = sft(data=data, eval_data=data, max_length=32)
    assert run.info["data"]["dropped"] == run.info["eval_data"]["dropped"] == 1
    assert "1 record dropped" in capsys.readouterr().err
    assert all(map(math.isfinite, column(run, "loss", "eval")))


@pytest.mark.slow
@pytest.mark.parametrize("adapter", ["lora", "none"])
@pytest.mark.parametrize(
    ("precision", "tolerance"),
    [
        pytest.param("fp16", 2e-3, marks=pytest.mark.needs("fp16")),
        pytest.param("bf16", 2e-2, marks=pytest.mark.needs("bf16")),
    ],
)
def test_half_precision_trains_fp32_weights(sft, adapter, precision, tolerance, device, ran):
    exact, run = sft(adapter=adapter, epochs=2), sft(device=str(device), adapter=adapter, precision=precision, epochs=2)
    assert set(ran) == ALL_OF_A_FORWARD
    assert {weight.dtype for weight in saved_weights(run).values()} == {torch.float32}
    assert column(run, "loss") != column(exact, "loss")
    assert column(run, "loss") == pytest.approx(column(exact, "loss"), rel=tolerance)
    assert column(run, "grad_norm") == pytest.approx(column(exact, "grad_norm"), rel=5 * tolerance)
    assert all(run.info["choices"][path]["value"] for path in ("chunked_head", "fused_layers", "prefix_forest"))


@pytest.mark.slow
@pytest.mark.needs("fp16")
def test_an_fp16_overflow_redoes_the_step_with_a_lower_scale(sft, monkeypatch, device):
    monkeypatch.setattr("tunefork._training.optimizer.Counters", lambda: Counters(loss_scale=2.0**40))
    assert column(sft(precision="fp16", device=str(device)), "loss") == pytest.approx(column(sft(), "loss"), rel=2e-3)


@pytest.fixture
def poison(monkeypatch):
    """Makes the gradients of the given steps NaN, and gives the weights as they were before each step."""

    def at(steps):
        step, forward, before = Loop._step, Policy.forward, []

        def watched_step(loop, number):
            before.append(flat(loop.runner.budget.policy.trainable()))
            return step(loop, number)

        def poisoned_forward(policy, sequences):
            logprobs = forward(policy, sequences)
            if len(before) in steps:
                logprobs.register_hook(lambda grad: grad * math.nan)
            return logprobs

        monkeypatch.setattr(Loop, "_step", watched_step)
        monkeypatch.setattr(Policy, "forward", poisoned_forward)
        return before

    return at


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_nan_gradient_changes_no_weight_and_is_reported(sft, poison, capsys, precision, device):
    before = poison({2, 3, 5})
    run = sft(steps=6, weight_decay=0.1, precision=precision, device=str(device))
    assert [torch.equal(before[step - 1], before[step]) for step in range(1, 6)] == [False, True, True, False, True]
    assert [line["step"] for line in run.metrics if line.get("skipped") and line["grad_norm"] is None] == [2, 3, 5]
    assert "Step 2 changed no weight" in capsys.readouterr().err
    assert flat(saved_weights(run)).isfinite().all()
    assert run.info["status"] == "finished"


def test_several_nan_steps_in_a_row_fail_the_run(sft, poison, tmp_path):
    poison({2, 3, 4})
    with pytest.raises(tunefork.RunFailedError, match="3 steps in a row") as failure:
        sft(steps=9, out=tmp_path)
    assert failure.value.exit_status == 1
    assert json.loads((tmp_path / "run.json").read_text())["status"] == "failed"
    assert "NaN" not in (tmp_path / "metrics.jsonl").read_text()
    assert not (tmp_path / "model").exists()


def test_memory_decides_the_budget_first_and_recomputation_only_then(sft, monkeypatch):
    monkeypatch.setattr(ChunkedHead, "rows_at_once", lambda *_: 3)
    seen = []
    for free in (10**9, 3_000_000, 500_000):
        monkeypatch.setattr(Cpu, "free_memory", lambda _, free=free: free)
        choices = sft(steps=1).info["choices"]
        seen.append((choices["micro_tokens"]["value"] < Cpu.saturating_tokens, choices["recompute"]["value"]))
    assert seen == [(False, False), (True, False), (True, True)]


def test_running_out_of_memory_is_explained(sft, monkeypatch):
    monkeypatch.setattr(Optimizer, "step", lambda *_: torch.empty(2**60, dtype=torch.uint8))
    with pytest.raises(tunefork.RunFailedError, match=r"out of memory.*--dry-run"):
        sft()
