"""DPO, KTO and the reward model: against TRL's trainers on the same tokens, then through whole runs."""

import math
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import torch
import trl
import yaml
from datasets import Dataset
from oracles import column, eager_logprobs, flat, relative_gap, saved_weights, sequence, stopping_after
from tiny import save_tiny_model, tiny_model, tiny_tokenizer, write_jsonl
from transformers import AutoModelForSequenceClassification
from trl.experimental import cpo, orpo

import tunefork
from tunefork._config.reading import read_settings
from tunefork._core.sequences import Example, TokenSequence
from tunefork._devices import Precision, choose_device
from tunefork._devices.cpu import Cpu
from tunefork._models.fast.patches import FastPath
from tunefork._models.policy import Policy
from tunefork._objectives.base import sequences_of
from tunefork._objectives.dpo import LOSSES, Dpo
from tunefork._objectives.kto import Kto
from tunefork._objectives.methods import METHODS
from tunefork._objectives.pair_losses import PAIR_LOSSES, Pairs
from tunefork._objectives.reward import RewardModeling
from tunefork._training.step_context import PolicyStepContext

SHARED = Path(__file__).parents[3] / "shared" / "data"
PAIRS = [
    {
        "prompt": f"What is {row}?" + " Yes" * (row % 3) + "\n",
        "chosen": f"{row} is" + " red" * (row % 4),
        "rejected": "No" + " or blue" * (1 + row % 3),
    }
    for row in range(6)
]
LABELLED = [
    {"prompt": pair["prompt"], "completion": pair["chosen" if row % 3 else "rejected"], "label": row % 3 > 0}
    for row, pair in enumerate(PAIRS)
]
TRL_METRICS = {
    "accuracy": "rewards/accuracies",
    "margin": "rewards/margins",
    "chosen_reward": "rewards/chosen",
    "rejected_reward": "rewards/rejected",
}


def settings_for(method, **given):
    return read_settings(METHODS[method].settings, {"model": "any", "data": "any", **given})


def moved_model():
    """A policy that has left its reference, `tiny_model()`."""
    model = tiny_model()
    torch.manual_seed(1)
    with torch.no_grad():
        for weight in model.parameters():
            weight.add_(torch.randn_like(weight) * 0.1)
    return model


class PlainContext:
    """Reads each sequence alone through the models' own forward, and notes what the reference was asked."""

    def __init__(self, policy=moved_model, reference=tiny_model):
        self.policy, self.reference, self.asked = policy(), reference(), []

    def forward_no_grad(self, groups):
        return [eager_logprobs(self.policy, each.ids, each.trained) for each in sequences_of(groups)]

    def reference_forward(self, groups):
        self.asked += sequences_of(groups)
        return [eager_logprobs(self.reference, each.ids, each.trained) for each in sequences_of(groups)]


def prepared(objective, examples, context):
    with torch.no_grad():
        return objective.prepare(examples, context, step=1)


def gradient(loss, model):
    weights = dict(model.named_parameters())
    return flat(dict(zip(weights, torch.autograd.grad(loss, list(weights.values())), strict=True)))


def own_step(objective, examples, model, forward=None, context=None):
    """The loss, its gradient and the metrics of one micro-batch, in the prefix forest."""
    context = context or PlainContext()
    batch = prepared(objective, examples, context)
    assert bool(context.asked) == objective.needs_reference
    if forward is None:
        forward = Policy(model, Cpu(), Precision("fp32"))
        forward.patches.use(FastPath)
    sums = {**batch.precomputed, **objective.loss_sums(forward, batch.items)}
    assert sums.keys() == batch.counts.keys()
    loss = sum(weight * sums[term] / batch.counts[term] for term, weight in objective.loss_weights.items())
    metrics = {name: torch.as_tensor(sums[name]).item() / count for name, count in batch.counts.items() if count}
    return loss.item(), gradient(loss, model), metrics


def assert_equals_trl(found, trainer, batch, names):
    loss, own_gradient, metrics = found
    expected = trainer.compute_loss(trainer.model.train(), batch)
    assert loss == pytest.approx(expected.item(), rel=1e-5)
    assert relative_gap(own_gradient, gradient(expected, trainer.model)) < 1e-5
    logged = (getattr(trainer, "_stored_metrics", None) or trainer._metrics)["train"]
    assert {name: metrics[name] for name in names} == pytest.approx(
        {name: logged[theirs][-1] for name, theirs in names.items()}, rel=1e-5, abs=1e-5
    )


def trl_trainer(kind, config, folder, records, options, **models):
    """With the one batch that holds all its records."""
    plain = {"use_cpu": True, "bf16": False, "activation_checkpointing": False, "remove_unused_columns": False}
    arguments = config(str(folder), per_device_train_batch_size=len(records), report_to=[], **plain, **options)
    # TRL scores the last token that is not padding, so padding must not be the stop token.
    tokenizer = tiny_tokenizer()
    tokenizer.pad_token = "<|endoftext|>"
    trainer = kind(**models, args=arguments, train_dataset=Dataset.from_list(records), processing_class=tokenizer)
    return trainer, trainer.data_collator(list(trainer.train_dataset))


def unpadded(ids, present, trained):
    rows = zip(ids.numpy(), present.bool().numpy(), trained.bool().numpy(), strict=True)
    return [TokenSequence(row[kept].astype(np.int32), targets[kept]) for row, kept, targets in rows]


def paired(sequences):
    """From all the chosen sequences followed by all the rejected ones."""
    count = len(sequences) // 2
    return [Example(row, (sequences[row], sequences[count + row]), (True, False)) for row in range(count)]


@pytest.fixture(scope="module")
def trl_dpo(tmp_path_factory):
    models = {"model": moved_model(), "ref_model": tiny_model()}
    return trl_trainer(trl.DPOTrainer, trl.DPOConfig, tmp_path_factory.mktemp("trl"), PAIRS, {"beta": 0.3}, **models)


@pytest.mark.parametrize(
    "loss",
    [*(name for name in LOSSES if name not in ("orpo", "cpo", "simpo")), "sigmoid=1,sft=0.2", "robust=0.5,hinge=2,ipo"],
)
def test_a_loss_with_a_reference_equals_trls(loss, trl_dpo):
    trainer, batch = trl_dpo
    settings = settings_for("dpo", loss=loss, beta=0.3, label_smoothing=0.2 if "robust" in loss else 0)
    trainer.loss_types, trainer.loss_weights = list(settings.loss), list(settings.loss.values())
    trainer.label_smoothing = settings.label_smoothing
    examples = paired(unpadded(batch["input_ids"], batch["attention_mask"], batch["completion_mask"]))
    found = own_step(Dpo(settings), examples, moved_model())
    assert 0 < found[2]["accuracy"] < 1
    assert_equals_trl(found, trainer, batch, TRL_METRICS)


@pytest.mark.parametrize(
    ("own", "theirs"),
    [
        ({"loss": "orpo", "beta": 0.7}, {"beta": 0.7}),
        ({"loss": "cpo"}, {}),
        ({"loss": "cpo,sft=0.5", "label_smoothing": 0.2}, {"cpo_alpha": 1.5, "label_smoothing": 0.2}),
        ({"loss": "simpo"}, {"loss_type": "simpo", "cpo_alpha": 0, "beta": 2, "simpo_gamma": 0.5}),
        (
            {"loss": "simpo,sft=0.3", "beta": 1, "simpo_margin": 0.8, "label_smoothing": 0.1},
            {"loss_type": "simpo", "cpo_alpha": 0.3, "beta": 1, "simpo_gamma": 0.8, "label_smoothing": 0.1},
        ),
    ],
    ids=["orpo", "cpo", "cpo-smoothed", "simpo", "simpo-smoothed"],
)
def test_a_loss_without_a_reference_equals_trls(own, theirs, tmp_path):
    kinds = (orpo.ORPOTrainer, orpo.ORPOConfig) if own["loss"] == "orpo" else (cpo.CPOTrainer, cpo.CPOConfig)
    trainer, batch = trl_trainer(*kinds, tmp_path, PAIRS, theirs, model=moved_model())
    chosen, rejected = (
        unpadded(batch[f"{side}_input_ids"], batch[f"{side}_attention_mask"], batch[f"{side}_labels"] >= 0)
        for side in ("chosen", "rejected")
    )
    objective = Dpo(settings_for("dpo", **own))
    assert not objective.needs_reference
    assert_equals_trl(own_step(objective, paired(chosen + rejected), moved_model()), trainer, batch, TRL_METRICS)


@pytest.mark.parametrize("is_clamped", [False, True])
def test_kto_equals_trls(is_clamped, tmp_path):
    # Swapping the two models turns the sign of the KL estimate.
    policy, reference = (moved_model, tiny_model) if is_clamped else (tiny_model, moved_model)
    options = {"beta": 0.2, "desirable_weight": 0.7, "undesirable_weight": 1.5}
    models = {"model": policy(), "ref_model": reference()}
    trainer, batch = trl_trainer(trl.KTOTrainer, trl.KTOConfig, tmp_path, LABELLED, options, **models)
    sequences = unpadded(batch["input_ids"], batch["attention_mask"], batch["completion_mask"])
    examples = [Example(row, (each,), (bool(batch["label"][row]),)) for row, each in enumerate(sequences)]
    objective = Kto(settings_for("kto", beta=0.2, good_weight=0.7, bad_weight=1.5))
    found = own_step(objective, examples, policy(), context=PlainContext(policy, reference))
    assert (found[2]["kl"] == 0) == is_clamped
    names = {"kl": "kl", "good_reward": "rewards/chosen", "bad_reward": "rewards/rejected"}
    assert_equals_trl(found, trainer, batch, names)


@pytest.mark.parametrize("centering", [0, 0.3])
def test_the_reward_loss_equals_trls(centering, llama, tmp_path):
    def scorer():
        torch.manual_seed(0)
        return AutoModelForSequenceClassification.from_pretrained(llama, num_labels=1, pad_token_id=0)

    options = {"center_rewards_coefficient": centering or None}
    trainer, batch = trl_trainer(trl.RewardTrainer, trl.RewardConfig, tmp_path, PAIRS, options, model=scorer())
    rows = zip(batch["input_ids"].tolist(), batch["attention_mask"].sum(1).tolist(), strict=True)
    examples = paired([sequence(ids[:length], length - 1) for ids, length in rows])
    model = scorer()

    def forward(sequences):
        return torch.cat([model(torch.tensor(each.ids)[None]).logits[0] for each in sequences])

    found = own_step(RewardModeling(settings_for("reward", centering=centering)), examples, model, forward)
    assert_equals_trl(found, trainer, batch, {"accuracy": "accuracy", "margin": "margin"})


def pair_of(row, prompt_length=3):
    prompt = [10 + row] * prompt_length
    sides = sequence([*prompt, 50 + row, 2], prompt_length), sequence([*prompt, 90 + row, 7, 2], prompt_length)
    return Example(row, sides, (True, False))


@pytest.mark.parametrize(("kind", "method"), [(Dpo, "dpo"), (Kto, "kto")], ids=["dpo", "kto"])
def test_the_sequences_of_a_side_add_up(kind, method):
    chosen = sequence([5, 6, 7, 2], 2), sequence([5, 6, 8, 9, 10, 2], 4)
    rejected = sequence([5, 6, 11, 2], 2), sequence([5, 6, 12, 13], 3), sequence([5, 14, 2], 1)
    example = Example(0, chosen + rejected, (True, True, False, False, False))
    model, reference = moved_model(), tiny_model()

    def logprob(model, side):
        return sum(eager_logprobs(model, each.ids, each.trained).sum() for each in side)

    good, bad = (0.1 * (logprob(model, side) - logprob(reference, side)) for side in (chosen, rejected))
    expected = -torch.log(torch.sigmoid(good - bad)) if kind is Dpo else (torch.sigmoid(-good) + torch.sigmoid(bad)) / 2
    loss, found, _ = own_step(kind(settings_for(method)), [example], moved_model())
    assert loss == pytest.approx(expected.item(), rel=1e-5)
    assert relative_gap(found, gradient(expected, model)) < 1e-5


def mismatched(examples, **settings):
    """Each sequence that KTO estimates its KL from, as its prompt and its targets; and the step."""
    context = PlainContext()
    with patch.object(context, "forward_no_grad", wraps=context.forward_no_grad) as read:
        batch = prepared(Kto(settings_for("kto", **settings)), examples, context)
    sequences = [each for call in read.call_args_list for each in sequences_of(*call.args)]
    return [(each.ids[~each.trained].tolist(), each.ids[each.trained].tolist()) for each in sequences], batch


def test_kto_takes_a_mismatched_reply_from_another_record_even_where_one_is_repeated():
    found, batch = mismatched([pair_of(0, 1), pair_of(0, 1), pair_of(1, 1)])
    assert found == [*[([10], [51, 2]), ([10], [91, 7, 2])] * 2, ([11], [50, 2]), ([11], [90, 7, 2])]
    assert [len(group.sequences) for group in batch.items] == [1] * 6


def test_kto_cuts_a_mismatched_sequence_to_the_longest_length():
    long_prompt = Example(0, (sequence([3, 4, 5, 6, 2], 4),), (True,))
    long_reply = Example(1, (sequence([7, 8, 9, 10, 2], 1),), (False,))
    assert mismatched([long_prompt, long_reply], max_length=5)[0] == [([3, 4, 5, 6], [8]), ([7], [2])]


@pytest.mark.parametrize("copies", [1, 2])
def test_a_kto_step_of_one_record_has_no_kl(copies):
    found, batch = mismatched([pair_of(0)] * copies)
    assert (found, batch.counts["kl"], {group.kl for group in batch.items}) == ([], 0, {0})


def test_the_reference_reads_a_sequence_once_and_its_sums_survive_a_checkpoint():
    context, objective, resumed = PlainContext(), Dpo(settings_for("dpo")), Dpo(settings_for("dpo"))
    first = prepared(objective, [pair_of(0), pair_of(1), pair_of(0)], context)
    assert len(context.asked) == 4
    resumed.restore(objective.state())
    again = prepared(resumed, [pair_of(0), pair_of(1), pair_of(0)], context)
    assert len(context.asked) == 4
    assert [pair.reference for pair in again.items] == [pair.reference for pair in first.items]

    chosen, rejected = pair_of(0).sequences
    prepared(resumed, [replace(pair_of(0), sequences=(sequence(chosen.ids, 1), rejected))], context)
    assert len(context.asked) == 5, "the same ids with other targets are another sequence"


@pytest.mark.parametrize("name", list(PAIR_LOSSES))
def test_a_certain_or_hopeless_reply_leaves_the_gradient_finite(name):
    logprobs = torch.tensor([[0.0, -5000.0], [-5000.0, 0.0], [0.0, 0.0]], requires_grad=True)
    loss = PAIR_LOSSES[name](Pairs(logprobs, torch.ones(3, 2), beta=2, smoothing=0.1)).sum()
    assert loss.isfinite()
    assert torch.autograd.grad(loss, logprobs)[0].isfinite().all()


@pytest.mark.parametrize(
    "loss", ["sigmoid=1,sft=0.2", " sigmoid, sft = .2", ["sigmoid", "sft=0.2"], {"sigmoid": 1, "sft": 0.2}], ids=str
)
def test_a_mix_has_several_spellings(loss):
    assert settings_for("dpo", loss=loss).loss == {"sigmoid": 1, "sft": 0.2}


@pytest.mark.parametrize(
    ("method", "given", "cause"),
    [
        ("dpo", {"loss": "sigmod"}, "no loss 'sigmod'; choose from sigmoid"),
        ("dpo", {"loss": "ipo,ipo"}, "each loss once"),
        ("dpo", {"loss": []}, "expected a loss"),
        ("dpo", {"loss": "ipo=0"}, "greater than 0"),
        ("dpo", {"loss": "ipo=nan"}, "finite"),
        ("dpo", {"loss": "sigmoid,simpo"}, "mixed only with sft"),
        ("dpo", {"label_smoothing": 0.1}, "no part in sigmoid"),
        ("dpo", {"loss": "robust", "label_smoothing": 0.5}, "less than 0.5"),
        ("dpo", {"loss": "cpo", "simpo_margin": 1}, "no part in cpo"),
        ("kto", {"batch_size": 1}, "at least 2"),
    ],
    ids=str,
)
def test_senseless_settings_are_refused(method, given, cause):
    with pytest.raises(tunefork.RefusedError, match=cause):
        settings_for(method, **given)


@pytest.fixture(scope="module")
def pairs(tmp_path_factory):
    return write_jsonl(tmp_path_factory.mktemp("data") / "pairs.jsonl", PAIRS)


@pytest.fixture
def train(llama, pairs, tmp_path_factory):
    def run(method, **settings):
        defaults = {"model": llama, "data": pairs, "device": "cpu", "precision": "fp32", "lr": 3e-3, "warmup": 0}
        return getattr(tunefork, method)(**{**defaults, "out": tmp_path_factory.mktemp("run"), **settings})

    return run


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "settings"),
    [("dpo", {"loss": "ipo,sft=0.5"}), ("dpo", {"loss": "orpo"}), ("kto", {}), ("reward", {"centering": 0.1})],
    ids=["ipo-sft", "orpo", "kto", "reward"],
)
def test_training_does_not_depend_on_the_micro_batches(method, settings, train):
    whole, cut = (train(method, steps=3, micro_tokens=tokens, **settings) for tokens in (4096, 1))
    assert column(cut, "loss") == pytest.approx(column(whole, "loss"), rel=1e-5)
    assert column(cut, "grad_norm") == pytest.approx(column(whole, "grad_norm"), rel=1e-4)
    assert column(whole, "loss")[-1] < column(whole, "loss")[0]


def test_the_reference_is_computed_once_for_all_epochs_and_evaluations(train, tmp_path):
    held_out = write_jsonl(tmp_path / "held_out.jsonl", [{**PAIRS[0], "prompt": "Colour?"}])
    with patch.object(
        PolicyStepContext, "reference_forward", autospec=True, side_effect=PolicyStepContext.reference_forward
    ) as read:
        run = train("dpo", epochs=2, batch_size=4, eval_data=held_out)
    assert (column(run, "step"), column(run, "step", "eval")) == ([1, 2, 3, 4], [0, 4])
    assert [len(sequences_of(call.args[1])) for call in read.call_args_list] == [2, 8, 4]


@pytest.mark.slow
@pytest.mark.parametrize(("before", "adapter"), [("lora", "lora"), ("lora", "none"), ("none", "none")])
def test_the_reference_is_the_run_that_training_began_from(before, adapter, sft, train):
    earlier = sft(steps=3, lr=3e-2, warmup=0, adapter=before)
    losses = column(train("dpo", model=earlier.model_path.parent, adapter=adapter, steps=2, batch_size=3), "loss")
    assert losses[0] == pytest.approx(math.log(2), abs=1e-5)
    assert losses[1] != pytest.approx(math.log(2), abs=1e-3), "the reference must not follow the policy"


@pytest.mark.slow
def test_a_resumed_run_is_bit_identical(train, tmp_path):
    settings = {"epochs": 2, "batch_size": 4, "loss": {"sigmoid": 1, "sft": 0.2}}
    unbroken = train("dpo", **settings)
    with stopping_after(2):
        train("dpo", out=tmp_path / "run", **settings)
    resumed = tunefork.resume(tmp_path / "run")
    assert column(resumed, "loss") == column(unbroken, "loss")
    assert torch.equal(flat(saved_weights(resumed)), flat(saved_weights(unbroken)))


def test_the_reference_of_a_whole_model_stays_on_the_device_while_it_fits(train, device, monkeypatch):
    settings = {"adapter": "none", "device": device.type, "steps": 2, "micro_tokens": 64, "recompute": False}
    roomy = train("dpo", **settings)
    monkeypatch.setattr(type(choose_device(device.type).value), "free_memory", lambda _: 500_000)
    tight = train("dpo", **settings)
    on_host = [run.info["choices"]["reference_on_host"]["value"] for run in (roomy, tight)]
    assert on_host == [False, device.type != "cpu"]
    assert column(tight, "loss") == pytest.approx(column(roomy, "loss"), rel=1e-6)


def test_config_yaml_holds_defaults_as_numbers_and_repeats_the_run(train, tmp_path):
    run = train("dpo", loss=["simpo", "sft=0.2"], steps=1)
    config = run.model_path.parent / "config.yaml"
    stored = yaml.safe_load(config.read_text())
    expected = {"loss": "simpo,sft=0.2", "beta": 2, "simpo_margin": 0.5, "label_smoothing": 0}
    assert {name: stored[name] for name in expected} == expected
    assert column(tunefork.dpo(config=config, out=tmp_path / "again"), "loss") == column(run, "loss")


def test_ktos_mismatched_sequences_fit_the_models_context(train, tmp_path):
    # GPT-2 has no embedding for a position past its context.
    model = save_tiny_model(tmp_path / "gpt2", "gpt2", n_positions=48)
    long = "x" * 30
    records = [{"prompt": long, "completion": "y", "label": True}, {"prompt": "y", "completion": long, "label": False}]
    run = train("kto", model=model, data=write_jsonl(tmp_path / "labelled.jsonl", records), steps=1)
    assert column(run, "loss") == pytest.approx([0.5], abs=1e-5)


@pytest.fixture(scope="module")
def long_llama(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("long"), max_position_embeddings=1024)


@pytest.mark.slow
@pytest.mark.skipif(not SHARED.is_dir(), reason="the real data sets are not beside this checkout")
@pytest.mark.parametrize(
    ("method", "name"),
    [
        ("dpo", "politeness_preferences.json"),
        ("dpo", "pandalm_pairs.jsonl"),
        ("dpo", "hh_helpful_100.jsonl"),
        ("dpo", "dpo_en_sharegpt.json"),
        ("kto", "kto_en.json"),
        ("kto", "pandalm_pairs.jsonl"),
        ("reward", "hh_helpful_100.jsonl"),
    ],
)
@pytest.mark.sampled(every=3)
def test_real_preference_data_trains(method, name, train, long_llama):
    run = train(method, model=long_llama, data=SHARED / name, steps=1, batch_size=2)
    assert column(run, "grad_norm")[0] > 0
    if method != "reward":
        assert column(run, "loss") == pytest.approx([math.log(2) if method == "dpo" else 0.5], abs=1e-4)
