from pathlib import Path

import pytest
from data_helpers import read_job
from tiny import tiny_tokenizer, write_jsonl

from tunefork._config import DataSettings
from tunefork._config.reading import read_settings
from tunefork._data import Options, Tokeniser, load_sources
from tunefork._data.schema.reading import Reading
from tunefork._data.sources import open_data_source


@pytest.fixture
def load(tmp_path):
    """Records, or the file that holds them, as a dataset."""

    def load_records(records, tokenizer=None, *, stop_ids=(), columns=None, **options):
        path = records if isinstance(records, Path) else write_jsonl(tmp_path / "data.jsonl", records)
        tokeniser = Tokeniser(tokenizer or tiny_tokenizer(), stop_ids, Options(**options))
        return load_sources([open_data_source(str(path), Reading(columns))], tokeniser)

    return load_records


@pytest.fixture
def prepare(llama, tmp_path):
    """The same, as a job that `takes` one kind of data reads it."""

    def prepare_records(records, takes, new_tokens=0, **settings):
        path = records if isinstance(records, Path) else write_jsonl(tmp_path / "data.jsonl", records)
        parsed = read_settings(DataSettings, {"model": llama, "data": path, **settings})
        return read_job(parsed, takes, new_tokens).data

    return prepare_records


@pytest.fixture
def marked():
    """An example's sequences as text, with each trained stretch between « and »."""

    def mark(example, tokenizer=None):
        tokenizer = tokenizer or tiny_tokenizer()
        texts = []
        for sequence in example.sequences:
            text = tokenizer.decode(sequence.ids.tolist())
            for end in range(len(sequence), 0, -1):
                goes_on = end < len(sequence) and sequence.trained[end]
                if sequence.trained[end - 1] != goes_on:
                    at = len(tokenizer.decode(sequence.ids[:end].tolist()))
                    text = text[:at] + ("«" if goes_on else "»") + text[at:]
            texts.append(text)
        return texts

    return mark
