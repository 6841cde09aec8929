"""Lagged rollouts against a plain loop, resampling, and what a run says of its waits."""

import threading
import time
from copy import deepcopy
from statistics import mean

import pytest
import torch
from calling import TOOLS, save_calling_model
from launch_entries import finish, running, wait_for
from oracles import assert_same_training, column, flat, relative_gap, saved_weights, stopping_after
from peft import PeftModel, get_peft_model_state_dict
from tiny import save_tiny_model, tiny_tokenizer, write_jsonl
from transformers import AutoModelForCausalLM
from warm import python

import tunefork
from tunefork._generation.sampling.gumbel import draw, seed_of
from tunefork._training import rollouts

pytestmark = pytest.mark.slow

PROMPTS = [{"prompt": f"What is {row}?", "level": row} for row in range(6)]
SETTINGS = {"device": "cpu", "precision": "fp32", "lr": 2e-2, "warmup": 0, "schedule": "constant", "shuffle": False}
SETTINGS |= {
    "batch_size": 2,
    "group_size": 3,
    "max_new_tokens": 5,
    "steps": 4,
    "rollout_lag": 1,
    "train_tokens": "none",
}
REWARD = """
import pathlib, time

def even_share(completion_ids, level):
    if 4 in level and (hang := pathlib.Path(__file__).with_name("hang")).exists():
        hang.write_text("hanging")
        time.sleep(600)
    return [sum(token % 2 == 0 for token in ids) / len(ids) for ids in completion_ids]
"""


def even_share(completion_ids):
    return [mean(token % 2 == 0 for token in ids) for ids in completion_ids]


@pytest.fixture
def train(llama, tmp_path, tmp_path_factory):
    def run(method="grpo", **settings):
        own = {"teacher": teacher(), "on_policy": True} if method == "distill" else {"reward": even_share}
        defaults = {"model": llama, "data": run.data, "out": tmp_path_factory.mktemp("run"), **SETTINGS, **own}
        return getattr(tunefork, method)(**defaults | settings)

    def teacher():
        return (
            tmp_path / "teacher" if (tmp_path / "teacher").exists() else save_tiny_model(tmp_path / "teacher", "qwen2")
        )

    run.data = write_jsonl(tmp_path / "prompts.jsonl", PROMPTS)
    return run


def plain_loop(model, lag, steps=4):
    """GRPO with transformers and peft. Only the sampler's noise is tunefork's."""
    tokenizer = tiny_tokenizer()
    trained = [each for each in model.parameters() if each.requires_grad]
    optimizer, history = torch.optim.AdamW(trained, lr=SETTINGS["lr"], weight_decay=0), [deepcopy(model)]

    def logits(model, ids):
        return model(input_ids=torch.tensor([ids])).logits[0]

    @torch.no_grad()
    def sample(model, prompt, seed):
        ids, logprobs = [], []
        while len(ids) < 5 and tokenizer.eos_token_id not in ids:
            last = logits(model, prompt + ids)[-1]
            ids.append(int(draw(last[None], 1, torch.tensor([seed]), len(ids))[0]))
            logprobs.append(last.log_softmax(0)[ids[-1]])
        return ids, torch.stack(logprobs)

    for step in range(1, steps + 1):
        losses = []
        for row in (2 * step - 2) % 6, (2 * step - 1) % 6:
            chat = [{"role": "user", "content": PROMPTS[row]["prompt"]}]
            prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
            sampler = history[max(step - 1 - lag, 0)]
            group = [sample(sampler, prompt, seed_of((0, step, row, 0), number)) for number in range(3)]
            rewards = torch.tensor(even_share([ids for ids, _ in group]), dtype=torch.float32)
            for (ids, sampled), advantage in zip(
                group, (rewards - rewards.mean()) / (rewards.std() + 1e-4), strict=True
            ):
                now = logits(model, prompt + ids)[len(prompt) - 1 : -1].log_softmax(1)[range(len(ids)), ids]
                losses.append(-advantage * (now.detach() - sampled).exp().clamp(max=2) * now)
        optimizer.zero_grad()
        torch.cat(losses).mean().backward()
        torch.nn.utils.clip_grad_norm_(trained, 1)
        optimizer.step()
        history.append(deepcopy(model))
    return get_peft_model_state_dict(model)


def test_a_lagged_run_equals_a_plain_loop(train, llama, device):
    start, run = train(lr=0, steps=1), train(device=str(device))

    def gap_to_plain(lag):
        base = AutoModelForCausalLM.from_pretrained(llama)
        expected = plain_loop(
            PeftModel.from_pretrained(base, start.model_path, is_trainable=True, torch_device="cpu"), lag
        )
        found, origin = saved_weights(run), flat(saved_weights(start))
        return relative_gap(flat(found) - origin, flat({name: expected[name] for name in found}) - origin)

    assert gap_to_plain(lag=1) < 1e-3
    assert gap_to_plain(lag=0) > 0.1
    assert max(column(run, "sampler_truncated")) > 0


def test_the_next_rollout_is_scored_during_the_update_and_timing_changes_no_weight(train):
    done, calls = [threading.Event() for _ in range(5)], []
    done[0].set()

    def slow(completion_ids):
        """Without an overlap it would wait in vain, since it answers only once the step before its own has ended."""
        calls.append(done[len(calls)].is_set())
        assert done[len(calls) - 1].wait(60)
        return even_share(completion_ids)

    run = train(reward=slow, callbacks=lambda line: done[line["step"]].set())
    assert calls[:2] == [True, False]
    assert torch.equal(flat(saved_weights(run)), flat(saved_weights(train())))


@pytest.mark.parametrize(
    ("method", "settings"),
    [
        ("grpo", {"resample": 1, "eval_data": [{"prompt": "Held out?"}], "eval_every": 1, "beta": 0.1}),
        ("ppo", {"updates_per_rollout": 2, "steps": 8}),
        ("distill", {"adapter": "none", "lr": 1e-3}),
    ],
)
def test_a_stopped_run_resumes_bit_for_bit(train, tmp_path, method, settings):
    with stopping_after(4 if method == "ppo" else 3):
        train(method, out=tmp_path / "run", **settings)
    resumed, unbroken = tunefork.resume(tmp_path / "run"), train(method, **settings)
    assert resumed.info["earlier_stretches"][0]["until_step"] >= 2
    assert torch.equal(flat(saved_weights(resumed)), flat(saved_weights(unbroken)))
    # The first rollout has no lag, and every later one has.
    first, *_, last = column(unbroken, "sampler_gap")
    assert first < 1e-5 < 1e-3 < last


def test_a_finished_run_trains_on_as_an_unbroken_one(train):
    extended = tunefork.resume(train(steps=3), epochs=2)
    assert torch.equal(flat(saved_weights(extended)), flat(saved_weights(train(steps=6))))


def test_a_run_that_is_killed_with_a_rollout_in_flight_resumes(train, llama, tmp_path):
    (reward := tmp_path / "reward.py").write_text(REWARD)
    (hang := tmp_path / "hang").touch()
    settings = SETTINGS | {"model": str(llama), "data": str(train.data), "reward": f"{reward}:even_share"}
    script = f"import tunefork; tunefork.grpo(**{settings}, save_every=1, out='{tmp_path}/run')"
    with running([python(), "-c", script]) as process:
        wait_for(lambda: (hang.read_text() and (tmp_path / "run/checkpoints/step-2").exists()) or process.poll())
        process.kill()
        finish(process)  # The worker has the same pipes, so this also waits for its end.
    hang.unlink()
    resumed = tunefork.resume(tmp_path / "run")
    assert [each["until_step"] for each in resumed.info["earlier_stretches"]] == [2]
    assert torch.equal(flat(saved_weights(resumed)), flat(saved_weights(train(reward=settings["reward"]))))


@pytest.mark.usefixtures("warm_ranks")
@pytest.mark.parametrize("parallel", ["fsdp", pytest.param("ddp", marks=pytest.mark.exhaustive)])
def test_two_ranks_equal_one(train, parallel):
    settings = {"resample": 1, "lr": 1e-3, "workers": 0}
    two, one = train(nproc=2, parallel=parallel, **settings), train(**settings)
    assert_same_training(two, one, saved_weights(train(lr=0, steps=1)), abs=1e-6)


def test_a_rollout_that_waits_for_tools_goes_on_after_the_update_with_the_earlier_weights(train, tmp_path):
    model = save_calling_model(tmp_path / "caller")
    (quick := tmp_path / "quick.py").write_text(TOOLS)
    waits = "return __import__('time').sleep(0.4) or a + b"
    (slow := tmp_path / "slow.py").write_text(TOOLS.replace("return a + b", waits))
    settings = {"model": model, "reward": f"{quick}:messages", "max_new_tokens": 300, "max_turns": 2, "steps": 3}
    paused, finish_sampling = [], rollouts.TrainingRollouts._finish_sampling

    def noting(self):
        paused.append(self._next.drawing.needs_policy)
        return finish_sampling(self)

    expected = train(tools=quick, **settings)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(rollouts.TrainingRollouts, "_finish_sampling", noting)
        found = train(tools=slow, **settings)
    assert paused[-1]
    assert column(found, "sampler_gap") == pytest.approx(column(expected, "sampler_gap"), abs=1e-4)
    assert column(found, "grad_norm") == pytest.approx(column(expected, "grad_norm"), rel=1e-3)


def test_resampling_replaces_tied_groups_and_the_metrics_are_the_first_draws(train):
    asked = []

    def only_high_levels(completion_ids, level):
        asked.append(level[::3])
        return [number % 3 if each >= 2 else 7 for number, each in enumerate(level)]

    settings = {"reward": only_high_levels, "rollout_lag": 0, "steps": 2}
    run = train(resample=3, **settings)
    assert (asked[0], min(asked[1]) >= 2, asked[2:]) == ([0, 1], True, [[2, 3]])
    found = {name: column(run, name) for name in ("reward", "tied", "still_tied", "spare_batches")}
    assert found == {"reward": [7, 1], "tied": [1, 0], "still_tied": [0, 0], "spare_batches": [1, 0]}
    assert column(run, "grad_norm")[0] > 0 == column(train(**settings), "grad_norm")[0]
    hopeless = train(reward=lambda completions: [1] * len(completions), resample=4, steps=1)
    assert column(hopeless, "spare_batches") + column(hopeless, "still_tied") == [4, 1]


def test_the_entropy_is_the_policys(train, llama):
    run = train(steps=1, batch_size=1, group_size=400, max_new_tokens=1, temperature=0.5)
    chat = [{"role": "user", "content": PROMPTS[0]["prompt"]}]
    ids = tiny_tokenizer().apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")["input_ids"]
    logits = AutoModelForCausalLM.from_pretrained(llama)(ids).logits[0, -1] / 0.5
    assert column(run, "entropy") == pytest.approx(
        [torch.distributions.Categorical(logits=logits).entropy().item()], abs=0.2
    )


@pytest.mark.parametrize("method", ["grpo", "ppo"])
def test_a_step_whose_completions_are_all_cut_off_and_masked_has_no_gradient(train, method):
    run = train(method, mask_cut_off=True, max_new_tokens=1, steps=1, beta=0.1, updates_per_rollout=1)
    assert column(run, "cut_off") + column(run, "grad_norm") == [1, 0]


def test_a_run_that_mostly_waits_names_the_option(train, capsys, monkeypatch):
    monkeypatch.setattr(rollouts, "_SECONDS_TO_WARN", 0)
    train(rollout_lag=0, steps=1, reward=lambda completion_ids: time.sleep(1) or even_share(completion_ids))
    assert "With --rollout-lag 1" in " ".join(capsys.readouterr().err.split())


def test_a_lag_needs_rollouts(train):
    with pytest.raises(tunefork.RefusedError, match="--rollout-lag is for the student's own replies"):
        train("distill", on_policy=False, group_size=1, max_new_tokens=256)
