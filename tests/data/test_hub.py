"""Data sets of the `datasets` library. The hub is a folder of local files here."""

import datasets
import pytest
from data_helpers import records_in, turns

from tunefork._core.errors import RefusedError
from tunefork._data.in_memory import source_names
from tunefork._data.sources import open_data_source

ROWS = [{"prompt": f"Q{row}", "completion": "A"} for row in range(40)]


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Four shards, which the library itself loads or streams. A test may damage those that must not be read."""
    folder, load_dataset = tmp_path / "repository", datasets.load_dataset
    folder.mkdir()
    for shard in range(4):
        datasets.Dataset.from_list(ROWS[10 * shard :][:10]).to_parquet(folder / f"train-{shard}.parquet")

    def load(name, subset, **options):
        assert name == "me/set"
        return load_dataset(str(folder), subset, cache_dir=str(tmp_path / "cache"), **options)

    monkeypatch.setattr(datasets, "load_dataset", load)
    return folder


def prompts_in(name):
    return [turns(record)[0] for record in records_in(name)]


@pytest.mark.parametrize("split", ["train[:7]", "train[8:13]", "train[:25%]", "train[-3:]", "train[:2]+train[5:99]"])
def test_a_slice_has_the_rows_that_the_library_gives(hub, split):
    expected = list(datasets.load_dataset("me/set", None, split=split)["prompt"])
    assert prompts_in(f"me/set:{split}") == prompts_in(f"me/set:default:{split}") == expected


def test_a_slice_reads_only_the_files_that_it_needs_and_those_once(hub):
    (hub / "train-3.parquet").write_text("never read")
    source = open_data_source("me/set[5:15]")
    assert source.fingerprint() == open_data_source("me/set:train[5:15]").fingerprint()
    assert source.fingerprint() != open_data_source("me/set:train[5:16]").fingerprint()
    with pytest.raises(RefusedError, match="Nor does it load from the hub"):
        prompts_in("me/set:train[:35]")
    (hub / "train-0.parquet").unlink()
    assert [turns(record)[0] for record in source.records()] == [row["prompt"] for row in ROWS[5:15]]


def test_a_share_is_streamed_where_the_size_is_stated(hub):
    (hub / "train-3.parquet").write_text("never read")
    (hub / "README.md").write_text("---\ndataset_info:\n  splits:\n  - name: train\n    num_examples: 40\n---\n")
    assert len(prompts_in("me/set:train[:25%]")) == 10


@pytest.mark.parametrize("name", ["me/set:train[a:b]", "me/set:absent[:3]"])
def test_a_slice_that_cannot_be_taken_is_refused(hub, name):
    with pytest.raises(RefusedError, match="Nor does it load from the hub"):
        prompts_in(name)


def test_a_class_is_trained_by_its_name_wherever_the_data_set_is(hub, tmp_path):
    topic = datasets.ClassLabel(names=["World", "Sports", "Business"])
    features = {"text": datasets.Value("string"), "label": topic, "tags": {"all": datasets.List(topic)}}
    news = datasets.Dataset.from_list([{"text": "Oil", "label": 2, "tags": {"all": [1]}}], datasets.Features(features))
    news.save_to_disk(tmp_path / "saved")
    for shard in hub.iterdir():
        news.to_parquet(shard)
    in_python = map(source_names, (news, news.to_iterable_dataset(), news.with_format("numpy"), news.data.table))
    for name in (*in_python, tmp_path / "saved", hub, "me/set", "me/set:train[:1]"):
        for column, expected in (("label", "Business"), ("tags.all.0", "Sports")):
            assert turns(records_in(name, {"prompt": "text", "completion": column})[0]) == ["Oil", expected], name
    numbers = {"prompt": "text", "completion": "label", "verbatim": "label"}
    for name in (hub, source_names(news, numbers)):
        assert turns(records_in(name, numbers)[0]) == ["Oil", "2"]
    with pytest.raises(RefusedError, match="'label' is null"):
        records_in(source_names(news.map(lambda _: {"label": -1})), {"prompt": "text", "completion": "label"})
