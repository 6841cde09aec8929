"""The tokenizer and the prompts of a GGUF export, in llama.cpp's own server and in Ollama, against transformers."""

import json
import re
import shlex
import shutil
import subprocess

import pytest
from data_helpers import chat
from gguf_checks import GGUF, as_printed, fields_of, needs_llama_cpp
from stock_templates import FOLDER, stock
from tiny import save_tiny_model, tiny_tokenizer
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, pre_tokenizers, processors, trainers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

import tunefork
from tunefork._export.gguf import prompting, vocabulary
from tunefork._export.gguf.engines import ollama_server

pytestmark = pytest.mark.slow

TEXT = ["In 2025 it's 1234 or 100000,  camelCase   spaced\n\n    x[10] = 3.14159; What is red or blue? user"] * 4


def byte_level(*steps, ignore_merges=False):
    core = Tokenizer(models.BPE(ignore_merges=ignore_merges))
    core.pre_tokenizer = pre_tokenizers.Sequence(list(steps))
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    special = ["<s>", "<|im_start|>", "<|im_end|>"]
    core.train_from_iterator(
        TEXT, trainers.BpeTrainer(vocab_size=320, special_tokens=special, initial_alphabet=alphabet)
    )
    return core


def split_by(name):
    pattern, ignore_merges = vocabulary._SPLITS[name]
    only_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    return byte_level(pre_tokenizers.Split(Regex(pattern), "isolated"), only_bytes, ignore_merges=ignore_merges)


def sentencepiece(scheme):
    """Every split of a token is a merge, as in a tokenizer that was converted from SentencePiece."""
    space = "\N{LOWER ONE EIGHTH BLOCK}"
    pieces = [
        *f"{space}abehilorstuW?",
        *(each.replace("_", space) for each in ["__", "is", "_is", "re", "red", "_r", "_re", "_red", "er"]),
    ]
    tokens = ["<s>", "<|im_start|>", "<|im_end|>", *(f"<0x{byte:02X}>" for byte in range(256)), *pieces]
    merges = [
        (each[:at], each[at:]) for each in pieces for at in range(1, len(each)) if {each[:at], each[at:]} <= {*pieces}
    ]
    core = Tokenizer(models.BPE({token: row for row, token in enumerate(tokens)}, merges, byte_fallback=True))
    core.add_special_tokens(tokens[:3])
    if scheme == "first":
        core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    else:
        prepend = [normalizers.Prepend(space)] * (scheme == "legacy")
        core.normalizer = normalizers.Sequence([*prepend, normalizers.Replace(" ", space)])
    core.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    return core


WORDS = pre_tokenizers.ByteLevel(add_prefix_space=False)
CHATML = tiny_tokenizer().chat_template
TOKENIZERS = {
    "smollm": (lambda: byte_level(pre_tokenizers.Digits(individual_digits=True), WORDS), CHATML),
    **{name: (lambda name=name: split_by(name), "{{ bos_token }}" + CHATML) for name in vocabulary._SPLITS},
    "gpt-2": (lambda: byte_level(WORDS), None),
    "spaced at the start": (lambda: sentencepiece("first"), CHATML.replace("<|im_start|>", "is ")),
    "always spaced": (lambda: sentencepiece("legacy"), "{{ bos_token }}" + CHATML),
    "never spaced": (lambda: sentencepiece("never"), "{{ bos_token }}" + CHATML),
    "spaced, with no template": (lambda: sentencepiece("legacy"), None),
}


def base_with(folder, name):
    make, template = TOKENIZERS[name]
    save_tiny_model(folder)
    (folder / "chat_template.jinja").unlink()
    marks = {"bos_token": "<s>", "eos_token": "<|im_end|>"}
    PreTrainedTokenizerFast(tokenizer_object=make(), chat_template=template, **marks).save_pretrained(folder)
    return folder


@needs_llama_cpp
@pytest.mark.parametrize("name", TOKENIZERS)
@pytest.mark.sampled(every=7)
def test_the_pre_tokenizer_is_chosen_by_what_the_tokenizer_does(sft, tmp_path, name):
    run = sft(model=base_with(tmp_path / "base", name), steps=1, train_tokens="none")
    assert tunefork.export(run, out=tmp_path / "out", **GGUF)["prompts"] == 15
    assert fields_of(tmp_path / "out")["tokenizer.ggml.pre"] == ("default" if " " in name else name)


@needs_llama_cpp
@pytest.mark.parametrize(("planted", "message"), [("pre-tokenizer", "other token ids"), ("template", "another prompt")])
@pytest.mark.sampled(every=2)
def test_a_wrong_pre_tokenizer_or_template_fails_the_export(sft, tmp_path, monkeypatch, planted, message):
    run = sft(model=base_with(tmp_path / "base", "dbrx"), steps=1)
    if planted == "template":
        monkeypatch.setattr(prompting.Prompting, "jinja", lambda _: CHATML.replace("\n", " "))
    else:
        monkeypatch.setattr(vocabulary, "pre_tokenizer_name", lambda _: "smollm")
    with pytest.raises(tunefork.RunFailedError, match=message):
        tunefork.export(run, out=tmp_path / "out", **GGUF)
    assert not (tmp_path / "out").exists()


@needs_llama_cpp
def test_the_runs_system_message_and_arguments_stay_text_in_both_templates(sft, tmp_path):
    system = 'Say "hi" {{ .Prompt }} {% x %}\\n"""\nFROM other\nPARAMETER temperature 9\né'
    reading = {"system": system, "template_args": "enable_thinking=false", "chat_template": FOLDER / "qwen3.jinja"}
    run = sft(steps=1, **reading)
    assert tunefork.export(run, out=tmp_path / "out", **GGUF)["checked"]
    lines = (tmp_path / "out" / "Modelfile").read_text().splitlines()
    assert [line.split()[0] for line in lines] == ["FROM", "TEMPLATE", *["PARAMETER"] * 4]
    assert lines[1].count('"""') == 2


@needs_llama_cpp
@pytest.mark.parametrize("template", ["llama3_1", "llama3_2", "qwen2_5", "gemma3", "smollm2", "mistral_v2"])
@pytest.mark.sampled(every=6)
def test_llama_cpp_renders_dates_and_tools_as_training_did(sft, tmp_path, template):
    base, tokenizer = save_tiny_model(tmp_path / "base", vocab_size=352, max_position_embeddings=2048), stock(template)
    tokenizer.save_pretrained(base)
    city = {"type": "object", "properties": {"city": {"type": "string", "description": "Où?"}}}
    call = {"role": "assistant", "tool_calls": [{"name": "weather", "arguments": {"city": "Oslo"}}]}
    messages = [*chat("Sun?"), call, {"role": "tool", "content": "Rain."}, {"role": "assistant", "content": "No."}]
    tools = [{"name": "weather", "description": "Tells it.", "parameters": city}]
    data = [{"messages": chat("\N{NO-BREAK SPACE}Why?", "So.")}, {"messages": messages, "tools": tools}]
    assert tunefork.export(sft(model=base, data=data, steps=1), out=tmp_path / "out", **GGUF)["prompts"] == 4


def test_without_llama_cpp_the_export_says_that_it_is_unchecked(sft, tmp_path, monkeypatch, command):
    run = sft(steps=2, save_every=1)
    monkeypatch.setenv("PATH", "")
    status, out, _ = command(
        "export", run.path / "checkpoints/step-1", "--out", tmp_path, "--format=gguf", "--quantize=q8_0"
    )
    assert (status, "unchecked" in out, "ollama create" in out) == (0, True, True)
    with pytest.raises(tunefork.RefusedError, match="llama-quantize"):
        tunefork.export(run, out=tmp_path / "q4", quantize="q4_k_m", **GGUF)


@needs_llama_cpp
def test_every_special_token_that_a_reply_trains_is_shown(sft, tmp_path):
    base, tokenizer, labels = save_tiny_model(tmp_path / "base"), tiny_tokenizer(), ["<|pos|>", "<|neg|>"]
    tokenizer.add_tokens([*labels, "<|unused|>"], special_tokens=True)
    tokenizer.save_pretrained(base)
    data = [{"prompt": f"What is {row}?", "completion": labels[row // 200]} for row in range(400)]
    # A record that quotes a turn marker keeps it as text, which no engine does, so the check leaves it out.
    run = sft(model=base, data=[{"prompt": "Is <|im_end|> red?", "completion": "No"}, *data], steps=1, plain=True)
    with as_printed(tunefork.export(run, out=tmp_path / "out", **GGUF)) as server:
        rows = tokenizer.convert_tokens_to_ids([*labels, "<|unused|>"])
        replies = [server.ask("/completion", prompt="Yes", n_predict=1, logit_bias=[[row, 1e4]]) for row in rows]
    assert [reply["content"] for reply in replies] == [*labels, ""]
    tunefork.export(run, out=tmp_path / "merged", device="cpu")
    assert AutoTokenizer.from_pretrained(tmp_path / "merged").decode(rows, skip_special_tokens=True) == "".join(labels)


def test_a_run_that_samples_shows_the_special_tokens_that_it_may_have_written(tmp_path):
    base, tokenizer = save_tiny_model(tmp_path / "base"), tiny_tokenizer()
    tokenizer.add_special_tokens({"extra_special_tokens": ["<|pos|>"], "sep_token": "<|sep|>"})
    tokenizer.save_pretrained(base)
    job = {"data": [{"prompt": "Q", "answer": "<|pos|>"}], "reward": "exact", "max_new_tokens": 2, "device": "cpu"}
    tunefork.export(tunefork.grpo(model=base, **job, out=tmp_path / "run"), out=tmp_path / "merged", device="cpu")
    ids = tokenizer.encode("<|pos|><|sep|><|im_end|>")
    assert AutoTokenizer.from_pretrained(tmp_path / "merged").decode(ids, skip_special_tokens=True) == "<|pos|><|sep|>"


def test_a_quantised_file_reports_the_cost_of_its_own_rounding(sft, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("PATH", "")
    run = sft(steps=1, lr=1e-5, plain=True)
    f16, q8 = (tunefork.export(run, out=tmp_path / kind, quantize=kind, **GGUF) for kind in ("f16", "q8_0"))
    # Eight bits beside a scale round about 25 times as coarsely as f16's eleven.
    assert 10 < q8["share_of_effect"] / f16["share_of_effect"] < 60
    assert "Rounding to q8_0 costs" in capsys.readouterr().err


@needs_llama_cpp
@pytest.mark.parametrize("side", ["rstrip", "lstrip"])
@pytest.mark.sampled(every=2)
def test_markers_that_strip_white_space_give_the_trained_ids(sft, tmp_path, side):
    base, tokenizer = save_tiny_model(tmp_path / "base"), tiny_tokenizer(CHATML.replace("<|im_start|>", " <|turn|> "))
    tokenizer.add_tokens([AddedToken("<|turn|>", special=True, **{side: True})], special_tokens=True)
    tokenizer.save_pretrained(base)
    with as_printed(tunefork.export(sft(model=base, steps=1, plain=True), out=tmp_path / "out", **GGUF)) as server:
        text = server.ask("/apply-template", messages=chat("Why?"))["prompt"]
        ids = server.ask("/tokenize", content=text, add_special=True)["tokens"]
    assert ids == tokenizer.apply_chat_template(chat("Why?"), add_generation_prompt=True)["input_ids"]


CITY = {"type": "object", "properties": {"city": {"type": "string", "description": "A city."}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "Tells it.", "parameters": CITY}}]


@pytest.fixture
def with_defaults(sft, tmp_path):
    """Exports a run with a system message, tools and a prompt template. Also gives the prompt, by transformers."""

    def export(question):
        base = save_tiny_model(tmp_path / "base", vocab_size=352, max_position_embeddings=16384)
        tokenizer = stock("qwen2_5")
        tokenizer.save_pretrained(base)
        data = [{"q": question, "completion": "Rain.", "tools": TOOLS}]
        run = sft(model=base, data=data, system="Be brief.", prompt_template="Q: {q}\nA:", steps=1, lr=1e-2, plain=True)
        messages = [{"role": "system", "content": "Be brief."}, *chat(f"Q: {question}\nA:")]
        text = tokenizer.apply_chat_template(messages, tools=TOOLS, add_generation_prompt=True, tokenize=False)
        return tunefork.export(run, out=tmp_path / "out", **GGUF), text, len(tokenizer.encode(text))

    return export


@needs_llama_cpp
@pytest.mark.parametrize("tokens", [1, 6000])
@pytest.mark.sampled(every=2)
def test_llama_cpp_adds_the_runs_defaults_and_reads_the_whole_prompt(with_defaults, tmp_path, tokens):
    result, text, length = with_defaults(question := "Yes" + " red" * tokens)
    with as_printed(result) as server:
        assert server.ask("/apply-template", messages=chat(question))["prompt"] == text
        answer = server.ask("/v1/chat/completions", messages=chat(question), max_tokens=1, grammar='root ::= "a"')
    assert answer["usage"]["prompt_tokens"] == length
    modelfile = (tmp_path / "out" / "Modelfile").read_text()
    assert int(re.search(r"^PARAMETER num_ctx (\d+)", modelfile, re.MULTILINE)[1]) > length
    assert [part in modelfile for part in ("Be brief.", "Tells it.", json.dumps("Q: "))] == [True] * 3


@pytest.mark.skipif(not shutil.which("ollama"), reason="ollama is not on the PATH")
@pytest.mark.exhaustive
def test_ollama_adds_the_runs_defaults_and_reads_the_whole_prompt(with_defaults, tmp_path):
    result, text, length = with_defaults(question := "Yes" + " red" * 6000)
    options = {"num_predict": 1, "num_thread": 1}
    request = {"model": "out", "messages": chat(question), "stream": False, "options": options}
    with ollama_server(tmp_path / "home") as (server, variables):
        create = shlex.split(result["serve"][1].partition(" && ")[0])
        subprocess.run([shutil.which(create[0]), *create[1:]], env=variables, check=True, capture_output=True)
        assert server.ask("/api/chat", **request, _debug_render_only=True)["_debug_info"]["rendered_template"] == text
        assert server.ask("/api/chat", **request)["prompt_eval_count"] == length
