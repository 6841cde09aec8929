"""`predict`, against transformers' `generate`."""

import json

import pytest
from inference_oracles import CPU, asking, generated, loaded, user
from tiny import write_jsonl

import tunefork
from tunefork._devices import Cpu
from tunefork._evaluation.prediction_file import Predictions

RECORDS = [{"id": row, "question": f"Is {row}" + " red" * (row % 4) + "?", "answer": "é"} for row in range(9)]
SHORT = {"max_new_tokens": 5, **CPU}


def lines_of(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_each_record_gets_its_columns_and_the_greedy_reply(llama, tuned, tmp_path, device):
    def length(completions):
        return list(map(len, completions))

    out, model = tmp_path / "out.jsonl", loaded(llama, tuned)
    options = {**SHORT, "device": str(device), "metric": ["exact", length]}
    result = tunefork.predict(tuned, data=RECORDS, out=out, **options)
    texts = [generated(model, asking(user(record["question"])), 5) for record in RECORDS]
    lines = lines_of(out)
    assert [list(line.pop("scores").values()) for line in lines] == [[0, len(text)] for text in texts]
    assert [line.pop("cut_off") for line in lines] == [True] * len(RECORDS)
    assert lines == [record | {"prediction": text} for record, text in zip(RECORDS, texts, strict=True)]
    assert list(result["metrics"].values()) == [0, pytest.approx(sum(map(len, texts)) / 9)]


@pytest.mark.parametrize("kept_bytes", [0, 10, -25])
def test_the_same_command_goes_on_after_a_kill(llama, tmp_path, monkeypatch, kept_bytes):
    monkeypatch.setattr(Cpu, "saturating_tokens", 10)
    options, out = {"data": RECORDS, "temperature": 1, **SHORT}, tmp_path / "out.jsonl"
    whole = tunefork.predict(llama, out=out, **options) and out.read_bytes()
    out.write_bytes(whole[: whole.index(b'{"id": 3') + kept_bytes])
    append, parts = Predictions.append, []
    monkeypatch.setattr(Predictions, "append", lambda own, lines: parts.append(len(lines)) or append(own, lines))
    for _ in range(2):
        tunefork.predict(llama, out=out, **options)
    assert (out.read_bytes(), parts) == (whole, [2, 5] if kept_bytes < 0 else [2, 4])


def test_no_other_file_is_replaced_unasked(llama, tmp_path):
    data, out = write_jsonl(tmp_path / "data.jsonl", RECORDS[:2]), tmp_path / "out.jsonl"
    out.write_text("mine\n")
    for file, cause in ((out, "not a file of tunefork's predictions"), (data, "which this job reads")):
        with pytest.raises(tunefork.RefusedError, match=cause):
            tunefork.predict(llama, data=data, out=file, overwrite=True, **SHORT)
    out.unlink()
    tunefork.predict(llama, data=data, out=out, **SHORT)
    with pytest.raises(tunefork.RefusedError, match="not written with this model"):
        tunefork.predict(llama, data=data, out=out, system="Other.", **SHORT)
    out.write_text(edited := out.read_text().splitlines(True)[0] + "mine\n")
    with pytest.raises(tunefork.RefusedError, match="changed at line 2"):
        tunefork.predict(llama, data=data, out=out, **SHORT)
    assert (out.read_text(), lines_of(data)) == (edited, RECORDS[:2])


def test_a_record_that_cannot_be_answered_keeps_its_line(llama, tmp_path, command):
    records = [{"prompt": "q" * 600}, {"prompt": " "}, {"prompt": None}, {"prompt": "Why?", "prediction": "old"}]
    words = "predict", llama, "--data", write_jsonl(tmp_path / "data.jsonl", records), "--out", tmp_path / "out.jsonl"
    assert (command(*words)[0], (tmp_path / "out.jsonl").exists()) == (2, False)
    status, _, err = command(*words, "--skip-bad-rows", "--max-new-tokens=2")
    lines = lines_of(tmp_path / "out.jsonl")
    assert (status, "3 records will get an `error`" in err) == (0, True)
    assert [(line["prediction"] is None, "error" in line) for line in lines] == [(True, True)] * 3 + [(False, False)]
    assert lines[3]["data_prediction"] == "old"


@pytest.mark.usefixtures("warm_ranks")
@pytest.mark.slow
def test_two_ranks_write_what_one_does(tuned, tmp_path):
    for ranks in (1, 2):
        tunefork.predict(tuned, data=RECORDS, out=tmp_path / str(ranks), nproc=ranks, metric="exact", **SHORT)
    assert lines_of(tmp_path / "1") == lines_of(tmp_path / "2")
