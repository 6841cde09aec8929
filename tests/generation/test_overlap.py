"""`f1`, `rouge_l`, `chrf` and `json`, against their libraries and hand calculations."""

import json
from dataclasses import replace

import pytest
from tiny import write_jsonl

from tunefork import rewards
from tunefork._config.reading import read_settings
from tunefork._core.errors import RefusedError
from tunefork._core.sequences import Question
from tunefork._distributed.ranks import ALONE
from tunefork._evaluation.predict_settings import PredictSettings
from tunefork._generation.rewards import open_rewards, overlap
from tunefork._job.job import open_job
from tunefork._job.tokenised import tokenise
from tunefork._objectives.grpo import GrpoSettings

REPLIES = ["The cat sat on a mat.", "on the mat, the CAT sat", "It's $4.50 - or so, so!", "dog", "a well-known fact"]
ANSWERS = ["the cat is on the mat", "The cat sat on the mat", "It's 4.50, so", "cat", "A well known fact (an old one)"]
TEXT_METRICS = rewards.f1, rewards.rouge_l, rewards.chrf


def test_english_scores_are_those_of_the_libraries():
    from rouge_score.rouge_scorer import RougeScorer
    from sacrebleu import sentence_chrf

    pairs, rouge = list(zip(ANSWERS, REPLIES, strict=True)), RougeScorer(["rougeL"])
    assert rewards.rouge_l(REPLIES, ANSWERS) == [rouge.score(*pair)["rougeL"].fmeasure for pair in pairs]
    assert rewards.chrf(REPLIES, ANSWERS) == [sentence_chrf(reply, [answer]).score / 100 for answer, reply in pairs]


def test_scores_by_hand():
    assert rewards.f1(REPLIES, ANSWERS) == pytest.approx([3 / 4, 1, 3 / 4, 0, 2 / 7])
    assert rewards.f1(["кот, кот и пёс", "我爱猫"], ["Кот и мышь", "我爱小狗"]) == pytest.approx([4 / 7, 4 / 7])
    assert rewards.rouge_l(["три один два", "猫爱我"], ["один два три", "我爱猫"]) == pytest.approx([2 / 3, 1 / 3])
    # Two of three characters, one of two pairs, and no triple.
    assert rewards.chrf(["abd"], ["abc"]) == pytest.approx([(2 / 3 + 1 / 2) / 3])
    assert rewards.f1(["A.", "the", "<think>A</think>B"], ["A"] * 3) == [1, 0, 0]


@pytest.mark.parametrize("metric", TEXT_METRICS)
def test_the_same_text_scores_1_in_any_script_and_no_text_0(metric):
    texts = ["Привет, мир", "東京は晴れ", "สวัสดี", "नमस्ते दुनिया", "مرحبا", "?", "🙂", "A"]
    assert metric(texts, texts) == [1] * len(texts)
    assert metric(["", "<think>A", "!"], ["A", "A", "?"]) == [0, 0, 0]


def test_a_cut_off_reply_is_scored_as_far_as_it_goes_except_as_json():
    def cut(text):
        return [replace(rewards.parse(text), is_cut_off=True)]

    assert rewards.f1(cut("one two"), ["one two three four"]) == [2 / 3]
    assert rewards.json(cut('{"a": 1}'), ['{"a": 1}']) == [0]


ORDER = {"id": 1, "paid": True, "tags": ["x", "y"], "to": {"city": "Köln", "zip": None}, "items": [{"n": 1}, {"n": 2}]}


@pytest.mark.parametrize(
    ("reply", "right"),
    [
        (json.dumps(ORDER | {"id": 1.0, "more": 3}), 7),
        (f"Here it is:\n```json\n{json.dumps(ORDER)}\n```\nDone.", 7),
        (json.dumps(ORDER | {"paid": 1, "id": "1"}), 5),
        (json.dumps(ORDER | {"tags": ["x", "y", "z"], "items": [{"n": 1}]}), 5),
        (json.dumps(ORDER | {"to": {"city": "Köln"}}), 6),
        (json.dumps(ORDER | {"to": "Köln", "items": 3}), 3),
        ('{"id": 2, "id": 1}', 0),
        (json.dumps(ORDER)[:-1], 0),
        ("[" * 5000, 0),
        ("[1]", 0),
    ],
    ids=range(10),
)
def test_json_gives_the_share_of_fields_that_are_right(reply, right):
    assert rewards.json([reply] * 2, [ORDER, json.dumps(ORDER)]) == [right / 7] * 2


def test_json_goes_on_from_a_prefill():
    question = Question("", [], '"a": 1, "b": 2}', {}, "line 1", prefill="{")
    (score,) = open_rewards(["json"]).score([question], [rewards.parse('"a": 1}')], [[]], ALONE)
    assert score.reward == 0.5


@pytest.mark.parametrize("column", ["answer", "completion"])
def test_json_takes_an_answer_that_the_record_holds_as_an_object(column, llama, tmp_path):
    data = write_jsonl(tmp_path / "data.jsonl", [{"prompt": "Why?", column: ORDER}])
    job = open_job(read_settings(GrpoSettings, {"model": llama, "data": data, "reward": "json"}), "prompts")
    question = tokenise(job, "prompts").data[0].question
    job.check_questions(job.rewards, [question])
    assert job.rewards.score([question], [rewards.parse('{"id": 1}')], [[]], ALONE)[0].reward == 1 / 7


def test_what_cannot_be_scored_is_refused(monkeypatch, llama, tmp_path):
    with pytest.raises(RefusedError, match="needs an answer that is a JSON object or array"):
        rewards.json(["{}"], ["Paris"])
    data = write_jsonl(tmp_path / "data.jsonl", [{"prompt": "Why?", "completion": "So.", "label": False}])
    with pytest.raises(RefusedError, match="marks its reply as bad"):
        open_job(read_settings(PredictSettings, {"model": llama, "data": data, "out": "o", "metric": "f1"}), "prompts")
    monkeypatch.setattr(overlap, "find_spec", lambda _: None)
    for name in ("rouge_l", "chrf"):
        with pytest.raises(RefusedError, match=r"tunefork\[metrics\]"):
            open_rewards([name])
