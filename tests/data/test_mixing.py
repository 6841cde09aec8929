"""Several sources, weights, the held-out share, windows, bad rows, labels and data given in Python."""

import json
from collections import Counter

import pytest
import yaml
from data_helpers import read_job
from tiny import save_tiny_model, tiny_tokenizer, uneven_records, write_jsonl
from transformers import AutoTokenizer

import tunefork
from tunefork import RefusedError
from tunefork._cli.commands import COMMANDS
from tunefork._cli.parsing import parse
from tunefork._config import DataSettings, TrainSettings
from tunefork._config.reading import read_settings
from tunefork._objectives.methods import training_options
from tunefork._runs.folder import open_config

GOOD = {"prompt": "Q", "completion": "A"}
BAD = {"prompt": "Q", "completion": {}}
PAIR = {"prompt": "Q", "chosen": "red", "rejected": "blue"}
LABELLED = {"prompt": "Q", "completion": "red", "label": False}


@pytest.fixture
def read(llama, tmp_path):
    def read_sources(*sources, **settings):
        paths = [write_jsonl(tmp_path / f"{number}.jsonl", records) for number, records in enumerate(sources)]
        return read_job(read_settings(DataSettings, {"model": llama, "data": paths, **settings}))

    return read_sources


def rows(dataset):
    return [example.row for example in dataset]


def test_weights_repeat_one_source_and_thin_another(read):
    sources = uneven_records(4), uneven_records(20)
    dataset = read(*sources, weights="2.5,0.25").data
    taken = Counter(rows(dataset))
    assert sorted(taken[row] for row in range(4)) == [2, 2, 3, 3]
    assert [count for row, count in taken.items() if row >= 4] == [1] * 5
    assert (dataset.counts.rows, dataset.counts.kept, dataset.counts.left_out, len(dataset)) == (24, 9, 15, 15)
    assert "15 left out by a weight" in dataset.summary()
    assert [dataset[index].row for index in range(-15, 15)] == rows(dataset) * 2
    assert read(*sources, weights="2.5,0.25").data.fingerprint == dataset.fingerprint
    assert read(*sources, weights="2.5,0.25", seed=1).data.fingerprint != dataset.fingerprint


def test_the_share_is_split_off_by_seed_before_the_weights(read):
    plain, weighted, other = (
        read(uneven_records(40), eval_share=0.25, **settings) for settings in ({}, {"weights": 3}, {"seed": 1})
    )
    assert sorted(rows(plain.data) + rows(plain.eval_data)) == list(range(40))
    assert (plain.data.counts.rows, plain.data.counts.held_out, plain.eval_data.counts.rows) == (40, 10, 10)
    assert rows(weighted.eval_data) == rows(plain.eval_data) != rows(other.eval_data)
    assert rows(weighted.data) == rows(plain.data) * 3


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"weights": "1,2"}, "one number for each source"),
        ({"weights": "0"}, "--weights cannot be"),
        ({"eval_share": 5}, "--eval-share cannot be"),
        ({"eval_share": 0.5}, "single record"),
        ({"eval_share": 0.5, "eval_data": "other.jsonl"}, "give one of them"),
        ({"window": 64, "max_length": 32}, "--window cannot be over"),
    ],
)
def test_settings_that_cannot_be_met_are_refused(read, settings, cause):
    with pytest.raises(RefusedError, match=cause):
        read([GOOD], **settings)


@pytest.mark.parametrize("window", [2, 7, 10, 11, 30, 31])
def test_windows_train_every_token_once(read, window):
    dataset = read([{"text": "0123456789" * 3}], max_length=window).data
    pieces = [example.sequences[0] for example in dataset]
    targets = [token for piece in pieces for token in piece.ids[piece.trained]]
    assert tiny_tokenizer().decode([pieces[0].ids[0], *targets]) == "0123456789" * 3 + "<|im_end|>"
    assert (dataset.longest, set(rows(dataset)), dataset.counts.kept, dataset.counts.cut) == (window, {0}, 1, 0)
    assert any("split into windows" in warning for warning in dataset.warnings()) == (window < 31)


def test_a_long_context_gets_a_modest_window_also_from_its_config(read, tmp_path):
    model = save_tiny_model(tmp_path / "model", max_position_embeddings=131072)
    text = [{"text": "0" * 9000}]
    for settings, longest in [({}, 2048), ({"max_length": 131072}, 2048), ({"max_length": 4096}, 4096)]:
        assert read(text, model=model, **settings).data.longest == longest
    assert read(text, model=model, window=8192).data.longest == 8192


def test_the_windows_of_a_text_stay_on_one_side_of_the_split(read):
    inputs = read([{"text": str(row) * 40} for row in range(6)], window=8, eval_share=0.5)
    assert len(set(rows(inputs.eval_data))) == 3
    assert not set(rows(inputs.data)) & set(rows(inputs.eval_data))


@pytest.mark.parametrize("line", [1, 3])
def test_a_bad_row_is_refused_with_the_flag_on_offer(read, line):
    with pytest.raises(RefusedError, match=rf"0\.jsonl, line {line}: .*'completion'.*--skip-bad-rows"):
        read([GOOD] * (line - 1) + [BAD, GOOD])


def test_skipped_rows_are_all_listed(read, capsys):
    dataset = read([BAD, GOOD] * 25, skip_bad_rows=True).data
    assert (rows(dataset), dataset.counts.skipped, dataset.counts.rows) == (list(range(1, 50, 2)), 25, 50)
    listing, said = dataset.parts[0].store.skipped_list, capsys.readouterr().err
    assert "skipped line 39: " in said
    assert str(listing) in said
    assert listing.read_text().splitlines()[-1].startswith("line 49: ")


def test_a_record_that_the_template_refuses_can_be_skipped(read, tmp_path):
    template = tmp_path / "picky.jinja"
    objection = "{% if messages[0].content == 'no' %}{{ raise_exception('not that') }}{% endif %}"
    template.write_text(objection + tiny_tokenizer().chat_template)
    records = [GOOD, {**GOOD, "prompt": "no"}, GOOD]
    with pytest.raises(RefusedError, match=r"line 2: .*not that.*--skip-bad-rows"):
        read(records, chat_template=template)
    assert rows(read(records, chat_template=template, skip_bad_rows=True).data) == [0, 2]


@pytest.mark.parametrize("records", [[PAIR], [LABELLED]])
def test_sft_refuses_pairs_and_labels_with_a_line_that_works(read, records):
    with pytest.raises(RefusedError, match=r"line 1: .*sft takes.*add --columns") as refusal:
        read(records)
    assert len(read(records, columns=str(refusal.value).rpartition("--columns ")[2]).data) == 1


def test_a_run_counts_its_sources_and_repeats_from_its_config(sft, records, tmp_path):
    other = write_jsonl(tmp_path / "other.jsonl", [BAD, *uneven_records(17)[13:]])
    run = sft(data=[records, other], weights=[0.5, 2], eval_share=0.25, eval_every=1, skip_bad_rows=True, steps=2)
    counts = [run.info["data"][name] for name in ("rows", "kept", "skipped", "held_out", "left_out", "examples")]
    assert counts == [18, 8, 1, 4, 5, 11]
    assert [source["kept"] for source in run.info["data"]["sources"]] == [5, 3]
    assert [line["step"] for line in run.metrics if line["split"] == "eval"] == [0, 1, 2]
    again = read_job(read_settings(DataSettings, {}, open_config(run.path / "config.yaml"), training_options()))
    assert again.data.fingerprint == run.info["data"]["fingerprint"]


def test_an_adapted_template_is_saved_with_the_model_also_from_the_cache(sft, read):
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "paint", "arguments": {"colour": "red"}}}]}
    chats = [{"messages": [{"role": "user", "content": "Q"}, call]}]
    adapted = read(chats).source.tokenizer.chat_template
    assert adapted != tiny_tokenizer().chat_template
    assert read(chats).source.tokenizer.chat_template == adapted
    assert AutoTokenizer.from_pretrained(sft(data=chats).model_path).chat_template == adapted


def test_records_in_python_equal_their_file(llama, records):
    from_file = tunefork.preview(model=llama, data=records)
    assert tunefork.preview(model=llama, data=uneven_records(13), eval_data=[GOOD]) == from_file
    assert len(tunefork.preview(model=llama, data=[records, [GOOD]])) == 14
    datasets = pytest.importorskip("datasets")
    table = datasets.Dataset.from_list(uneven_records(13))
    assert tunefork.preview(model=llama, data=table) == from_file
    with pytest.raises(RefusedError, match="one split"):
        tunefork.preview(model=llama, data=datasets.DatasetDict(train=table))


def test_sources_are_kept_absolute_and_one_stays_a_string(tmp_path, monkeypatch):
    folder = tmp_path / "odd[1]"
    folder.mkdir()
    monkeypatch.chdir(folder)
    (folder / "a.jsonl").write_text(json.dumps(GOOD))
    (folder / "config.yaml").write_text(yaml.safe_dump({"model": "m", "data": "a.jsonl", "eval_share": 0.1}))
    stored = read_settings(
        TrainSettings, {"eval_data": ["*.jsonl", "owner/name"]}, open_config("config.yaml")
    ).model_dump()
    assert stored["data"] == str(folder / "a.jsonl")
    assert stored["eval_data"] == [str(tmp_path / "odd[[]1]" / "*.jsonl"), "owner/name"]
    assert TrainSettings.model_validate(stored).model_dump() == stored


@pytest.mark.parametrize(
    "words",
    ["sft --data a b", "sft --data a --data b", "resume run --data a b", "resume --data a --data b run"],
)
def test_sources_are_several_words_or_a_repeated_flag(words):
    assert parse(words.split(), COMMANDS, None).keywords["data"] == ["a", "b"]
