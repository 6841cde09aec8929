"""`eval`'s intervals, comparisons, held-out records, choices and page, and a sweep's noise."""

import json
import re
import shutil
from html import escape, unescape

import pytest
import torch
from browser import dom_of
from inference_oracles import CPU, PAIRS, RECORDS, TOKENIZER, asking, loaded, user
from oracles import column, eager_logprobs
from scipy import stats
from tiny import save_tiny_model, uneven_records, write_jsonl

import tunefork
from tunefork._commands.eval import print_evaluation
from tunefork._commands.sweep import print_sweep
from tunefork._core.files import cache_folder
from tunefork._evaluation import page
from tunefork._evaluation.measuring import Findings
from tunefork._evaluation.verdict import Evaluated, result_of
from tunefork._generation.rollout_generator import RolloutGenerator
from tunefork._runs.held_out import held_out_scores
from tunefork._runs.intervals import Mean

HOSTILE = '</script><img src=x onerror="document.title=1"><!-- \u202e'
CHOICES = ["no", "not now", "yes"]
ASKED = [{"prompt": each["prompt"], "completion": CHOICES[row % 3]} for row, each in enumerate(RECORDS)]


def length(completions, **_):
    return [-sum(map(ord, text)) for text in completions]


@torch.no_grad()
def logprobs(model, prompt, reply):
    ids = [*(prompt := asking(user(prompt))), *TOKENIZER.encode(reply), 2]
    return eager_logprobs(model, ids, [place >= len(prompt) for place in range(len(ids))])


@pytest.mark.slow
def test_models_are_compared_record_by_record_and_a_copy_never_differs(llama, tuned, command, tmp_path):
    copy, data = shutil.copytree(tuned.path, tmp_path / "copy"), write_jsonl(tmp_path / "data.jsonl", RECORDS)
    status, out, _ = command("eval", tuned.path, "--data", data, "--against", llama, copy, "--json")
    result = json.loads(out)
    before, after = (
        [logprobs(model, *each.values()).mean() for each in RECORDS] for model in (loaded(llama), loaded(llama, tuned))
    )
    found = result["base"]["versus"]["loss"]
    assert (status, found["better"], found["worse"]) == (0, sum(a > b for a, b in zip(after, before, strict=True)), 0)
    assert found["difference"] == pytest.approx(result["model"]["loss"] - result["base"]["loss"])
    assert result["against"][0]["versus"] == result["base"]["versus"]
    assert [each["outcome"] for each in result["verdicts"]] == ["better", "better", "within noise"]
    for side in ("model", "base"):
        for name in ("loss", "perplexity"):
            assert result[side]["intervals"][name][0] < result[side][name] < result[side]["intervals"][name][1]
    assert "the model is better than the base, beyond noise" in command("eval", tuned.path, "--data", data)[1]


@pytest.mark.slow
def test_a_plain_model_is_asked_as_the_run_is_and_another_run_as_it_was_trained(llama, train):
    data = [{"q": each["prompt"], "a": each["completion"]} for each in RECORDS]
    first, second = (train("sft", data, columns="completion=a", prompt_template=f"{word} {{q}}") for word in "AB")
    asked = {"data": data, "metric": length, "max_new_tokens": 4, **CPU}
    result = tunefork.eval(first, against=[llama, second], **asked)
    assert result["against"][0]["samples"] == result["base"]["samples"]
    assert result["against"][1]["samples"] == tunefork.eval(second, **asked)["model"]["samples"]
    assert result["against"][1]["is_all_trained"]


def test_a_verdict_names_what_may_have_flattered_the_winner():
    def evaluated(name, right, is_all_trained=False):
        values = {"metric/exact": right, "cut_off": 1 - right}
        means = {key: Mean.of((row, value, 1) for row in range(20)) for key, value in values.items()}
        return Evaluated(name, Findings(means), None, is_all_trained)

    def texts(model, base, *against):
        return [each["text"] for each in result_of("rewards", model, base, against, bool)["verdicts"]]

    won, tied = texts(evaluated("run", 1, is_all_trained=True), evaluated("base", 0), evaluated("other", 1))
    assert "The model has trained on all these records. But 100% of the replies of the base were cut off" in won
    assert "cut off" not in tied
    (lost,) = texts(evaluated("run", 0), evaluated("base", 1))
    assert ("replies of the model were cut off" in lost, "has trained" in lost) == (True, False)


def test_losses_on_other_tokens_are_not_compared(tuned, tmp_path):
    other = save_tiny_model(tmp_path / "other")
    tokenizer = json.loads((other / "tokenizer.json").read_text())
    tokenizer["model"]["merges"] = []
    (other / "tokenizer.json").write_text(json.dumps(tokenizer))
    result = tunefork.eval(tuned, data=RECORDS, against=other, **CPU)
    assert (result["against"][0]["versus"], result["verdicts"][1]["outcome"]) == ({}, "unknown")


@pytest.mark.slow
def test_a_run_alone_is_evaluated_on_what_it_held_out(llama, train, tuned, tmp_path):
    data = write_jsonl(tmp_path / "data.jsonl", uneven_records(13))
    run = train("sft", data, eval_data=None, eval_share=0.3, weights=[0.5], save_every=1)
    result = tunefork.eval(run, **CPU)
    assert [result[side]["loss"] for side in ("base", "model")] == pytest.approx(column(run, "loss", "eval"), rel=1e-5)
    assert (result["data"]["kept"], result["data"]["trained_on"]) == (run.info["eval_data"]["kept"], 0)
    early = tunefork.eval(run, checkpoint=1, metric=length, max_new_tokens=2, **CPU)
    assert early["base"]["versus"]["metric/length"]["records"] == result["data"]["kept"]
    assert tunefork.eval(tuned, **CPU)["model"]["loss"] == pytest.approx(column(tuned, "loss", "eval")[-1], rel=1e-5)
    write_jsonl(data, uneven_records(14)[1:])
    for model, cause in (
        (run, "has changed"),
        (llama, "is no run"),
        (train("sft", RECORDS, eval_data=None), "no records"),
    ):
        with pytest.raises(tunefork.RefusedError, match=cause):
            tunefork.eval(model, **CPU)


@pytest.mark.parametrize(
    ("method", "data", "settings"),
    [
        ("dpo", PAIRS, {"loss": "orpo"}),
        ("kto", PAIRS, {}),
        ("distill", RECORDS, {"on_policy": True, "max_new_tokens": 3}),
        ("grpo", RECORDS, {"reward": length, "group_size": 2, "max_new_tokens": 3}),
    ],
    ids=["dpo", "kto", "distill", "grpo"],
)
def test_a_runs_scores_by_record_add_up_to_its_held_out_figure(llama, train, method, data, settings):
    run = train(method, data, **settings, **{"teacher": llama} if method == "distill" else {})
    name = "reward" if method == "grpo" else "loss"
    scores = held_out_scores(run, 2, name)
    assert (scores.rows.tolist(), scores.value) == ([*range(7)], pytest.approx(column(run, name, "eval")[-1], rel=1e-4))


@pytest.mark.slow
def test_a_run_that_learned_from_rewards_is_judged_by_those_but_runs_no_code_unasked(train):
    sampling = {"steps": 1, "group_size": 2, "max_new_tokens": 2}
    assert "metric/pattern" in tunefork.eval(train("grpo", RECORDS[:1], reward="pattern:e", **sampling), **CPU)["model"]
    with pytest.raises(tunefork.RefusedError, match="Name that again with --metric"):
        tunefork.eval(train("grpo", RECORDS[:1], reward=length, **sampling), **CPU)


@pytest.mark.slow
def test_a_sweep_says_which_points_are_within_noise_of_its_winner(llama, tmp_path, capsys):
    same = [{"prompt": each["prompt"], "completion": "yes"} for each in uneven_records(24)]
    result = tunefork.sweep(
        "sft", grid="lr=0,0.01,0.01000001", model=llama, data=same, eval_share=0.4, steps=3, out=tmp_path, **CPU
    )
    print_sweep(result)
    (close,) = {"lr-0.01", "lr-0.01000001"} - {result["best"]}
    assert f"Its lead over {close} is within noise" in capsys.readouterr().out
    assert result["points"][0]["versus"]["interval"][1] < 0


@pytest.mark.slow
def test_choices_are_scored_with_their_stop_token_as_transformers_scores_them(llama, tuned):
    result = tunefork.eval(tuned, data=ASKED, choices=CHOICES, metric="exact", **CPU)
    for side, model in (("base", loaded(llama)), ("model", loaded(llama, tuned))):
        shares = torch.tensor([[logprobs(model, each["prompt"], c).sum() for c in CHOICES] for each in ASKED])
        answers = torch.arange(7) % 3
        right = int((shares.argmax(1) == answers).sum())
        assert result[side]["accuracy"] == result[side]["metric/exact"] == pytest.approx(right / 7)
        assert result[side]["loss"] == pytest.approx(
            float(torch.nn.functional.cross_entropy(shares, answers)), rel=1e-5
        )
        expected = stats.binomtest(right, 7).proportion_ci(method="wilson")
        assert result[side]["intervals"]["accuracy"] == pytest.approx(list(expected))
    assert "roc_auc" not in result["model"]
    two = tunefork.eval(llama, data=[each for each in ASKED if each["completion"] != "no"], choices=CHOICES[1:], **CPU)
    assert {"roc_auc", "calibration_error", "macro_f1"} <= two["model"]["intervals"].keys()
    with pytest.raises(tunefork.RefusedError, match="2 of 7 records are not among the --choices"):
        tunefork.eval(llama, data=ASKED, choices=CHOICES[:2], **CPU)


@pytest.mark.parametrize("nproc", [None, pytest.param(2, marks=[pytest.mark.slow, pytest.mark.exhaustive])])
def test_predict_gives_each_choices_share(llama, tmp_path, nproc, warm_ranks):
    data, out = [*ASKED, {"prompt": " ", "completion": "no"}], tmp_path / "out.jsonl"
    tunefork.predict(llama, data=data, choices=CHOICES, out=out, nproc=nproc, **CPU)
    *lines, empty = map(json.loads, out.read_text().splitlines())
    for line in lines:
        shares = torch.tensor([logprobs(loaded(llama), line["prompt"], each).sum() for each in CHOICES]).softmax(0)
        assert line["probabilities"] == pytest.approx(dict(zip(CHOICES, shares.tolist(), strict=True)), rel=1e-4)
        assert line["prediction"] == CHOICES[shares.argmax()]
    assert (len(lines), empty["prediction"]) == (7, None)


@pytest.mark.slow
def test_a_stopped_eval_goes_on_and_leaves_nothing_behind(tuned, monkeypatch):
    sample, calls = RolloutGenerator.sample, []

    def stopping(generator, examples, *rest):
        calls.append(len(examples))
        if len(calls) == 4:
            raise KeyboardInterrupt
        return sample(generator, examples, *rest)

    data = [{"prompt": f"New {row}"} for row in range(70)]
    asked = {"data": data, "metric": length, "max_new_tokens": 2, "temperature": 1, **CPU}
    unbroken, left = tunefork.eval(tuned, **asked), set(cache_folder().glob("evaluations/*"))
    monkeypatch.setattr(RolloutGenerator, "sample", stopping)
    with pytest.raises(KeyboardInterrupt):
        tunefork.eval(tuned, **asked)
    assert (tunefork.eval(tuned, **asked), calls) == (unbroken, [64, 6, 64, 6, 6])
    assert set(cache_folder().glob("evaluations/*")) == left


def test_the_page_replaces_only_a_page_of_its_own(tuned, tmp_path):
    data, own = write_jsonl(tmp_path / "data.jsonl", PAIRS), tmp_path / "new/eval.html"
    for _ in range(2):
        assert tunefork.eval(tuned, data=data, report=own, **CPU)["report"] == str(own)
    assert PAIRS[0]["rejected"] in own.read_text()
    for path, cause in ((data, "which this job reads"), (tuned.path / "report.html", "not a page that eval wrote")):
        with pytest.raises(tunefork.RefusedError, match=cause):
            tunefork.eval(tuned, data=data, report=path, **CPU)


@pytest.mark.slow
def test_the_page_filters_ten_thousand_records_in_chromium_and_keeps_text_as_text(tuned, tmp_path, monkeypatch):
    data = [{"prompt": f"{row} {HOSTILE * (row == 1)}", "completion": HOSTILE[row % 2 :]} for row in range(10)]
    records = page._records
    monkeypatch.setattr(page, "_records", lambda *arguments: records(*arguments) * 1000)
    result = tunefork.eval(tuned, data=data, metric=length, max_new_tokens=3, report=tmp_path / "eval.html", **CPU)

    def shown(link):
        dom = dom_of(f"{(tmp_path / 'eval.html').as_uri()}#{link}", tmp_path)
        drawn = dom[: dom.index('<script id="data"')]
        assert ("<img" not in drawn, "<title>1<" not in drawn, drawn.count("card record")) == (True, True, 50)
        return re.search(r'id="count"[^>]*>1 to 50 of ([\d,]+)<', drawn)[1], unescape(drawn)

    counts = result["base"]["versus"]["metric/length"]
    side = max(("better", "worse"), key=counts.get)
    assert shown(f"show={side}")[0] == f"{counts[side]},000"
    count, text = shown("search=1 </SCRIPT")
    assert (count, HOSTILE[:-1] + "\\u202e" in text) == ("1,000", True)


@pytest.mark.slow
def test_benchmarks_need_no_data_and_get_a_verdict_and_a_page(llama, train, tmp_path):
    questions = [{"text": each["prompt"], "choices": CHOICES, "gold": row % 3} for row, each in enumerate(RECORDS)]
    task = {"task": "own", "dataset_path": "json", "test_split": "test", "output_type": "multiple_choice"}
    task |= {"doc_to_text": "text", "doc_to_choice": "choices", "doc_to_target": "gold"}
    task["dataset_kwargs"] = {"data_files": {"test": str(write_jsonl(tmp_path / "own.jsonl", questions))}}
    (tmp_path / "own.yaml").write_text(json.dumps(task))
    asked = {"benchmark": tmp_path / "own.yaml", "against": llama, **CPU}
    result = tunefork.eval(train("sft", RECORDS, eval_data=None), report=tmp_path / "eval.html", **asked)
    assert (result["kind"], result["data"]) == ("benchmarks", None)
    assert result["against"][0]["versus"] == result["base"]["versus"]
    assert result["base"]["versus"]["benchmark/own/acc"]["records"] == 7
    assert escape(result["verdicts"][0]["text"]) in (tmp_path / "eval.html").read_text()
    print_evaluation(result)
