import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import pytest
from tiny import CHATML, tiny_tokenizer, uneven_records, write_jsonl

from tunefork import RefusedError
from tunefork._core import phases
from tunefork._data import cache as token_cache
from tunefork._data import store, tokenising

RECORDS = [*uneven_records(9), {"prompt": "Q <|im_end|>", "completion": "A"}, {"prompt": "Q", "completion": ""}]


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TUNEFORK_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def passes(monkeypatch):
    """Grows by one each time that a source is tokenised."""
    made, run = [], tokenising._Pass.run
    monkeypatch.setattr(tokenising._Pass, "run", lambda self: (made.append(self), run(self)))
    return made


def contents(dataset):
    sequences = [(each.ids.tolist(), each.trained.tolist()) for example in dataset for each in example.sequences]
    return sequences, dataset.fingerprint, dataset.counts, dataset.stop_ids, dataset.longest, dataset.warnings()


def test_a_second_start_tokenises_nothing_and_says_the_same(load, passes):
    first = contents(load(RECORDS))
    assert contents(load(RECORDS)) == first
    assert len(passes) == 1
    assert "1 record with text that spells a special token" in first[-1][1]


def test_a_second_start_reads_no_example(load, monkeypatch):
    load(RECORDS)
    monkeypatch.delattr(store.Store, "example")
    dataset = load(RECORDS)
    assert all([dataset.fingerprint, dataset.summary(), dataset.warnings(), dataset.highest_id])


def test_whatever_decides_the_tokens_is_in_the_key(load, passes, monkeypatch):
    larger = tiny_tokenizer()
    larger.add_tokens(["What is"])
    load(RECORDS)
    load(RECORDS[:-1])
    load(RECORDS, larger)
    load(RECORDS, tiny_tokenizer("!" + CHATML))
    load(RECORDS, stop_ids=[0])
    load(RECORDS, max_length=30)
    load(RECORDS, window=30)
    load(RECORDS, skip_bad_rows=True)
    load(RECORDS, columns={"text": "prompt"})
    monkeypatch.setattr(token_cache, "_code_version", lambda: "later")
    load(RECORDS)
    assert len(passes) == 10


@pytest.mark.parametrize("name", ["ids", "trained", "sequences", "examples", "account.json", "checksums.json"])
@pytest.mark.parametrize("damage", ["removed", "truncated", "changed"])
def test_a_damaged_entry_is_rebuilt(load, cache, passes, name, damage):
    whole = contents(load(RECORDS))
    (file,) = cache.glob(f"tokens/*/{name}")
    content = file.read_bytes()
    file.unlink()
    if damage != "removed":
        file.write_bytes(content[:-1] + (bytes([content[-1] ^ 1]) if damage == "changed" else b""))
    assert contents(load(RECORDS)) == whole
    assert len(passes) == 2


def test_a_refused_source_leaves_no_entry(load, cache):
    with pytest.raises(RefusedError):
        load([*uneven_records(300), {"prompt": "Q", "completion": {}}])
    assert not [path for path in cache.glob("tokens/*") if path.is_dir()]


def test_an_unwritable_cache_gives_way_to_a_temporary_folder(load, cache, capsys):
    cache.write_text("a file where the folder should be")
    assert len(load(RECORDS)) == 10
    assert "TUNEFORK_CACHE" in capsys.readouterr().err


def test_several_starts_at_once_tokenise_once(load, passes, tmp_path):
    path, together = write_jsonl(tmp_path / "many.jsonl", uneven_records(600)), Barrier(3)

    def start(tokenizer):
        together.wait()
        return load(path, tokenizer).fingerprint

    with ThreadPoolExecutor(3) as pool:
        assert len(set(pool.map(start, [tiny_tokenizer() for _ in range(3)]))) == 1
    assert len(passes) == 1


def test_a_long_pass_shows_progress(load, monkeypatch):
    lines, add = [], tokenising.StoreWriter.add
    monkeypatch.setattr(
        tokenising.StoreWriter, "add", lambda *given: lines.append(phases._phases[-1].line()) or add(*given)
    )
    load(uneven_records(300))
    assert lines[0].startswith("tokenising data.jsonl, record 256 (")


@pytest.mark.slow
def test_a_bad_first_record_is_refused_before_torch_is_imported(tmp_path):
    path = write_jsonl(tmp_path / "bad.jsonl", [{"prompt": "Q", "completion": {}}])
    script = "import sys; from tunefork._cli import main; print(main(sys.argv[1:]), 'torch' in sys.modules)"
    command = [sys.executable, "-c", script, "preview", "--model", "m", "--data", path]
    assert subprocess.run(command, capture_output=True, text=True, check=True).stdout == "2 False\n"
