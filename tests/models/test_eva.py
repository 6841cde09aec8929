import json
from dataclasses import replace
from itertools import islice

import pytest
import torch
from data_helpers import read_job
from oracles import saved_weights, stopping_after
from peft import EvaConfig, LoraConfig, PeftModel, get_peft_model, initialize_lora_eva_weights
from ranks import run_on_ranks
from tiny import save_tiny_model, uneven_pairs, uneven_records, write_jsonl
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM

import tunefork
from tunefork import RefusedError
from tunefork._config import TrainSettings
from tunefork._devices import Cpu, Precision, choose_device
from tunefork._models.adapters.building import load_trainable_model
from tunefork._models.adapters.eva import Reader, plain_batches
from tunefork._models.adapters.spec import ModelSpec
from tunefork._models.structure import linear_layers

EVA = {"adapter": "eva", "rank": 4, "alpha": 8, "batch_size": 4}


@pytest.fixture
def request_for(llama, records):
    def make(**changes):
        settings = TrainSettings(**{"model": llama, "data": records, **EVA, **changes})
        inputs = read_job(settings)
        return ModelSpec(inputs.source, settings, inputs.data, Cpu(), Precision("fp32"))

    return make


def a_matrices(model):
    return {name: weight.detach() for name, weight in model.named_parameters() if ".lora_A." in name}


def assert_same_rows(found, expected, tolerance=1e-4):
    """Equal rows are more than equal subspaces: the order and the signs agree too."""
    assert {name: len(rows) for name, rows in found.items()} == {name: len(rows) for name, rows in expected.items()}
    torch.testing.assert_close(found, expected, atol=tolerance, rtol=0)


def by_peft(request, tau=0.99, **options):
    model = AutoModelForCausalLM.from_pretrained(request.source.base)
    sequences = [torch.tensor(example.sequences[0].ids).long() for example in request.data]
    batches = [
        {
            "input_ids": pad_sequence(sequences[start : start + 4], batch_first=True, padding_value=7),
            "attention_mask": pad_sequence([torch.ones_like(ids) for ids in sequences[start : start + 4]], True),
        }
        for start in range(0, len(sequences), 4)
    ]
    options |= {"init_lora_weights": "eva", "eva_config": EvaConfig()}
    options["eva_config"].tau = tau
    model = get_peft_model(model, LoraConfig(r=4, lora_alpha=8, target_modules=linear_layers(model), **options))
    initialize_lora_eva_weights(model, batches, show_progress_bar=False)
    return model


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*low_cpu_mem_usage")
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_ranks_and_components_are_those_of_peft(request_for, tmp_path, family, capsys):
    request = request_for(model=save_tiny_model(tmp_path, family), eva_batches=500)
    model, expected = load_trainable_model(request), by_peft(request, fan_in_fan_out=family == "gpt2")
    assert_same_rows(a_matrices(model), a_matrices(expected))
    config, expected_config = model.peft_config["default"], expected.peft_config["default"]
    assert config.rank_pattern == expected_config.rank_pattern != {}
    assert config.alpha_pattern == expected_config.alpha_pattern
    assert request.notes["converged"]
    assert request.notes["batches"] > 2
    assert f"EVA converged after {request.notes['batches']} batches" in capsys.readouterr().err


@pytest.mark.filterwarnings("ignore:.*low_cpu_mem_usage")
def test_at_the_bound_the_components_found_so_far_are_used(request_for, capsys):
    request = request_for(eva_batches=2)
    model = load_trainable_model(request)
    # Every cosine passes this threshold, so peft stops as soon as it has two batches to compare.
    assert_same_rows(a_matrices(model), a_matrices(by_peft(request, tau=-2)))
    assert (request.notes["batches"], request.notes["converged"]) == (2, False)
    said = capsys.readouterr().err
    assert "EVA batch 1/2" in said
    assert "EVA stopped at --eva-batches 2" in said
    assert "had not converged" in said


def test_layers_of_rank_0_stay_without_an_adapter_when_peft_loads_it(request_for, tmp_path):
    # peft shortens a list of 20 targets or more.
    folder = save_tiny_model(tmp_path / "model", num_hidden_layers=6)
    request = request_for(model=folder, rank=1, eva_batches=2)
    model = load_trainable_model(request)
    model.save_pretrained(tmp_path / "adapter")
    loaded = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(folder), tmp_path / "adapter")
    ranks = list(request.notes["ranks"].values())
    assert (min(ranks), sum(ranks)) == (0, 42)
    assert len(a_matrices(loaded)) == 42 - ranks.count(0) >= 20
    assert_same_rows(a_matrices(loaded), a_matrices(model), 0)


def test_components_are_not_rounded_to_the_frozen_weights(request_for):
    model = load_trainable_model(replace(request_for(eva_batches=2), precision=Precision("bf16")))
    for rows in a_matrices(model).values():
        torch.testing.assert_close(rows @ rows.T, torch.eye(len(rows)), atol=1e-5, rtol=0)


def test_reading_in_nf4_leaves_the_model_to_be_quantised_once(request_for):
    model = load_trainable_model(request_for(eva_batches=2, quantize="nf4"))
    plain = load_trainable_model(request_for(adapter="lora", quantize="nf4"))
    ids = torch.arange(20)[None]
    assert torch.equal(model(input_ids=ids).logits, plain(input_ids=ids).logits)


def test_a_device_needs_no_svd_to_find_what_the_cpu_finds(request_for, device, monkeypatch):
    svd, places = torch.svd_lowrank, set()
    monkeypatch.setattr(torch, "svd_lowrank", lambda rows, **k: (places.add(rows.device.type), svd(rows, **k))[1])
    request = request_for(eva_batches=3)
    chosen = choose_device(device.type).value
    with chosen.in_use():
        model = load_trainable_model(replace(request, device=chosen))
    assert {weight.device.type for weight in model.parameters()} == places == {"cpu"}
    assert_same_rows(a_matrices(model), a_matrices(load_trainable_model(request)))


@pytest.mark.slow
@pytest.mark.exhaustive
def test_two_ranks_find_what_one_finds(llama, tmp_path):
    # The last batch has one pair or one record, so a rank goes without.
    common = {**EVA, "model": llama, "device": "cpu", "precision": "fp32", "steps": 1, "eva_batches": 5}
    jobs = {
        "pairs": {**common, "method": "dpo", "data": write_jsonl(tmp_path / "pairs.jsonl", uneven_pairs(13))},
        "single": {**common, "batch_size": 2, "data": write_jsonl(tmp_path / "single.jsonl", uneven_records(9))},
    }
    runs, _ = run_on_ranks(2, "cpu", {name: {**job, "out": tmp_path / name} for name, job in jobs.items()}, tmp_path)
    for name, job in jobs.items():
        alone = getattr(tunefork, job.pop("method", "sft"))(**job, out=tmp_path / f"{name}-alone")
        assert runs[name].info["adapter"] == alone.info["adapter"]
        # B is zero in the first step, so A has not moved.
        found, expected = (
            {key: rows for key, rows in saved_weights(run).items() if ".lora_A." in key} for run in (runs[name], alone)
        )
        assert expected
        assert_same_rows(found, expected)


def test_a_checkpoint_or_a_dry_run_reads_no_activations(request_for, monkeypatch):
    request = request_for(eva_batches=2)
    first = load_trainable_model(request)
    resumed = replace(request, notes=json.loads(json.dumps(request.notes)))
    assert_same_rows(a_matrices(load_trainable_model(resumed)), a_matrices(first), 0)

    monkeypatch.delattr(Reader, "read")
    restored = load_trainable_model(replace(resumed, has_checkpoint=True))
    assert restored.peft_config == first.peft_config
    assert [rows.shape for rows in a_matrices(restored).values()] == [rows.shape for rows in a_matrices(first).values()]
    outline = load_trainable_model(replace(request, empty=True, notes={}))
    assert [len(rows) for rows in a_matrices(outline).values()] == [4] * 14


@pytest.mark.slow
def test_a_resumed_dpo_run_ends_as_an_unbroken_one(llama, tmp_path):
    pairs = write_jsonl(tmp_path / "pairs.jsonl", uneven_pairs(13))
    job = {**EVA, "model": llama, "data": pairs, "device": "cpu", "precision": "fp32", "steps": 3, "eva_batches": 2}
    whole = tunefork.dpo(**job, lr=1e-3, out=tmp_path / "whole")
    with stopping_after(2):
        tunefork.dpo(**job, lr=1e-3, out=tmp_path / "stopped")
    resumed = tunefork.resume(tmp_path / "stopped")
    assert resumed.info["adapter"] == whole.info["adapter"]
    assert_same_rows(saved_weights(resumed), saved_weights(whole), 0)


def test_a_batch_with_too_few_tokens_joins_its_neighbour(request_for):
    data = request_for().data
    assert list(islice(plain_batches(data, 4, 1), 5)) == [range(4), range(4, 8), range(8, 12), range(12, 13), range(4)]
    tokens = data.column("tokens")
    assert list(islice(plain_batches(data, 4, tokens[12] + 1), 3)) == [range(4), range(4, 8), range(8, 13)]
    assert next(plain_batches(data, 1, tokens[:2].sum() + 1)) == range(3)


def test_too_few_tokens_or_inputs_are_refused(request_for, tmp_path):
    short = write_jsonl(tmp_path / "short.jsonl", [{"text": "red or blue"}])
    with pytest.raises(RefusedError, match=r"seeks 32 components .* only \d tokens"):
        load_trainable_model(request_for(data=short, rank=16))
    with pytest.raises(RefusedError, match="cannot find 33 components in the 32 inputs"):
        load_trainable_model(request_for(rank=33))
