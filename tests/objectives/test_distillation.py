"""`distill` against plain computations on full logits, and against TRL's loss."""

import shutil

import pytest
import torch
from families import save_family
from oracles import assert_same_training, column, relative_gap, saved_weights, stopping_after
from peft import PeftModel
from tiny import CHATML, VOCABULARY, save_tiny_model, tiny_tokenizer
from transformers import AutoModelForCausalLM, GenerationConfig
from trl.experimental.gkd import GKDTrainer

import tunefork
from tunefork._objectives.distill import Distillation

CPU = {"device": "cpu", "precision": "fp32"}
ON_POLICY = {"on_policy": True, "max_new_tokens": 6, "group_size": 2}
WHOLE = {"batch_size": 13, "schedule": "constant", "warmup": 0, "max_grad_norm": 0}


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    """Of another family and width, with a soft-cap, and a head that is padded wider."""
    return save_tiny_model(tmp_path_factory.mktemp("teacher"), "gemma3_text", hidden_size=48, vocab_size=VOCABULARY + 8)


@pytest.fixture
def distill(llama, teacher, records, tmp_path_factory):
    def run(**settings):
        defaults = {"model": llama, "teacher": teacher, "data": records, "lr": 1e-3, "steps": 2, **CPU}
        return tunefork.distill(**{**defaults, "out": tmp_path_factory.mktemp("run"), **settings})

    return run


def sgd(parameters, lr):
    return torch.optim.SGD(parameters, lr)


def at_targets(model, lines):
    rows = [model(torch.tensor([line["ids"]])).logits[0, :-1][torch.tensor(line["trained"][1:])] for line in lines]
    return torch.cat(rows)


@pytest.mark.parametrize(
    ("options", "beta"),
    [
        ({}, 0),
        ({"loss": "reverse_kl", "temperature": 2}, 1),
        ({"loss": "jsd", "jsd_beta": 0.3, "ce_share": 0.25, "temperature": 0.7}, 0.3),
        ({"loss": "jsd", "ce_share": 0.5, "temperature": 2, "plain": True}, 0.5),
        ({"loss": "reverse_kl", "plain": True}, 1),
    ],
)
@pytest.mark.parametrize("is_reversed", [False, True])
@pytest.mark.sampled(every=2)
def test_each_divergence_and_its_gradient_are_trls_on_full_logits(
    distill, llama, teacher, records, options, beta, is_reversed, monkeypatch
):
    monkeypatch.setattr("tunefork._kernels.head.ChunkedHead.rows_at_once", lambda *_: 50)
    student, teacher = (teacher, llama) if is_reversed else (llama, teacher)
    lines = tunefork.preview(model=student, data=records)
    model = AutoModelForCausalLM.from_pretrained(student)
    ours, theirs = at_targets(model, lines), at_targets(AutoModelForCausalLM.from_pretrained(teacher), lines).detach()
    pair, share = (ours[:, :VOCABULARY], theirs[:, :VOCABULARY]), options.get("ce_share", 0)
    divergence = GKDTrainer.generalized_jsd_loss(*pair, beta=beta, temperature=options.get("temperature", 1))
    targets = torch.cat([torch.tensor(line["ids"])[torch.tensor(line["trained"])] for line in lines])
    loss = (1 - share) * divergence + share * torch.nn.functional.cross_entropy(ours, targets)
    loss.backward()

    run = distill(model=student, teacher=teacher, adapter="none", optimizer=sgd, lr=10, steps=1, **WHOLE, **options)
    assert column(run, "loss") + column(run, "divergence") == pytest.approx([loss.item(), divergence.item()], rel=1e-5)
    after = dict(AutoModelForCausalLM.from_pretrained(run.model_path).named_parameters())
    found = torch.cat([(weight - after[name]).flatten() / 10 for name, weight in model.named_parameters()])
    assert relative_gap(found, torch.cat([weight.grad.flatten() for weight in model.parameters()])) < 1e-5


@pytest.mark.parametrize("options", [{}, {"loss": "jsd", "ce_share": 0.2, "temperature": 2}, ON_POLICY])
def test_a_frozen_head_in_any_micro_batches_equals_the_reference(distill, device, options):
    start = saved_weights(distill(lr=0, steps=1))
    assert_same_training(distill(**options, micro_tokens=30, device=str(device)), distill(**options, plain=True), start)


def test_on_policy_it_is_the_reverse_kl_on_the_students_own_samples(distill, llama, teacher, monkeypatch):
    seen, forward = [], Distillation.loss_sums

    def spy(objective, run, items):
        seen.extend(
            {"ids": each.ids.tolist(), "trained": each.trained.tolist()} for item in items for each in item.sequences
        )
        return forward(objective, run, items)

    monkeypatch.setattr("tunefork._objectives.distill.Distillation.loss_sums", spy)
    run = distill(data=[{"prompt": f"What is {number}?"} for number in range(4)], steps=1, **ON_POLICY)
    ours, theirs = (
        at_targets(AutoModelForCausalLM.from_pretrained(each), seen)[:, :VOCABULARY].log_softmax(1)
        for each in (llama, teacher)
    )
    assert column(run, "loss") == pytest.approx([(ours.exp() * (ours - theirs)).sum(1).mean().item()], rel=1e-5)
    assert (len(seen), column(run, "sampler_gap")[0] < 1e-5) == (8, True)


@pytest.mark.parametrize("options", [{}, {"loss": "jsd"}, ON_POLICY])
def test_a_teacher_equal_to_the_student_gives_nothing_to_learn(distill, sft, options):
    run = sft(steps=2, lr=0.01).path
    same = distill(model=run, teacher=run, steps=1, **options)
    assert column(same, "loss") + column(same, "grad_norm") == pytest.approx([0, 0], abs=2e-6)


@pytest.mark.parametrize(("student", "other"), [("qwen3_5", "qwen3_moe"), ("qwen3_moe", "lfm2"), ("gemma3", "qwen3_5")])
@pytest.mark.sampled(every=2)
def test_hybrids_experts_and_multimodal_checkpoints_teach_and_learn(distill, tmp_path, student, other):
    models = {"model": save_family(tmp_path / "student", student), "teacher": save_family(tmp_path / "teacher", other)}
    expected = column(distill(**models, plain=True), "loss")
    assert column(distill(**models), "loss") == pytest.approx(expected, rel=1e-5)
    assert column(distill(**models, precision="bf16"), "loss") == pytest.approx(expected, rel=0.05)


def test_a_quantised_teacher_is_near_the_whole_one_and_the_plan_counts_it(distill, sft, tmp_path):
    teacher = save_tiny_model(tmp_path, hidden_size=128, intermediate_size=256)
    whole, packed = (
        column(distill(teacher=teacher, teacher_quantize=each, steps=1), "loss")[0] for each in ("none", "nf4")
    )
    assert 0 < abs(packed / whole - 1) < 0.2
    plans = (
        sft(dry_run=True),
        distill(teacher=teacher, teacher_quantize="nf4", dry_run=True),
        distill(teacher=teacher, dry_run=True),
    )
    alone, small, large = (plan["memory_bytes"]["weights"] for plan in plans)
    assert large - alone == 4 * AutoModelForCausalLM.from_pretrained(teacher).num_parameters() > 2 * (small - alone) > 0


@pytest.mark.parametrize("options", [{}, ON_POLICY])
def test_it_learns_and_resumes_bit_for_bit_with_the_same_teacher(distill, teacher, llama, tmp_path, options):
    options = options | {"steps": 6, "lr": 0.01, "eval_share": 0.3, "teacher": shutil.copytree(teacher, tmp_path / "t")}
    with stopping_after(2):
        distill(**options, out=tmp_path / "run")
    with pytest.raises(tunefork.RefusedError, match=r"The teacher .* is not what"):
        tunefork.resume(tmp_path / "run", teacher=llama)
    resumed, unbroken = tunefork.resume(tmp_path / "run", teacher=teacher), distill(**options)
    assert all(weight.equal(saved_weights(unbroken)[name]) for name, weight in saved_weights(resumed).items())
    before, after = column(unbroken, "loss", "eval")
    assert after < before
    assert isinstance(
        PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(llama), resumed.model_path), PeftModel
    )


@pytest.mark.usefixtures("warm_ranks")
@pytest.mark.parametrize("options", [{"parallel": "ddp"}, {"parallel": "fsdp", "adapter": "none", **ON_POLICY}])
def test_two_ranks_equal_one(distill, options):
    alone = {name: value for name, value in options.items() if name != "parallel"}
    assert_same_training(distill(**options, nproc=2), distill(**alone), saved_weights(distill(**alone, lr=0, steps=1)))


def test_other_ids_are_refused_before_any_weights_load(distill, tmp_path):
    tokenizer, folder = tiny_tokenizer(), save_tiny_model(tmp_path)
    (folder / "model.safetensors").unlink()
    tokenizer.train_new_from_iterator(["other words, other merges"], VOCABULARY).save_pretrained(folder)
    with pytest.raises(tunefork.RefusedError, match="gives other ids"):
        distill(teacher=folder)
    tokenizer.add_tokens(["red or"])
    tokenizer.save_pretrained(folder)
    with pytest.raises(tunefork.RefusedError, match="in different ways"):
        distill(teacher=folder)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"jsd_beta": 0.1}, "needs --loss jsd"),
        ({"group_size": 2}, "add --on-policy"),
        ({"ce_share": 0.5, "on_policy": True}, "the data's replies"),
        ({"adapter": "cpt"}, "cannot train by distill"),
        ({"teacher": "/no/such/model"}, "--teacher takes"),
    ],
)
def test_what_cannot_work_is_refused_by_name(distill, options, words):
    with pytest.raises(tunefork.RefusedError, match=words):
        distill(**options)


@pytest.mark.parametrize("on_policy", [False, True])
def test_a_teacher_that_ends_on_another_token_is_refused_until_the_student_has_its_template(
    llama, records, tmp_path, on_policy
):
    student = save_tiny_model(tmp_path / "student")
    (student / "chat_template.jinja").write_text(CHATML.replace("<|im_end|>", "<|endoftext|>"))
    GenerationConfig(eos_token_id=tiny_tokenizer().convert_tokens_to_ids("<|endoftext|>")).save_pretrained(student)
    job = {"model": student, "teacher": llama, "data": records, "steps": 1, "out": tmp_path / "run", "device": "cpu"}
    job |= {"on_policy": True, "max_new_tokens": 2} if on_policy else {}
    with pytest.raises(
        tunefork.RefusedError, match=r"ends its replies with <\|im_end\|>, and the student with <\|endoftext"
    ):
        tunefork.distill(**job)
    run = tunefork.distill(**job, chat_template=llama / "chat_template.jinja")
    assert tiny_tokenizer().eos_token_id in GenerationConfig.from_pretrained(run.model_path).eos_token_id
