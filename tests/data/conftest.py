import pytest
from tiny import tiny_tokenizer, write_jsonl

from tunefork._data import load_dataset, read_records


@pytest.fixture
def load(tmp_path):
    """Records as a dataset, by way of a file."""

    def load_records(records, tokenizer=None, *, columns=None, max_length=None, stop_ids=()):
        path = write_jsonl(tmp_path / "data.jsonl", records)
        return load_dataset(read_records(path, columns), tokenizer or tiny_tokenizer(), max_length, stop_ids)

    return load_records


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
