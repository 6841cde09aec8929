"""Only what is needed is read, and no more than a part of the layers is ever whole on the host."""

import shutil
from pathlib import Path

import pytest
import torch
from families import published_class, save_family
from family_checks import tensor_shapes
from oracles import column, flat, saved_weights
from tiny import save_tiny_model
from transformers import core_model_loading

from tunefork._config import ModelSettings
from tunefork._devices import Cpu
from tunefork._job.prompt_format import PromptFormat
from tunefork._models import loading
from tunefork._models.loading import ModelFiles
from tunefork._models.saving import save_model
from tunefork._models.source import open_model_source
from tunefork._models.structure import decoder_layers


@pytest.fixture
def reads(monkeypatch):
    """The names of the weights that transformers has read."""
    names, set_weight = [], core_model_loading.set_param_for_module
    monkeypatch.setattr(core_model_loading, "set_param_for_module", lambda *a: (names.append(a[1]), set_weight(*a))[1])
    monkeypatch.setattr(loading, "_SMALLEST_PART", 1)
    return names


def files_of(folder):
    return ModelFiles(open_model_source(ModelSettings(model=str(folder))), torch.float32, Cpu())


def test_a_text_run_never_reads_the_tower(sft, tmp_path, reads):
    sft(model=save_family(tmp_path, "mistral3"), steps=1)
    assert any("language_model" in name for name in reads)
    assert [name for name in reads if "vision_tower" in name] == []


@pytest.mark.parametrize("family", ["mixtral", "qwen3_5"])
def test_deferred_layers_are_read_in_their_turn_and_once(family, tmp_path, reads):
    files = files_of(save_family(tmp_path, family, torch.bfloat16))
    model = files.load(defers_layers=True)
    for number, layer in enumerate(decoder_layers(model)):
        assert not any(f"layers.{number}." in name for name in reads)
        files.read_layer(layer)
    assert sorted(reads) == sorted(model.state_dict())
    whole = published_class(family).from_pretrained(tmp_path, dtype=torch.float32).state_dict()
    assert all(torch.equal(tensor, whole[name]) for name, tensor in model.state_dict().items())


@pytest.mark.parametrize("adapter", ["lora", "dora"])
@pytest.mark.slow
def test_the_size_of_the_parts_changes_no_bit(adapter, sft, tmp_path, monkeypatch):
    settings = {"model": save_family(tmp_path, "qwen2_moe"), "quantize": "nf4", "adapter": adapter, "steps": 2}
    at_once = sft(**settings)
    monkeypatch.setattr(loading, "_SMALLEST_PART", 1)
    in_parts = sft(**settings)
    assert column(in_parts, "loss") == column(at_once, "loss")
    assert torch.equal(flat(saved_weights(in_parts)), flat(saved_weights(at_once)))


@pytest.mark.parametrize("family", ["llama", "mixtral", "gemma3"])
def test_a_model_that_is_written_in_many_files_loads_as_it_was(family, tmp_path):
    base = save_family(tmp_path / "base", family)
    source = open_model_source(ModelSettings(model=str(base)))
    save_model(files_of(base).load(), source, PromptFormat(), tmp_path / "saved", file_size=20_000)
    assert len(list((tmp_path / "saved").glob("model-*.safetensors"))) > 2
    assert tensor_shapes(tmp_path / "saved") == tensor_shapes(base)
    found, expected = (
        published_class(family).from_pretrained(each).state_dict() for each in (tmp_path / "saved", base)
    )
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_a_mistral_model_with_a_tekken_file_trains_with_its_transformers_tokenizer(sft, tmp_path):
    library = pytest.importorskip("mistral_common", reason="mistral-common, which holds numpy back, is not installed")
    base = save_tiny_model(tmp_path, "mistral")
    expected = column(sft(model=base, steps=1), "loss")
    shutil.copyfile(next(Path(library.__file__).parent.glob("data/tekken*.json")), base / "tekken.json")
    assert column(sft(model=base, steps=1), "loss") == expected
