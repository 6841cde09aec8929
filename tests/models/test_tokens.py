"""Markers that a base model never learned, and tokens that it has no rows for."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from oracles import saved_weights, stopping_after
from peft import AutoPeftModelForCausalLM, AutoPeftModelForSequenceClassification, LoraConfig, get_peft_model
from safetensors.torch import load_file
from tiny import CHATML, tiny_model, tiny_tokenizer, uneven_pairs, write_jsonl
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

import tunefork
from tunefork._core.errors import RefusedError
from tunefork._core.sequences import TokenSequence
from tunefork._devices import Precision, choose_device
from tunefork._generation.sampling.batching import SampleGroup
from tunefork._generation.sampling.kv_cache import KvCache
from tunefork._generation.sampling.paged_decoders import FastDecoder
from tunefork._kernels import head
from tunefork._kernels.attention.paged import GatheredAttention
from tunefork._models.fast.patches import FastPath
from tunefork._models.moving import move_to
from tunefork._models.policy import Policy
from tunefork._models.saving import save_model

TEMPLATE = Path(__file__).parents[2] / "examples" / "chatml.jinja"
START, END = 1, 2
# The usual tiny model has spare rows.
VOCABULARY = len(tiny_tokenizer())
CHAT = [{"role": "user", "content": "What is the colour?"}, {"role": "assistant", "content": "red or blue"}]
NEW_MARKERS = CHATML.replace("im_start", "turn").replace("im_end", "over")
TIED_AND_UNTIED = pytest.mark.parametrize("family", ["llama", "qwen2"])


def save_base_model(folder, family="llama", blank=None, stop=0, new_tokens=(), template=None):
    """By default it has no template, and stops at <|endoftext|> only. `blank` gives the markers' rows."""
    model = tiny_model(family, vocab_size=VOCABULARY, eos_token_id=stop, pad_token_id=None)
    tokenizer = tiny_tokenizer(template)
    tokenizer.eos_token = tokenizer.pad_token = tokenizer.convert_ids_to_tokens(stop)
    tokenizer.add_tokens(list(new_tokens), special_tokens=True)
    if blank:
        for layer in (model.get_input_embeddings(), model.get_output_embeddings()):
            layer.weight.data[[START, END]] = blank(layer.weight.data)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def duplicates(weight):
    return weight[-1] * 1.01


def saved_rows(run):
    return json.loads((run.path / "model" / "adapter_config.json").read_text())["trainable_token_indices"]


@pytest.fixture
def one_reply(tmp_path):
    return write_jsonl(tmp_path / "chat.jsonl", [{"messages": CHAT}])


@pytest.fixture
def trained(monkeypatch):
    """The models that runs ended with, as they were before saving."""
    models = []

    def keep(model, *others, **named):
        models.append(model)
        save_model(model, *others, **named)

    monkeypatch.setattr("tunefork._job.trainer.save_model", keep)
    return models


@pytest.mark.slow
@TIED_AND_UNTIED
def test_a_base_model_learns_to_stop(sft, one_reply, tmp_path, family, capsys):
    base = save_base_model(tmp_path / "base", family, blank=lambda weight: 0)
    run = sft(model=base, data=one_reply, chat_template=TEMPLATE, epochs=50, lr=3e-2)
    assert "beside the adapter: <|im_start|>, <|im_end|>" in capsys.readouterr().err
    assert set(saved_rows(run)) == {"model.embed_tokens", *([] if family == "llama" else ["lm_head"])}

    folder = run.path / "model"
    model, tokenizer = AutoPeftModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    ids = tokenizer.apply_chat_template(CHAT, return_tensors="pt", return_dict=True)["input_ids"]
    assert ids[0, -2] == tokenizer.eos_token_id == END
    assert model(ids[:, :-2]).logits[0, -1].softmax(0)[END] > 0.9
    assert GenerationConfig.from_pretrained(folder).eos_token_id == [0, END]


@pytest.mark.parametrize(
    ("base", "named", "expected"),
    [
        ({"stop": END}, None, []),
        ({"stop": END, "new_tokens": ["<|spare|>"]}, None, []),
        ({"stop": 0}, None, [START, END]),
        ({"stop": END, "blank": duplicates}, None, [START, END]),
        ({"stop": END, "blank": lambda weight: weight[5:7] * 1e-4}, None, [START, END]),
        ({"stop": 0}, "<|im_end|>,<|endoftext|>", [0, END]),
        ({"stop": 0}, "none", []),
    ],
    ids=["instruct", "spare token", "other stop", "duplicates", "vanished", "named", "none"],
)
def test_which_tokens_train(sft, one_reply, tmp_path, capsys, base, named, expected):
    model = save_base_model(tmp_path / "base", template=CHATML, **base)
    run = sft(model=model, data=one_reply, train_tokens=named, plain=True)
    assert run.info["adapter"]["tokens"] == expected
    assert saved_rows(run) == ({"model.embed_tokens": expected} if expected else None)
    assert ("never learned <|im_start|>, <|im_end|>" in capsys.readouterr().err) == (named == "none")


def test_rows_are_fp32_under_loss_scaling(sft, one_reply, tmp_path, trained):
    base = save_base_model(tmp_path / "base", "qwen2")
    run = sft(model=base, data=one_reply, chat_template=TEMPLATE, precision="fp16", warmup=0)
    weights = {name: weight for name, weight in trained[0].named_parameters() if weight.requires_grad}
    assert {weight.dtype for weight in weights.values()} == {torch.float32}
    assert run.info["choices"]["chunked_head"]["value"]
    for layer in (trained[0].get_input_embeddings(), trained[0].get_output_embeddings()):
        frozen, rows = layer.original_module.weight, layer.token_adapter.trainable_tokens_delta["default"]
        assert frozen.dtype == torch.float16
        # Adam's first step moves a weight by the learning rate.
        assert (rows - frozen[[START, END]]).abs().max().item() == pytest.approx(1e-3, rel=0.05)


@pytest.mark.parametrize("family", ["llama", "qwen2", "gemma3_text", "phi"])
@pytest.mark.parametrize("way_back", ["_FrozenHead", "_RecomputedHead"])
def test_fast_paths_equal_peft_without_copying_the_matrix(family, way_back, device, monkeypatch):
    monkeypatch.setattr(head, "_FrozenHead", getattr(head, way_back))
    monkeypatch.setattr(head.ChunkedHead, "rows_at_once", lambda *_: 3)
    model = tiny_model(family)
    ids = [7, START, END]
    is_tied = model.config.tie_word_embeddings
    indices = {"embed_tokens": ids} if is_tied else {"embed_tokens": ids, "lm_head": ids[1:]}
    model = get_peft_model(model, LoraConfig(target_modules=["q_proj"], trainable_token_indices=indices)).eval()
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data += torch.randn_like(weight) * 0.1
    tokens = torch.tensor([START, 9, 7, END, 30, START, 7, 11, END])
    logits = model(tokens[None]).logits[0]
    expected = (logits[:-1] / 0.7).log_softmax(1).gather(1, tokens[1:, None])[:, 0]
    factors = torch.linspace(-1, 2, len(expected))
    gradients = torch.autograd.grad(expected @ factors, [each for each in model.parameters() if each.requires_grad])

    policy = Policy(model, choose_device(str(device)).value, Precision("fp32"))
    move_to(policy, policy.device)
    policy.patches.use(FastPath)
    monkeypatch.delattr("peft.tuners.trainable_tokens.TrainableTokensLayer.get_merged_weights")
    found = policy([TokenSequence(tokens.numpy().astype(np.int32), np.arange(len(tokens)) > 0)], 0.7)
    (found * factors.to(device)).sum().backward()
    torch.testing.assert_close(found.cpu(), expected, atol=1e-5, rtol=1e-5)
    for weight, gradient in zip(policy.trainable().values(), gradients, strict=True):
        assert (weight.grad.cpu() - gradient).norm() < 1e-5 * gradient.norm()

    decoder = FastDecoder(
        policy,
        [SampleGroup(tokens[:-1].numpy().astype(np.int32), (0,), 0, range(1))],
        KvCache(GatheredAttention),
        lambda: None,
    )
    with torch.no_grad():
        sampled = torch.cat([decoder.start(), decoder.advance(tokens[-1:].to(device))])
    torch.testing.assert_close(sampled.cpu(), logits[-2:], atol=1e-5, rtol=1e-5)


@pytest.mark.slow
@TIED_AND_UNTIED
@pytest.mark.parametrize("adapter", ["lora", "none"])
def test_new_rows_train_and_reload(sft, one_reply, tmp_path, trained, family, adapter):
    new = ["<|turn|>", "<|over|>", "<|unused|>"]
    base = save_base_model(tmp_path / "base", family, new_tokens=new, template=NEW_MARKERS)
    folder = sft(model=base, data=one_reply, adapter=adapter, warmup=0).path / "model"
    reloaded = (AutoModelForCausalLM if adapter == "none" else AutoPeftModelForCausalLM).from_pretrained(folder)
    ids = torch.arange(VOCABULARY - 4, VOCABULARY + 3)[None]
    torch.testing.assert_close(reloaded(ids).logits, trained[0](ids).logits, atol=1e-5, rtol=0)

    embedding, output = reloaded.get_input_embeddings().weight, reloaded.get_output_embeddings().weight
    assert torch.equal(embedding, output) == (family == "llama")
    first = AutoModelForCausalLM.from_pretrained(base).get_output_embeddings().weight.mean(0)
    assert (output[VOCABULARY:] - first).abs().max().item() == pytest.approx(1e-3, rel=0.05)
    if adapter == "lora":
        assert max(map(len, load_file(folder / "adapter_model.safetensors").values())) < VOCABULARY


@pytest.mark.slow
def test_a_resume_keeps_the_rows_tied_on_any_device(sft, tmp_path, device):
    base = save_base_model(tmp_path / "base", new_tokens=["<|turn|>", "<|over|>"], template=NEW_MARKERS)
    with stopping_after(1):
        sft(model=base, batch_size=7, device=str(device), out=tmp_path / "run")
    resumed, whole = tunefork.resume(tmp_path / "run"), sft(model=base, batch_size=7)
    assert resumed.info["adapter"]["tokens"] == [VOCABULARY, VOCABULARY + 1]
    torch.testing.assert_close(saved_weights(resumed), saved_weights(whole), atol=2e-5, rtol=0)


def test_markers_that_are_no_tokens_stay_text_unless_named(sft, one_reply, tmp_path, capsys):
    template = tmp_path / "template.jinja"
    template.write_text(NEW_MARKERS)
    settings = {"model": save_base_model(tmp_path / "base"), "data": one_reply, "chat_template": template}
    as_text = sft(**settings, plain=True)
    assert "--train-tokens '<|turn|>,<|over|>' makes them tokens" in capsys.readouterr().err
    assert saved_rows(as_text) is None
    assert GenerationConfig.from_pretrained(as_text.path / "model").eos_token_id == [0]

    named = sft(**settings, plain=True, train_tokens="<|turn|>,<|over|>")
    assert saved_rows(named) == {"model.embed_tokens": [VOCABULARY, VOCABULARY + 1]}
    assert AutoTokenizer.from_pretrained(named.path / "model").eos_token == "<|over|>"
    with pytest.raises(RefusedError, match="goes on training the tokens that it has"):
        sft(model=named.path, data=one_reply, train_tokens="<|turn|>")


@pytest.mark.parametrize(
    ("named", "cause"),
    [("<|ovr|>", "Check its spelling"), ("none", "cannot train new ones"), ("none,<|over|>", "either")],
)
def test_refusals(sft, one_reply, tmp_path, named, cause):
    base = save_base_model(tmp_path / "base", new_tokens=["<|turn|>", "<|over|>"], template=NEW_MARKERS)
    with pytest.raises(RefusedError, match=cause):
        sft(model=base, data=one_reply, train_tokens=named)


@TIED_AND_UNTIED
def test_a_reward_model_trains_the_embedding_only(tmp_path, trained, family):
    base = save_base_model(tmp_path / "base", family, blank=duplicates, template=CHATML)
    data = write_jsonl(tmp_path / "pairs.jsonl", uneven_pairs(2))
    run = tunefork.reward(model=base, data=data, out=tmp_path / "run", device="cpu", precision="fp32", lr=1e-2)
    assert saved_rows(run) == {"model.embed_tokens": [START, END]}
    reloaded = AutoPeftModelForSequenceClassification.from_pretrained(run.path / "model", num_labels=1)
    ids = torch.tensor([[START, 9, END, 12]])
    torch.testing.assert_close(reloaded(ids).logits, trained[0](ids).logits, atol=1e-5, rtol=0)
