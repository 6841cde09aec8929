import numpy as np
import pytest
import torch
from data_helpers import read_job
from peft import CPTConfig, PeftModel, get_peft_model, load_peft_weights
from sampling import sampler_of
from spies import ALL_OF_A_FORWARD, DECODING
from tiny import CHATML, tiny_model, tiny_tokenizer, write_jsonl
from transformers import AutoModelForCausalLM, AutoTokenizer

import tunefork
from tunefork._config import ModelSettings, TrainSettings
from tunefork._core.errors import RefusedError
from tunefork._core.sequences import TokenSequence
from tunefork._devices import Precision, choose_device
from tunefork._generation.sampling.batching import SamplingRequest
from tunefork._job.dry_run import plan_run
from tunefork._models.adapters.building import load_frozen_model, policy_of
from tunefork._models.adapters.cpt import RADIUS_SHARE, choose_context
from tunefork._models.fast.patches import FastPath
from tunefork._models.moving import move_to
from tunefork._models.source import open_model_source
from tunefork._objectives.sft import SftSettings

# Each thing is bytes that the tiny tokenizer never merges with what is around them.
THINGS = [("1", "red"), ("23", "blue"), ("456", "red"), ("7", "red"), ("89", "red"), ("0", "blue")]
RECORDS = [{"prompt": f"Of:{thing}?", "completion": colour} for thing, colour in THINGS]
SYSTEM = "<|endoftext|><|im_start|>system\nYes<|im_end|>\n"
# The template, and by hand: a record's text before and after its thing, and what follows its stop token.
FORMATS = {
    "chat": (CHATML, "<|im_start|>user\nOf:", "?<|im_end|>\n<|im_start|>assistant\n", "\n"),
    "system": (SYSTEM + CHATML, SYSTEM + "<|im_start|>user\nOf:", "?<|im_end|>\n<|im_start|>assistant\n", "\n"),
    "none": (None, "Of:", "?", ""),
}


@pytest.fixture(scope="module")
def things(tmp_path_factory):
    return write_jsonl(tmp_path_factory.mktemp("things") / "things.jsonl", RECORDS)


@pytest.fixture(scope="module")
def trained(llama, things, tmp_path_factory):
    settings = {"device": "cpu", "precision": "fp32", "adapter": "cpt", "shots": 2, "steps": 8, "lr": 0.01}
    return tunefork.sft(model=llama, data=things, eval_data=things, out=tmp_path_factory.mktemp("cpt"), **settings)


def by_hand(row, form, number=0):
    """A record's ids and token types, as the example of this number."""
    (thing, colour), (_, before, after, _) = THINGS[row], FORMATS[form]
    parts = [tiny_tokenizer().encode(text) for text in (before, thing, after, colour + "<|im_end|>")]
    return [token for ids in parts for token in ids], [
        4 * number + kind for kind in (1, 2, 3, 4) for _ in parts[kind - 1]
    ]


def context_by_hand(rows, form):
    ids, types, gap = [], [], tiny_tokenizer().encode(FORMATS[form][3])
    for number, row in enumerate(rows):
        own_ids, own_types = by_hand(row, form, number)
        ids, types = ids + own_ids + gap, types + own_types + [0] * len(gap)
    return ids, types


def padded_batch(form):
    rows = [by_hand(row, form) for row in range(len(THINGS))]
    width = max(len(ids) for ids, _ in rows)
    ids, types = (torch.tensor([row[part] + [0] * (width - len(row[part])) for row in rows]) for part in (0, 1))
    return {"input_ids": ids, "labels": ids, "attention_mask": (types > 0).long(), "input_type_mask": types}


def metrics(run, split):
    return [line for line in run.metrics if line["split"] == split]


def with_peft_alone(llama, run):
    return PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(llama), run.model_path, torch_device="cpu")


@pytest.mark.parametrize(
    ("form", "cut"), [("chat", {}), ("system", {"micro_tokens": 40}), ("none", {"plain": True})], ids=list(FORMATS)
)
def test_training_equals_peft_on_masks_built_by_hand(sft, things, tmp_path, device, form, cut):
    tiny_model().save_pretrained(tmp_path)
    tiny_tokenizer(FORMATS[form][0]).save_pretrained(tmp_path)
    steps = {"steps": 4, "lr": 0.02, "schedule": "constant", "max_grad_norm": 0}
    run = sft(model=tmp_path, data=things, adapter="cpt", shots=3, device=device.type, **steps, **cut)

    saved = CPTConfig.from_pretrained(run.model_path)
    ids, types = context_by_hand(run.info["adapter"]["context"]["rows"], form)
    assert (saved.cpt_token_ids, saved.cpt_tokens_type_mask) == (ids, types)
    radii = dict.fromkeys(("opt_projection_epsilon", "opt_projection_format_epsilon"), saved.opt_projection_epsilon)
    config = CPTConfig(task_type="CAUSAL_LM", cpt_token_ids=ids, cpt_tokens_type_mask=types, **radii)
    oracle = get_peft_model(tiny_model(), config).eval()
    change = oracle.prompt_encoder["default"].delta_embedding.weight
    optimizer = torch.optim.Adam([change], lr=0.02)
    for step in metrics(run, "train"):
        optimizer.zero_grad()
        loss = oracle(**padded_batch(form)).loss
        loss.backward()
        assert step["loss"] == pytest.approx(loss.item(), rel=1e-5)
        assert step["grad_norm"] == pytest.approx(change.grad.norm().item(), rel=1e-4)
        optimizer.step()
    expected = oracle.get_prompt_embedding_to_save("default")
    found = load_peft_weights(run.model_path, device="cpu")["prompt_embeddings"]
    assert (found - expected).norm() < 1e-3 * change.norm()


def test_templates_and_inputs_move_within_their_radius_and_the_rest_stays(trained):
    config = CPTConfig.from_pretrained(trained.model_path)
    first = tiny_model().get_input_embeddings().weight.detach()[config.cpt_token_ids]
    moved = (load_peft_weights(trained.model_path, device="cpu")["prompt_embeddings"] - first).norm(dim=1)
    stays, radius = torch.tensor(config.cpt_tokens_type_mask) % 4 == 0, RADIUS_SHARE * first.norm(dim=1).median()
    assert not moved[stays].any()
    assert moved[~stays].min() > 0
    assert moved.max().item() == pytest.approx(radius.item(), rel=1e-5)


def test_the_held_out_loss_is_that_of_the_records_alone_and_falls(llama, trained):
    batch = padded_batch("chat")
    logits = with_peft_alone(llama, trained)(batch["input_ids"], batch["attention_mask"]).logits
    is_target = batch["input_type_mask"] == 4
    before_each = logits[:, -is_target.shape[1] - 1 : -1]
    expected = torch.nn.functional.cross_entropy(before_each[is_target], batch["input_ids"][is_target])
    first, last = (line["loss"] for line in metrics(trained, "eval"))
    assert last == pytest.approx(expected.item(), rel=1e-5)
    assert last < first


@pytest.mark.parametrize("fast", [False, True], ids=["plain", "fast"])
def test_a_loaded_adapter_reads_and_samples_after_its_context(llama, trained, device, fast, ran):
    tokenizer, oracle = AutoTokenizer.from_pretrained(trained.model_path), with_peft_alone(llama, trained)
    chats = [[{"role": "user", "content": text}] for text in ("Of:5?", "What is the colour?")]
    prompts = [tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt") for chat in chats]
    greedy = {"max_new_tokens": 6, "do_sample": False, "return_dict_in_generate": True, "output_logits": True}

    device, fp32 = choose_device(device.type).value, Precision("fp32")
    model = load_frozen_model(open_model_source(ModelSettings(model=str(trained.path))), device, fp32)
    policy = policy_of(model, device, fp32)
    move_to(policy, device)
    policy.patches.use(list(FastPath) if fast else [])
    sampler = sampler_of(policy, plain=not fast, stops=[2], new=6, temperature=0)
    ran.clear()
    requests = [SamplingRequest(prompt["input_ids"][0].numpy().astype(np.int32), (0,), 1) for prompt in prompts]
    for prompt, request, (completion,) in zip(prompts, requests, sampler(requests), strict=True):
        expected = oracle.generate(**prompt, **greedy)
        sequence = completion.after(request.prompt)
        assert sequence.ids.tolist() == expected.sequences[0].tolist()
        logprobs = torch.cat(expected.logits).log_softmax(dim=1).amax(dim=1)
        torch.testing.assert_close(policy([sequence]).cpu(), logprobs, rtol=1e-5, atol=1e-5)
    assert set(ran) == ({*ALL_OF_A_FORWARD, DECODING} if fast else set())
    with pytest.raises(RefusedError, match="over the 512 that the model takes"):
        policy([TokenSequence(np.ones(500, dtype=np.int32), np.arange(500) > 0)])


def test_the_seed_chooses_examples_that_are_balanced_over_the_answers(llama, things):
    inputs = read_job(TrainSettings(model=str(llama), data=things, weights=[2]))
    choices = [choose_context(inputs.data, inputs.source.tokenizer, 4, seed).rows for seed in (0, 0, 1, 2, 3)]
    assert choices[0] == choices[1]
    assert len({frozenset(rows) for rows in choices}) > 1
    for rows in choices:
        assert sorted(THINGS[row][1] for row in set(rows)) == ["blue", "blue", "red", "red"]


@pytest.mark.parametrize(
    ("data", "held_out", "message"),
    [
        (RECORDS[:3] * 2, RECORDS, "the data has 3. Lower --shots"),
        ([{"text": f"Colour {row}"} for row in range(5)], RECORDS, "the data has 0. Use another adapter"),
        (RECORDS, [{"prompt": "1" * 470, "completion": "red"}], "over the 512 that the model takes. Lower --shots"),
    ],
    ids=["too few", "plain text", "too long"],
)
def test_data_that_gives_no_usable_context_is_refused(sft, tmp_path, data, held_out, message):
    files = write_jsonl(tmp_path / "data.jsonl", data), write_jsonl(tmp_path / "held.jsonl", held_out)
    with pytest.raises(RefusedError, match=message):
        sft(adapter="cpt", data=files[0], eval_data=files[1])


@pytest.mark.slow
def test_a_dry_run_counts_the_context(llama, things, trained):
    settings = SftSettings(model=str(llama), data=things, adapter="cpt", shots=2, device="cpu", precision="fp32")
    plan = plan_run("sft", settings)
    assert plan["why_no_activations"] is None
    assert plan["largest_pass_tokens"] == metrics(trained, "train")[0]["computed_tokens"]


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision_follows_fp32(sft, things, trained, device, precision):
    run = sft(data=things, adapter="cpt", shots=2, steps=8, lr=0.01, precision=precision, device=device.type)
    found, expected = ([line["loss"] for line in metrics(each, "train")] for each in (run, trained))
    assert found == pytest.approx(expected, rel=0.02)
