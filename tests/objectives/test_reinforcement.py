"""GRPO against TRL's, PPO against a hand calculation, and both through the loop."""

import json
import math
from collections import defaultdict
from copy import deepcopy
from statistics import mean, pstdev
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from oracles import assert_same_training, column, relative_gap, saved_weights, sequence
from spies import ALL_OF_A_FORWARD, DECODING
from tiny import save_tiny_model, tiny_model, tiny_tokenizer, write_jsonl

import tunefork
from tunefork import RefusedError, RunFailedError
from tunefork._config.reading import read_settings
from tunefork._core.sequences import Completion, Example, Question, Score
from tunefork._generation.sampling.gumbel import draw
from tunefork._objectives.base import sequences_of
from tunefork._objectives.grpo import Grpo, GrpoSettings, group_advantages
from tunefork._objectives.ppo import Ppo, PpoSettings, token_advantages

PROMPTS = [[1, 40, 41], [1, 50, 51, 52, 53], [1, 60]]
COMPLETIONS = [
    [[9, 8, 2], [2], [7, 7, 6, 5, 4, 3], [30, 2]],
    [[11, 12, 13, 2], [14, 15, 16, 17, 18, 19], [11, 2], [20, 21, 2]],
    [[5, 2], [6, 7, 2], [8, 2], [2]],
]
REWARDS = [[1.0, 0.0, None, 1.0], [0.2, -1.0, 3.0, 0.5], [0.35] * 4]


def settings_of(kind, **given):
    return read_settings(kind, {"model": "m", "data": "d", "reward": "number", **given})


class Script:
    """A context whose completions and rewards are given."""

    def __init__(self, rewards, completions, old=None, reference=None):
        self.rewards, self.completions, self.old, self.reference = rewards, completions, old, reference

    def rollout(self, examples, step):
        completions = [
            [Completion(np.array(ids, np.int32), np.full(len(ids), -0.5, np.float32), ids[-1] == 2) for ids in group]
            for group in self.completions
        ]
        return examples, completions, [[Score("text", each, {"only": each}) for each in row] for row in self.rewards]

    def forward_no_grad(self, groups, temperature):
        return [self.old([each], temperature).detach() for each in sequences_of(groups)]

    def reference_forward(self, groups, temperature):
        return [self.reference([each], temperature).detach() for each in sequences_of(groups)]


def prepared(objective, context):
    question = Question("Why?", [], None, {}, "line 1")
    prompts = PROMPTS[: len(context.rewards)]
    examples = [Example(row, (sequence(ids, len(ids)),), question=question) for row, ids in enumerate(prompts)]
    return objective.prepare(examples, context, 1)


def means(objective, batch, forward):
    """As the loop finds them, here from two micro-batches."""
    sums = defaultdict(float, batch.precomputed)
    for groups in filter(None, (batch.items[:2], batch.items[2:])):
        for name, value in objective.loss_sums(forward, groups).items():
            sums[name] += value
    found = {name: total / batch.counts[name] for name, total in sums.items()}
    return {"loss": sum(weight * found[term] for term, weight in objective.loss_weights.items()), **found}


def logprobs_of(model, ids, temperature):
    logits = model(input_ids=ids, use_cache=False).logits[:, :-1] / temperature
    return logits.log_softmax(-1).gather(2, ids[:, 1:, None])[..., 0]


def forward_of(model):
    def forward(sequences, temperature):
        rows = [logprobs_of(model, torch.tensor(each.ids).long()[None], temperature)[0] for each in sequences]
        return torch.cat([row[each.trained[1:]] for row, each in zip(rows, sequences, strict=True)])

    return forward


def nudged(model, seed):
    other = deepcopy(model)
    torch.manual_seed(seed)
    with torch.no_grad():
        for weight in other.parameters():
            weight.add_(torch.randn_like(weight) * 0.025)
    return other


def gradient(loss, model):
    return torch.cat([each.flatten() for each in torch.autograd.grad(loss, list(model.parameters()))])


def as_tensor(rewards):
    return torch.tensor([[math.nan if each is None else each for each in group] for group in rewards])


def trl_advantages(rewards, kind):
    """TRL has these only inside its generation step, so they are restated."""
    from trl.trainer.utils import nanstd

    baselines = rewards.nanmean(1, keepdim=True)
    if kind == "leave_one_out":
        baselines = (rewards.nansum(1, keepdim=True) - rewards) / (rewards.isfinite().sum(1, keepdim=True) - 1)
    spread = nanstd(rewards, dim=1, keepdim=True) + 1e-4 if kind == "normalised" else 1
    return ((rewards - baselines) / spread).nan_to_num()


def trl_loss(settings, model, prompts, completions, rewards, old=None, reference=None):
    """`GRPOTrainer._compute_loss` and its metrics, with log-probabilities from plain transformers."""
    from trl import GRPOConfig, GRPOTrainer

    pairs = [(prompt, ids) for prompt, group in zip(prompts, completions, strict=True) for ids in group]
    mask = torch.tensor([[float(place < len(ids)) for place in range(settings.max_new_tokens)] for _, ids in pairs])

    def padded(model):
        rows = [
            logprobs_of(model, torch.tensor([prompt + ids]), settings.temperature)[0, -len(ids) :]
            for prompt, ids in pairs
        ]
        return torch.stack([torch.nn.functional.pad(row, (0, mask.shape[1] - len(row))) for row in rows])

    trainer = SimpleNamespace(
        loss_type=settings.loss,
        importance_sampling_level=settings.ratio,
        beta=settings.beta,
        epsilon_low=settings.clip,
        epsilon_high=settings.clip_high or settings.clip,
        max_completion_length=settings.max_new_tokens,
        args=SimpleNamespace(delta=None, use_bias_correction_kl=GRPOConfig.use_bias_correction_kl),
        model=model,
        accelerator=SimpleNamespace(num_processes=1, gather=lambda x: x, reduce=lambda x, reduction: x),
        top_entropy_quantile=1.0,
        off_policy_mask_threshold=None,
        use_vllm=False,
        aux_loss_enabled=False,
        _entropy_bonus_enabled=False,
        _metrics={"eval": defaultdict(list)},
        _get_per_token_logps_and_entropies=lambda *_, **__: (padded(model), mask, None),
    )
    if settings.mask_cut_off:
        mask = mask * torch.tensor([[ids[-1] == 2] for _, ids in pairs])
    inputs = dict.fromkeys(["prompt_ids", "prompt_mask", "completion_ids", "completion_mask"], mask) | {
        "advantages": trl_advantages(as_tensor(rewards).double(), settings.advantage).float().flatten(),
        "num_items_in_batch": mask.sum(),
        "old_per_token_logps": padded(old).detach() if old else None,
        "ref_per_token_logps": padded(reference).detach() if reference else None,
    }
    return GRPOTrainer._compute_loss(trainer, model, inputs), trainer._metrics["eval"]


@pytest.mark.slow
@pytest.mark.parametrize("loss", ["grpo", "dr_grpo", "dapo"])
@pytest.mark.parametrize(
    "options",
    [
        {"updates_per_rollout": 1},
        {"updates_per_rollout": 1, "beta": 0.3, "advantage": "centred"},
        {"clip_high": 0.28, "advantage": "leave_one_out"},
        {"beta": 0.3},
        {"ratio": "sequence", "clip": 0.1, "clip_high": 0.15, "beta": 0.3},
        {"mask_cut_off": True, "beta": 0.3},
    ],
    ids=["one update", "one update with kl", "asymmetric", "kl", "sequence", "masked"],
)
def test_grpo_loss_and_gradient_equal_trl(loss, options):
    given = {"loss": loss, "group_size": 4, "max_new_tokens": 7, "temperature": 0.7, "updates_per_rollout": 2}
    settings, model = settings_of(GrpoSettings, **given | options), tiny_model()
    # A model that is not needed is absent, so a pass through it would fail.
    old = nudged(model, 1) if settings.updates_per_rollout > 1 else None
    reference = nudged(model, 2) if settings.beta else None
    objective = Grpo(settings)
    batch = prepared(objective, Script(REWARDS, COMPLETIONS, forward_of(old), forward_of(reference)))
    found = means(objective, batch, forward_of(model))
    expected, metrics = trl_loss(settings, model, PROMPTS, COMPLETIONS, REWARDS, old, reference)

    assert len(batch.items) == (10 if settings.mask_cut_off else 12 if settings.beta else 7)
    assert found["loss"].item() == pytest.approx(expected.item(), rel=1e-5, abs=1e-6)
    assert relative_gap(gradient(found["loss"], model), gradient(expected, model)) < 1e-5
    assert (found["clipped"] > 0) == (old is not None)
    if settings.ratio == "token":
        assert [found["clipped"].item()] == pytest.approx(metrics["clip_ratio/region_mean"])
    if settings.beta:
        assert [found["kl"].item()] == pytest.approx(metrics["kl"], rel=1e-4)


@pytest.mark.parametrize("kind", ["normalised", "centred", "leave_one_out"])
def test_advantages_equal_trls_formulas(kind):
    rewards = as_tensor([*REWARDS[:2], [None] * 4, [None, 2.0, None, None], [-3.0, -1.0, None, -7.0]])
    torch.testing.assert_close(group_advantages(rewards, kind), trl_advantages(rewards, kind))


@pytest.mark.parametrize("kind", ["normalised", "centred", "leave_one_out"])
def test_equal_rewards_have_no_advantage(kind):
    assert group_advantages(torch.full((1, 8), 0.35), kind).tolist() == [[0.0] * 8]


def test_a_missing_reward_is_not_zero():
    advantages = group_advantages(as_tensor([[1.0, 0.0, None, 1.0]]), "centred")
    assert advantages[0].tolist() == pytest.approx([1 / 3, -2 / 3, 0, 1 / 3])


def test_the_metrics_of_a_rollout():
    objective = Grpo(settings_of(GrpoSettings))
    batch = prepared(objective, Script([[1.0, 0.0, None, 2.0], [None] * 4], COMPLETIONS[:2]))
    metrics = {name: total / batch.counts[name] for name, total in batch.precomputed.items()}
    expected = {"reward": 1, "reward_spread": 1, "no_reward": 5 / 8, "completion_length": 27 / 8, "cut_off": 2 / 8}
    assert metrics == expected | {"tied": 1 / 2, "entropy": 0.5}


def table_forward(table):
    """For PPO: each completion's log-probabilities and values, looked up by its first token."""
    return lambda sequences, temperature: torch.cat([table[each.ids[each.trained][0]] for each in sequences])


def test_ppo_equals_a_hand_calculation():
    old = {9: torch.tensor([[-1.0, 0.5], [-2.0, 1.0]]), 7: torch.tensor([[-0.5, 0.25]])}
    reference = {9: torch.tensor([[-1.5, 9], [-1.0, 9]]), 7: torch.tensor([[-0.5, 9]])}
    new = torch.tensor([[-1.0 + math.log(1.1), 0.6], [-2.0 + math.log(1.5), 1.5], [-0.5, 0.75]], requires_grad=True)
    objective = Ppo(settings_of(PpoSettings, beta=0.1, gamma=0.9, gae_lambda=0.5, value_weight=0.5))
    context = Script([[2.0], [None], [-1.0]], [[[9, 2]], [[8, 2]], [[7]]], table_forward(old), table_forward(reference))
    found = means(objective, prepared(objective, context), table_forward({9: new[:2], 7: new[2:]}))

    # Token rewards: -0.05, 0.1 + 2 and -1. Errors of the values: -0.05 + 0.9 - 0.5, 2.1 - 1 and -1 - 0.25.
    raw = [0.35 + 0.45 * 1.1, 1.1, -1.25]
    a, b, c = [(each - mean(raw)) / pstdev(raw) for each in raw]
    policy_loss = -(1.1 * a + 1.2 * b + c) / 3
    # Returns: 1.345, 2.1 and -1. The second value is held at 1.2; the third has moved the wrong way, and is not.
    value_loss = (0.745**2 + 0.9**2 + 1.75**2) / 6
    expected = {"policy_loss": policy_loss, "value_loss": value_loss, "kl": -0.5 / 3, "clipped": 1 / 3}
    expected["loss"] = policy_loss + 0.5 * value_loss
    assert {name: torch.as_tensor(found[name]).item() for name in expected} == pytest.approx(expected, rel=1e-5)
    slopes = torch.tensor([[-1.1 * a, 0.5 * -0.745], [0, 0], [-c, 0.5 * 1.75]]) / 3
    torch.testing.assert_close(torch.autograd.grad(found["loss"], new)[0], slopes)


def test_the_score_is_at_the_last_token_whatever_stands_beside_it():
    objective = Ppo(settings_of(PpoSettings, beta=0, gae_lambda=1))
    zeros = table_forward({9: torch.zeros(3, 2), 7: torch.zeros(6, 2)})
    batch = prepared(objective, Script([[1.0], [5.0]], [[[9, 8, 2]], [[7] * 6]], zeros))
    assert [each.per_token["return"].tolist() for each in batch.items] == [[1] * 3, [5] * 6]
    assert token_advantages([torch.tensor([0.0, 0, 1])], [torch.zeros(3)], 1, 1)[0].tolist() == [1, 1, 1]


@pytest.mark.parametrize(
    ("method", "given", "message"),
    [
        ("grpo", {"group_size": 1}, "--group-size cannot be 1"),
        ("grpo", {"clip_high": 0.28}, "--clip-high changes nothing"),
        ("grpo", {"ratio": "sequence"}, "--updates-per-rollout 2"),
        ("grpo", {"reward": []}, "--reward cannot be"),
        ("ppo", {"reward_weights": "1,0.5"}, "one number for each --reward"),
        ("ppo", {"reward_weights": "0"}, "nothing to learn"),
    ],
)
def test_senseless_settings_are_refused(method, given, message):
    with pytest.raises(RefusedError, match=message):
        getattr(tunefork, method)(**{"model": "m", "data": "d", "reward": "number", **given})


def even_share(completion_ids):
    return [mean(token % 2 == 0 for token in ids) for ids in completion_ids]


@pytest.fixture
def train(llama, tmp_path, tmp_path_factory):
    data = write_jsonl(tmp_path / "prompts.jsonl", [{"prompt": f"What is {row}?", "level": row} for row in range(6)])

    def run(method, **settings):
        defaults = {"model": llama, "data": data, "reward": even_share, "out": tmp_path_factory.mktemp("run")}
        defaults |= {"device": "cpu", "precision": "fp32", "lr": 1e-3, "warmup": 0, "shuffle": False}
        defaults |= {"batch_size": 2, "group_size": 3, "max_new_tokens": 5}
        return getattr(tunefork, method)(**defaults | settings)

    run.data = data
    return run


def test_a_real_step_has_trls_gradient_at_its_temperature(train, ran):
    drawn = []

    def noting(completion_ids):
        drawn.extend(completion_ids)
        return even_share(completion_ids)

    run = train("grpo", reward=noting, steps=1, adapter="none", temperature=0.5)
    assert set(ran) == {*ALL_OF_A_FORWARD, DECODING}
    tokenizer, model, groups = tiny_tokenizer(), tiny_model(), [drawn[:3], drawn[3:]]
    chats = [[{"role": "user", "content": f"What is {row}?"}] for row in range(2)]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
    settings = settings_of(GrpoSettings, temperature=0.5, max_new_tokens=5)
    loss, _ = trl_loss(settings, model, prompts, groups, [even_share(group) for group in groups])
    assert column(run, "grad_norm") == pytest.approx([gradient(loss, model).norm().item()], rel=1e-4)
    assert column(run, "reward") == pytest.approx([mean(even_share(drawn))])


@pytest.mark.parametrize("method", ["grpo", "ppo"])
def test_the_gap_between_the_sampler_and_the_trainer_is_logged(method, train, monkeypatch):
    def too_sure(*arguments):
        tokens, logprobs = draw(*arguments)
        return tokens, logprobs + 0.25

    assert column(train(method, steps=2, temperature=0.7), "sampler_gap") == pytest.approx([0, 0], abs=1e-5)
    monkeypatch.setattr("tunefork._generation.sampling.sampler.draw", too_sure)
    assert column(train(method, steps=1), "sampler_gap") == pytest.approx([0.25], abs=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["grpo", "ppo"])
def test_nothing_has_moved_before_the_first_update(method, train, sft, tmp_path):
    start = sft(model=save_tiny_model(tmp_path / "dropout", attention_dropout=0.1), steps=2, lr=0.05, warmup=0)
    run = train(method, model=start.path, steps=4, updates_per_rollout=2, beta=0.1, clip=1e-4, temperature=0.7)
    kl, clipped = column(run, "kl"), column(run, "clipped")
    assert kl[0] == pytest.approx(0, abs=1e-6)
    assert abs(kl[2]) > 1e-5
    # With so narrow a clip, this says that each rollout's first ratios are 1, and that the next are not.
    assert [each > 0 for each in clipped] == [False, True, False, True]


@pytest.mark.slow
@pytest.mark.parametrize("method", ["grpo", "ppo"])
def test_a_step_without_any_reward_has_no_gradient(method, train):
    run = train(method, reward=lambda completions: [None] * len(completions), steps=1, updates_per_rollout=1)
    assert [column(run, name) for name in ("loss", "grad_norm", "no_reward")] == [[0], [0], [1]]


@pytest.mark.slow
@pytest.mark.parametrize("method", ["grpo", "ppo"])
def test_a_failing_reward_stops_a_run_that_can_be_resumed(method, train, tmp_path):
    source = "def mine(completion_ids, level):\n    return [ids[0] % 7 + {} for ids, n in zip(completion_ids, level)]"
    file, out = tmp_path / "own.py", tmp_path / "broken"
    given = {"reward": f"{file}:mine", "steps": 4, "updates_per_rollout": 2}
    file.write_text(source.format("0 / (n - 3)"))
    with pytest.raises(RunFailedError, match=r"(?s)mine failed on .*4.*ZeroDivisionError.*own\.py, line 2.*resume"):
        train(method, out=out, **given)
    file.write_text(source.format("0"))
    resumed, unbroken = tunefork.resume(out), train(method, **given)
    assert column(resumed, "step") == [1, 2, 3, 4]
    assert_same_training(resumed, unbroken, saved_weights(train(method, **given | {"lr": 0, "steps": 2})))


def test_sampling_and_rewards_are_timed_beside_the_data_and_not_inside_it(train):
    (phases,) = column(train("grpo", steps=1), "phases")
    assert list(phases)[:3] == ["data", "sampling", "rewards"]
    assert not [name for name in phases if name.startswith("data/")]


@pytest.mark.slow
def test_samples_and_evaluation_are_kept_apart_from_training(train):
    given = {"reward": [even_share, "pattern:e"], "reward_weights": "1,0.5", "steps": 2, "lr": 0}
    run, unevaluated = train("grpo", eval_data=train.data, eval_every=1, **given), train("grpo", **given)
    for name in ("reward", "reward/even_share", "reward/pattern", "completion_length", "loss"):
        assert column(run, name) == column(unevaluated, name)
    # No weight moves, and every evaluation has the same noise.
    reward = column(run, "reward", "eval")[0]
    assert column(run, "loss", "eval") == [-reward] * 3
    assert not any("clipped" in line or "grad_norm" in line for line in run.metrics if line["split"] == "eval")

    samples = [json.loads(line) for line in (run.path / "samples.jsonl").read_text().splitlines()]
    first = [line for line in samples if (line["step"], line["split"]) == (1, "train")]
    assert [line["prompt"] for line in first] == ["What is 0?"] * 3 + ["What is 1?"] * 3
    assert [line["reward/pattern"] for line in first] == ["e" in line["completion"] for line in first]
    assert [line["reward"] for line in first] == [x["reward/even_share"] + x["reward/pattern"] / 2 for x in first]
    assert mean(line["reward"] for line in first) == pytest.approx(column(run, "reward")[0])


@pytest.mark.slow
@pytest.mark.parametrize("method", ["grpo", "ppo"])
def test_the_reward_rises(method, train):
    def low_share(completion_ids):
        return [mean(token < 100 for token in ids) for ids in completion_ids]

    given = {"steps": 12, "lr": 0.03, "group_size": 8, "max_new_tokens": 3, "beta": 0, "updates_per_rollout": 1}
    given |= {"adapter": "none", "schedule": "constant"}
    before, after = column(train(method, reward=low_share, eval_data=train.data, **given), "reward", "eval")
    assert after > before + 0.25


def test_a_resume_in_the_same_process_reads_a_given_functions_file_anew(train, tmp_path, monkeypatch):
    file = tmp_path / "tunefork_test_mended.py"
    file.write_text("def mine(completions): return 1 / 0")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(RunFailedError, match="ZeroDivisionError"):
        train("grpo", reward=__import__(file.stem).mine, steps=1, out=tmp_path / "run")
    file.write_text("def mine(completions): return [2] * len(completions)")
    assert column(tunefork.resume(tmp_path / "run"), "reward") == [2]


@pytest.mark.parametrize(("first", "warnings"), [([1.0] * 4, 1), ([None] * 4, 1), (REWARDS[0], 0)])
def test_a_start_without_anything_to_learn_from_is_warned_of_once(first, warnings, capsys):
    objective = Grpo(settings_of(GrpoSettings))
    for rewards in (first, *[[0.0] * 4] * 6):
        prepared(objective, Script([rewards], COMPLETIONS[:1]))
    assert capsys.readouterr().err.count("nothing to learn from") == warnings


def test_a_preview_drops_the_prompts_that_leave_no_room(llama, tmp_path):
    given = {"method": "grpo", "model": llama, "data": [{"prompt": "q"}, {"prompt": "q " * 40}]}
    short, long = (len(line["ids"]) for line in tunefork.preview(max_new_tokens=1, **given))
    config = tmp_path / "config.yaml"
    config.write_text(f"max_new_tokens: {tiny_model().config.max_position_embeddings - long + 1}")
    assert [len(line["ids"]) for line in tunefork.preview(config=config, **given)] == [short]
