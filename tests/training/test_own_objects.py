"""Users' own models, configs, tables, losses, optimizers and callbacks, against plain peft loops."""

import inspect
import json
import time

import pandas
import pyarrow
import pytest
import torch
from oracles import assert_same_training, column, saved_weights, stopping_after
from peft import LoraConfig, PeftModel, get_peft_model
from tiny import save_tiny_model, tiny_model, tiny_tokenizer, uneven_pairs, uneven_records
from transformers import AutoModelForCausalLM, get_scheduler

import tunefork
from tunefork._config.reading import read_settings
from tunefork._objectives.dpo import DpoSettings
from tunefork._runs.folder import open_config
from tunefork._training.optimizer import LoraDropout

CPU = {"device": "cpu", "precision": "fp32"}
LEARNING = {"steps": 3, "batch_size": 13, "schedule": "constant", "warmup": 0, "max_grad_norm": 0}


def focal(logprobs):
    return -((1 - logprobs.exp()) ** 2) * logprobs


def momentum(parameters, lr):
    return torch.optim.SGD(parameters, lr, momentum=0.9)


def peft_loop(llama, records, start, loss, optimizer):
    """From the adapter of the run `start`. Gives the losses and the model."""
    model = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(llama), start.model_path, is_trainable=True)
    optimizer, losses = optimizer([each for each in model.parameters() if each.requires_grad]), []
    for _ in range(3):
        parts = []
        for line in tunefork.preview(model=llama, data=records):
            ids, trained = torch.tensor(line["ids"]), torch.tensor(line["trained"])
            parts.append(model(ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])[trained[1:], 0])
        mean = loss(torch.cat(parts)).mean()
        optimizer.zero_grad()
        mean.backward()
        optimizer.step()
        losses.append(mean.item())
    return losses, model


def is_identical(one, other):
    ours, theirs = saved_weights(one), saved_weights(other)
    return all(ours[name].equal(theirs[name]) for name in ours)


@pytest.mark.parametrize(
    ("options", "loss", "optimizer"),
    [
        ({"loss": focal, "optimizer": momentum, "lr": 0.1}, focal, lambda weights: momentum(weights, 0.1)),
        (
            {"loss": "dft", "adam_beta1": 0.5, "adam_beta2": 0.8, "adam_epsilon": 1e-3, "lr": 0.01},
            lambda logprobs: -logprobs * logprobs.exp().detach(),
            lambda weights: torch.optim.AdamW(weights, 0.01, (0.5, 0.8), 1e-3, weight_decay=0),
        ),
    ],
)
def test_a_loss_with_an_optimizer_equals_a_plain_peft_loop(sft, llama, records, ran, options, loss, optimizer):
    expected, _ = peft_loop(llama, records, sft(lr=0, steps=1), loss, optimizer)
    run = sft(**LEARNING, **options)
    assert (column(run, "loss"), bool(ran)) == (pytest.approx(expected, rel=1e-5), True)


@pytest.mark.parametrize("whole", [["lm_head"], ["embed_tokens", "norm"], ["layers.0.mlp"]])
def test_a_lora_config_with_patterns_and_whole_modules_trains_as_in_peft(sft, llama, records, whole, tmp_path):
    patterns = {"rank_pattern": {"v_proj": 2}, "alpha_pattern": {"layers.1.self_attn.q_proj": 30}}
    config = LoraConfig(r=4, modules_to_save=whole, **patterns)
    start = sft(adapter=config, lr=0, steps=1)
    expected, model = peft_loop(llama, records, start, torch.neg, lambda weights: momentum(weights, 0.05))
    run = sft(adapter=config, optimizer=momentum, lr=0.05, **LEARNING)
    assert column(run, "loss") == pytest.approx(expected, rel=1e-5)
    assert [run.info["choices"][name]["value"] for name in ("prefix_forest", "chunked_head", "fused_layer_count")] == [
        True,
        True,
        2,
    ]
    ids = torch.arange(5, 25)[None]
    tunefork.export(run, out=tmp_path / "out", device="cpu")
    for loaded in (run.load_model(**CPU), AutoModelForCausalLM.from_pretrained(tmp_path / "out")):
        assert torch.allclose(loaded(ids).logits, model(ids).logits, atol=1e-4)
    assert tunefork.eval(run, data=records, **CPU)["model"]["loss"] < expected[0]


@pytest.mark.usefixtures("warm_ranks")
@pytest.mark.parametrize(
    "options", [{"precision": "bf16"}, pytest.param({"nproc": 2, "parallel": "fsdp"}, marks=pytest.mark.slow)]
)
def test_whole_modules_and_dropout_work_in_bf16_and_under_fsdp(sft, options):
    adapter = {"modules_to_save": "lm_head,norm", "lora_dropout": 0.3, "lr": 0.01, **LEARNING}
    run = sft(**adapter, **options)
    assert {weight.dtype for weight in saved_weights(run).values()} == {torch.float32}
    assert column(run, "loss") == pytest.approx(
        column(sft(**adapter), "loss"), rel=1e-5 if "nproc" in options else 0.03
    )


def test_a_whole_head_beside_token_rows_loads_and_trains_on_in_fp32(sft, records, llama):
    first = sft(modules_to_save="lm_head,norm", train_tokens="<|im_start|>", steps=2, lr=0.01)
    second = sft(model=first.path, precision="bf16", lr=1e-5, steps=2, warmup=0)
    before, after = saved_weights(first), saved_weights(second)
    assert [
        name for name in before if before[name].equal(after[name]) or not before[name].allclose(after[name], atol=1e-4)
    ] == []
    assert second.info["choices"]["chunked_head"]["value"]
    losses = [tunefork.eval(each, data=records, **CPU)["model"]["loss"] for each in (first, second)]
    assert losses[0] == pytest.approx(losses[1], rel=0.01)
    assert tunefork.reward(
        model=first.path, data=uneven_pairs(2), steps=1, out=first.path.with_name("rm"), **CPU
    ).metrics


def test_a_resume_does_not_take_another_function_of_the_same_name(sft, monkeypatch):
    first = sft(loss=lambda logprobs: -logprobs)
    monkeypatch.setattr("tunefork._config.functions._given", {})
    sft(loss=lambda logprobs: -100 * logprobs, steps=1)
    with pytest.raises(tunefork.RefusedError, match="another Python process"):
        tunefork.resume(first.path, epochs=2)


def test_a_loss_that_fails_in_its_backward_pass_is_named(sft):
    with pytest.raises(tunefork.RunFailedError, match=r"The loss lambda failed: RuntimeError.*tunefork resume"):
        sft(loss=lambda logprobs: logprobs.exp().clamp_(max=0.9))


def test_a_method_that_samples_refuses_dropout(llama, records):
    with pytest.raises(tunefork.RefusedError, match="the one that sampled"):
        tunefork.grpo(model=llama, data=records, reward="exact", adapter=LoraConfig(lora_dropout=0.1))


@pytest.mark.parametrize("field", [{"bias": "all"}, {"init_lora_weights": "pissa"}, {"layers_to_transform": [0]}])
def test_a_field_that_cannot_be_honoured_is_refused_by_name(sft, field):
    with pytest.raises(tunefork.RefusedError, match=f"LoraConfig's {next(iter(field))}"):
        sft(adapter=LoraConfig(target_modules=["q_proj"], **field))


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
@pytest.mark.parametrize("is_changed", [False, True])
@pytest.mark.sampled(every=3)
def test_a_loaded_model_trains_as_its_folder_does_and_is_left_alone(sft, tmp_path, family, is_changed):
    folder = save_tiny_model(tmp_path / "base", family)
    model = AutoModelForCausalLM.from_pretrained(folder)
    if is_changed:
        model.model.norm.weight.data *= 2
        model.save_pretrained(folder := save_tiny_model(tmp_path / "changed", family))
    before = {name: each.clone() for name, each in model.state_dict().items()}
    run = sft(model=model, tokenizer=tiny_tokenizer(), steps=2)
    assert (is_identical(run, sft(model=folder, steps=2)), run.config["model"] == str(folder)) == (True, not is_changed)
    assert [name for name, each in model.state_dict().items() if not each.equal(before[name])] == []


@pytest.mark.parametrize(
    "change",
    [
        lambda mlp: setattr(mlp, "act_fn", torch.nn.ReLU()),
        lambda mlp: mlp.register_forward_hook(lambda _, __, output: output * 2),
    ],
    ids=["module", "hook"],
)
def test_a_loaded_model_whose_change_cannot_be_saved_is_refused(sft, llama, change):
    model = AutoModelForCausalLM.from_pretrained(llama)
    change(model.model.layers[0].mlp)
    with pytest.raises(tunefork.RefusedError, match="computes something that its saved files do not"):
        sft(model=model, tokenizer=tiny_tokenizer())


def test_a_replaced_module_is_refused_where_half_precision_would_hide_it(sft):
    model = tiny_model(num_hidden_layers=12).bfloat16()
    model.model.layers[-1].mlp.act_fn = torch.nn.ReLU()
    with pytest.raises(tunefork.RefusedError, match=r"layers\.11\.mlp\.act_fn is a ReLU"):
        sft(model=model, tokenizer=tiny_tokenizer())


def test_a_loaded_peft_model_goes_on_training_its_adapter(sft, llama):
    model = get_peft_model(
        AutoModelForCausalLM.from_pretrained(llama), LoraConfig(r=3, lora_dropout=0.1, modules_to_save=["lm_head"])
    )
    config = sft(model=model, steps=1).config
    assert (config["rank"], config["lora_dropout"]) == (3, 0.1)
    with pytest.raises(tunefork.RefusedError, match="tokenizer="):
        sft(model=tiny_model())


def test_tables_are_read_as_their_rows(llama):
    rows = [record | {"system": "Be red." if number else None} for number, record in enumerate(uneven_records(3))]
    frame = pandas.DataFrame(rows).assign(when=pandas.Timestamp("2026-01-01"))
    expected = tunefork.preview(model=llama, data=rows)
    for table in (frame, pyarrow.Table.from_pylist(rows), [frame[:1], frame[1:]]):
        assert tunefork.preview(model=llama, data=table) == expected


def test_a_frame_from_arrow_loses_the_padding_of_its_nested_records(llama):
    calls = ([{"name": "f", "arguments": {key: "x"}}] for key in "ab")
    rows = [
        {"messages": [{"role": "user", "content": "Go"}, {"role": "assistant", "content": "", "tool_calls": each}]}
        for each in calls
    ]
    assert tunefork.preview(model=llama, data=pyarrow.Table.from_pylist(rows).to_pandas()) == tunefork.preview(
        model=llama, data=rows
    )


def test_a_callback_gets_every_line_and_can_end_the_run(sft):
    seen = []
    run = sft(steps=9, eval_share=0.3, callbacks=[seen.append, lambda line: "stop" if line["step"] == 2 else None])
    assert (seen, run.info["status"], run.info["model_step"]) == (run.metrics, "finished", 2)
    assert column(run, "step", "eval") == [0, 2]


@pytest.mark.parametrize("option", ["loss", "optimizer", "callbacks"])
def test_an_exception_saves_first_and_a_resume_needs_the_object_again(sft, tmp_path, option, monkeypatch):
    def own(fails_at):
        calls = []

        def call(result):
            calls.append(1)
            return result if len(calls) != fails_at else 1 / 0

        def optimizer(parameters, lr):
            made = momentum(parameters, lr)
            made.register_step_pre_hook(lambda *_: call(None))
            return made

        return {
            option: {"loss": lambda x: call(focal(x)), "optimizer": optimizer, "callbacks": lambda _: call(None)}[
                option
            ]
        }

    with pytest.raises(tunefork.RunFailedError, match=r"(?s)ZeroDivisionError.*test_own_objects.*tunefork resume"):
        sft(**LEARNING, **own(2), micro_tokens=9999, out=tmp_path)
    assert [path.name for path in tmp_path.glob("checkpoints/*")] == ["step-2" if option == "callbacks" else "step-1"]
    with monkeypatch.context() as patch:
        patch.setattr("tunefork._config.functions._given", {})  # As in a new process.
        with pytest.raises(tunefork.RefusedError, match="another Python process"):
            tunefork.resume(tmp_path)
    assert is_identical(tunefork.resume(tmp_path, **own(0)), sft(**LEARNING, **own(0), micro_tokens=9999))


@pytest.mark.usefixtures("warm_ranks")
@pytest.mark.parametrize("optimizer", ["adamw8bit", "muon"])
def test_a_built_in_optimizer_learns_and_resumes_bit_for_bit(sft, tmp_path, optimizer):
    options = {"optimizer": optimizer, "adapter": "none", "steps": 4, "batch_size": 13, "weight_decay": 0.1}
    with stopping_after(2):
        sft(**options, out=tmp_path)
    unbroken = sft(**options)
    assert is_identical(tunefork.resume(tmp_path), unbroken)
    assert column(unbroken, "loss") == sorted(column(unbroken, "loss"), reverse=True)
    with pytest.raises(tunefork.RefusedError, match="FSDP"):
        sft(**options, nproc=2, parallel="fsdp")


@pytest.mark.usefixtures("warm_ranks")
def test_a_built_in_optimizer_on_two_ranks_equals_one_or_is_refused(sft):
    with pytest.raises(tunefork.RefusedError, match="muon magnifies"):
        sft(optimizer="muon", nproc=2)
    options = {"optimizer": "adamw8bit", "adapter": "none", "steps": 4}
    assert_same_training(sft(**options, nproc=2), sft(**options), saved_weights(sft(adapter="none", lr=0, steps=1)))


def test_dropout_depends_on_no_micro_batch_or_fast_path(sft, device):
    options = {"lora_dropout": 0.5, "lr": 1e-3, **LEARNING}
    run, start = sft(**options), saved_weights(sft(lr=0, steps=1))
    for other in ({"micro_tokens": 30, "device": str(device)}, {"plain": True}):
        assert_same_training(sft(**options, **other), run, start)
    assert column(run, "grad_norm") != column(sft(**options | {"lora_dropout": 0}), "grad_norm")
    assert json.loads((run.model_path / "adapter_config.json").read_text())["lora_dropout"] == 0.5


def test_dropouts_gradient_is_that_of_masked_inputs():
    weight, inputs = torch.nn.Parameter(torch.ones(2, 1000)), torch.rand(1000)
    dropout = LoraDropout({"q.lora_A.weight": weight}, 0.25, seed=0)
    with dropout.in_place(step=1):
        mask = weight[0].detach().clone()
        (weight @ inputs).sum().backward()
        dropout.mask_gradients()
    assert (weight.grad[1].equal(inputs * mask), bool((weight == 1).all())) == (True, True)
    assert (mask.unique().tolist(), float(mask.mean())) == (pytest.approx([0, 4 / 3]), pytest.approx(1, abs=0.06))


def test_a_warm_up_share_and_a_floor_give_transformers_schedule(sft):
    optimizer = torch.optim.SGD([torch.zeros(1)], 1e-3)
    schedule = get_scheduler("cosine_with_min_lr", optimizer, 2, 7, {"min_lr_rate": 0.2})
    expected = [1e-3 * schedule.lr_lambdas[0](step) for step in range(7)]
    assert column(sft(steps=7, warmup=0.25, lr_floor=0.2), "lr") == pytest.approx(expected)


def test_another_loss_or_adapter_leaves_the_old_ones_defaults_behind(llama, tmp_path):
    run = tunefork.dpo(model=llama, data=uneven_pairs(2), loss="simpo", simpo_margin=0.5, steps=1, out=tmp_path, **CPU)
    other = read_settings(DpoSettings, {"loss": "sigmoid", "adapter": "none"}, open_config(run.path / "config.yaml"))
    assert (other.beta, other.simpo_margin, other.lr, other.steps) == (0.1, 0, None, 1)


def test_a_function_shows_every_keyword_with_its_type_default_and_help():
    keyword = inspect.signature(tunefork.grpo).parameters["group_size"]
    assert (keyword.annotation, keyword.default) == ("int", 8)
    assert "group_size: Completions for each prompt." in tunefork.grpo.__doc__


def test_a_run_ends_with_what_changed_and_what_to_try(sft, capsys):
    run = sft(steps=2, eval_share=0.3)
    said, (before, after) = capsys.readouterr().err, column(run, "loss", "eval")
    assert f"held-out loss: {before:.4f} -> {after:.4f}" in said
    assert f"tunefork chat {run.path}" in said


def test_a_slow_start_gets_one_line_in_a_log(sft, monkeypatch, capsys):
    monkeypatch.setattr("tunefork._core.phases._QUIET_SECONDS", 0.05)
    monkeypatch.setattr("tunefork._job.building.move_to", lambda *_: time.sleep(1))
    sft(steps=2, callbacks=lambda _: time.sleep(0.2))
    assert capsys.readouterr().err.splitlines().count("loading the model") == 1


def test_a_full_disk_while_a_tokenizer_is_copied_is_refused_with_the_cause(sft, monkeypatch):
    tokenizer = tiny_tokenizer()
    monkeypatch.setattr(type(tokenizer), "save_pretrained", lambda self, _: self.backend_tokenizer.save("/dev/full"))
    with pytest.raises(tunefork.RefusedError, match="No space left"):
        sft(model=tiny_model(), tokenizer=tokenizer)
