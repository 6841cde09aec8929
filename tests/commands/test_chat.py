"""`tunefork chat`, against transformers' `generate`."""

import json
import shutil
import signal
from itertools import count

import pytest
import torch
from inference_oracles import CPU, TOKENIZER, asking, generated, loaded, user
from spies import DECODING
from tiny import save_tiny_model, tiny_tokenizer
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

import tunefork
from tunefork._core.terminal import printable
from tunefork._evaluation.chatting import Detokenizer
from tunefork._generation.sampling import Sampler
from tunefork._job import building


def test_greedy_chat_is_generate(llama, tuned, device, ran):
    system = {"role": "system", "content": "Be red."}
    expected = generated(loaded(llama, tuned), asking(system, user("Why?")), 12)
    options = {"max_new_tokens": 12, "device": str(device), "precision": "fp32"}
    assert tunefork.chat(tuned, "Why?", system="Be red.", **options) == expected
    # The start-up check decodes two tokens.
    assert ran[DECODING] > 2
    assert tunefork.chat(tuned, [system, user("Why?")], **options) == expected


def test_sampling_follows_the_seed(llama):
    a, b, c = (tunefork.chat(llama, "Why?", temperature=1, seed=seed, max_new_tokens=8, **CPU) for seed in (1, 1, 2))
    assert a == b != c


def test_a_reply_ends_at_any_of_the_models_stop_tokens(llama, tmp_path):
    ids, model = asking(user("Why?")), loaded(llama)
    reply = model.generate(input_ids=torch.tensor([ids]), max_new_tokens=12, do_sample=False)[0, len(ids) :].tolist()
    folder = shutil.copytree(llama, tmp_path / "stops")
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [reply[-1]]}))
    expected = TOKENIZER.decode(reply[: reply.index(reply[-1])])
    assert tunefork.chat(folder, "Why?", max_new_tokens=20, **CPU) == expected


@pytest.fixture
def scripted(monkeypatch):
    """Makes the model say `script["reply"]`, in which None is Ctrl-C, and notes its prompts."""
    script, stream = {"prompts": []}, Sampler.stream

    def replaced(sampler, request, on_token):
        script["prompts"].append(request.prompt.tolist())
        for token in script.get("reply", []):
            signal.raise_signal(signal.SIGINT) if token is None else on_token(token)
        return stream(sampler, request, (lambda _: None) if "reply" in script else on_token)

    monkeypatch.setattr(Sampler, "stream", replaced)
    return script


def test_a_conversation_through_stdin_remembers_its_turns(llama, tuned, command, scripted):
    model = loaded(llama, tuned)
    first = generated(model, asking(user("Why?")), 6)
    ids = asking(user("Why?"), {"role": "assistant", "content": first}, user("Red or blue?"))
    status, out, err = command("chat", tuned.path, "--max-new-tokens", 6, stdin="Why?\n\nRed or blue?\n")
    assert (status, out) == (0, printable(f"{first}\n{generated(model, ids, 6)}\n"))
    assert scripted["prompts"][1] == ids
    assert "cut off after 6 tokens" in err


def test_a_reply_stays_text_and_a_whole_stdin_can_be_the_prompt(llama, command, scripted):
    scripted["reply"] = TOKENIZER.encode("\x1b[2J[red]\t\N{SNOWMAN}")
    _, out, _ = command("chat", llama, "--prompt", "-", "--max-new-tokens", 1, stdin="a\nb\n")
    assert (out, scripted["prompts"]) == ("\\x1b[2J[red]\t\N{SNOWMAN}\n", [asking(user("a\nb"))])


def test_on_a_terminal_the_chat_outlasts_ctrl_c_and_a_full_context(llama, command, scripted):
    scripted["reply"] = [*TOKENIZER.encode("red"), None]
    lines = "a\nb\n" + "q" * 600 + "\nc\n"
    status, out, err = command("chat", llama, stdin=lines, is_terminal=True)
    assert (status, out, "the model takes 512" in err) == (0, "red\n" * 3, True)
    kept = asking(user("a"), {"role": "assistant", "content": "red"}, user("b"))
    assert scripted["prompts"] == [asking(user("a")), kept, asking(user("c"))]
    assert command("chat", llama, stdin=lines)[:2] == (130, "red\n")


def test_a_reply_stops_at_the_end_of_the_context(tmp_path, capsys):
    folder, ids = save_tiny_model(tmp_path, "gpt2", n_positions=32), asking(user("Why?"))
    assert tunefork.chat(folder, "Why?", **CPU) == generated(loaded(folder), ids, 32 - len(ids))
    assert "by the model's context" in capsys.readouterr().err


@pytest.mark.parametrize(("name", "ending"), [("prompt", ""), ("instruction", "\n")])
@pytest.mark.slow
def test_without_a_template_the_prompt_is_that_of_training(train, tmp_path, scripted, name, ending):
    folder, tokenizer = save_tiny_model(tmp_path), tiny_tokenizer(chat_template=None)
    opening = processors.TemplateProcessing(single="<|endoftext|> $A", special_tokens=[("<|endoftext|>", 0)])
    tokenizer.backend_tokenizer.post_processor = opening
    (folder / "chat_template.jinja").unlink()
    tokenizer.save_pretrained(folder)
    run = train("sft", [{name: "Why?", "completion": "Red"}], model=folder, steps=1, eval_data=None)
    ids = [0, *TOKENIZER.encode("Why?" + ending)]
    assert tunefork.chat(run, "Why?", max_new_tokens=4, **CPU) == generated(loaded(folder, run), ids, 4)
    assert scripted["prompts"] == [ids]
    with pytest.raises(tunefork.RefusedError, match="need a chat template"):
        tunefork.chat(run, "Why?", system="Be red.")


def test_text_is_never_torn_inside_a_character_and_keeps_its_first_space():
    text, detokenizer = "é \N{SNOWMAN}\N{GRINNING FACE}", Detokenizer(TOKENIZER, continues_text=False)
    assert list(filter(None, map(detokenizer.add, TOKENIZER.encode(text)))) == list(text)
    core = Tokenizer(models.WordLevel(dict(zip(["▁a", "▁red"], count())), unk_token="▁a"))
    core.pre_tokenizer, core.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    assert Detokenizer(PreTrainedTokenizerFast(tokenizer_object=core), continues_text=True).add(1) == " red"


@pytest.mark.parametrize(
    ("prompt", "cause"),
    [
        (" ", "nothing to answer"),
        ([{"role": "assistant", "content": "b"}], "nothing to answer"),
        ([{"role": "wizard", "content": "a"}], "unknown role"),
        ("\udc80", "not valid text"),
        ("q" * 600, "the model takes 512"),
    ],
    ids=["blank", "unasked", "role", "bytes", "long"],
)
def test_chat_refuses_before_the_weights_load(llama, monkeypatch, prompt, cause):
    monkeypatch.delattr(building, "load_frozen_model")
    with pytest.raises(tunefork.RefusedError, match=cause):
        tunefork.chat(llama, prompt)
