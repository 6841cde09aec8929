"""`--context-length`, against transformers alone with RoPE parameters that are written out here."""

import json
import shlex

import gguf
import pytest
import torch
from families import FAMILIES, published_class, save_family
from oracles import column, eager_logprobs, relative_gap
from peft import AutoPeftModelForCausalLM, PeftModel
from tiny import save_tiny_model, write_jsonl
from transformers import AutoModelForCausalLM

import tunefork
from tunefork._config import ModelSettings
from tunefork._devices import Cpu
from tunefork._models.loading import ModelFiles
from tunefork._models.source import open_model_source

ROPE = {"rope_theta": 10000.0}
YARN = ROPE | {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}
LLAMA3 = YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
EXTENDED = {"max_position_embeddings": 128, "rope_parameters": YARN}
IDS = torch.arange(3, 103)[None]
REFUSED = {
    **dict.fromkeys(("gpt2", "mamba2", "granitemoehybrid"), "no RoPE"),
    "phi3": "no YaRN for its family",
    "gemma4": "has proportional scaling",
}


@pytest.fixture(scope="module")
def short(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("short"), max_position_embeddings=32)


@pytest.fixture(scope="module")
def long(tmp_path_factory):
    records = [{"prompt": f"{row}?", "completion": "xz" * (30 + row)} for row in range(2)]
    return write_jsonl(tmp_path_factory.mktemp("long") / "long.jsonl", records)


def loss_of(model, base, data):
    rows = tunefork.preview(model=base, data=data, context_length=128)
    assert min(len(row["ids"]) for row in rows) > 64
    return -torch.cat([eager_logprobs(model, row["ids"], row["trained"]) for row in rows]).mean().item()


def opened(folder, length):
    return open_model_source(ModelSettings(model=str(folder), context_length=length))


@pytest.mark.slow
@pytest.mark.parametrize("adapter", ["lora", "none"])
@pytest.mark.sampled(every=2)
@pytest.mark.exhaustive
def test_the_run_and_all_that_follows_it_have_the_longer_context(adapter, sft, short, long, tmp_path):
    cpu = {"device": "cpu", "precision": "fp32"}
    oracle = AutoModelForCausalLM.from_pretrained(short, **EXTENDED)
    start = loss_of(oracle, short, long)
    assert start != pytest.approx(loss_of(AutoModelForCausalLM.from_pretrained(short), short, long), rel=1e-3)
    run = sft(model=short, data=long, context_length=128, adapter=adapter, epochs=2, save_every=1)
    assert column(run, "loss")[0] == pytest.approx(start, rel=1e-5)
    run = tunefork.resume(run, epochs=3)

    if adapter == "lora":
        oracle = PeftModel.from_pretrained(oracle, run.model_path, torch_device="cpu")
    else:
        oracle = AutoModelForCausalLM.from_pretrained(run.model_path, **EXTENDED)
    trained, logits = pytest.approx(loss_of(oracle, short, long), rel=1e-5), oracle(IDS).logits
    scores = tunefork.eval(model=run.path, data=long, **cpu)
    assert (scores["model"]["loss"], scores["base"]["loss"]) == (trained, pytest.approx(start, rel=1e-5))
    assert column(sft(model=run.path, data=long, steps=1), "loss") == [trained]
    assert relative_gap(run.load_model(**cpu)(IDS).logits, logits) < 1e-5

    tunefork.export(run, out=tmp_path / "merged", device="cpu")
    assert relative_gap(AutoModelForCausalLM.from_pretrained(tmp_path / "merged")(IDS).logits, logits) < 1e-5
    tunefork.export(run, out=tmp_path / "early", checkpoint=2, device="cpu")
    assert json.loads((tmp_path / "early/config.json").read_text()).items() >= EXTENDED.items()

    tunefork.export(run, out=tmp_path / "gguf", format="gguf", device="cpu")
    file = gguf.GGUFReader(tmp_path / "gguf/model.gguf")
    names = "context_length", "rope.scaling.type", "rope.scaling.factor", "rope.scaling.original_context_length"
    assert [file.fields[f"llama.{name}"].contents() for name in names] == [128, "yarn", 4, 32]

    if adapter == "lora":
        result = tunefork.export(run, out=(out := tmp_path / "adapter"), format="adapter", device="cpu")
        words = shlex.split(result["serve"][0])
        assert json.loads(words[words.index("--hf-overrides") + 1]) == EXTENDED
        assert "base_config" in (out / "README.md").read_text()
        keywords = json.loads((out / "tunefork.json").read_text())["base_config"]
        assert relative_gap(AutoPeftModelForCausalLM.from_pretrained(out, **keywords)(IDS).logits, logits) < 1e-5
        assert opened(out, 256).config.rope_parameters == YARN | {"factor": 8.0}


@pytest.mark.parametrize("family", ["mixtral", *(each for each in FAMILIES if each != "mixtral")])
@pytest.mark.sampled(every=12)
def test_a_family_takes_it_as_transformers_does_or_is_refused_by_name(family, tmp_path):
    save_family(tmp_path, family)
    if family in REFUSED:
        with pytest.raises(tunefork.RefusedError, match=f"{family} model.*{REFUSED[family]}"):
            opened(tmp_path, 2048)
        return
    source = opened(tmp_path, 2048)
    found = ModelFiles(source, torch.float32, Cpu()).load()(IDS).logits
    load = published_class(family).from_pretrained
    assert source.context_length == 2048
    assert relative_gap(found, load(tmp_path, **source.config_changes)(IDS).logits) < 1e-5
    # This one is published with YaRN, whose factor reaches far enough.
    assert (relative_gap(found, load(tmp_path)(IDS).logits) < 1e-5) == (family == "gpt_oss")


@pytest.mark.parametrize(
    ("rope", "own", "length", "factor"), [(YARN, 128, 512, 16), (YARN, 32, 64, 4), (LLAMA3, 256, 512, 8)], ids=str
)
def test_a_scaling_of_the_same_kind_is_taken_further(rope, own, length, factor, tmp_path):
    save_tiny_model(tmp_path, rope_parameters=dict(rope), max_position_embeddings=own)
    assert opened(tmp_path, length).config.rope_parameters == rope | {"factor": factor}


def test_what_cannot_be_extended_is_refused(short, tmp_path):
    assert not opened(short, 32).config_changes
    with pytest.raises(tunefork.RefusedError, match="already takes 32 tokens"):
        opened(short, 16)
    save_tiny_model(tmp_path, rope_parameters=ROPE | {"rope_type": "linear", "factor": 2.0})
    with pytest.raises(tunefork.RefusedError, match="has linear scaling"):
        opened(tmp_path, 1024)


def test_a_runs_config_with_a_longer_context_no_longer_cuts_at_the_old_one(sft):
    first = sft(steps=1)
    longer = 2 * first.config["max_length"]
    assert sft(config=first.path / "config.yaml", context_length=longer).config["max_length"] == longer
