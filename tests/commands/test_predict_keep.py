"""`predict --samples` and `--keep`: which replies become records, how training reads those, and going on."""

import json
import shutil
from collections import defaultdict
from functools import partial

import pytest
from endpoints import endpoint
from inference_oracles import CPU, user
from tiny import save_tiny_model, write_jsonl
from vision import prompts_with_images, save_seeing

import tunefork
from tunefork._data.schema.images import sources_of
from tunefork._data.schema.reading import Reading
from tunefork._data.schema.records import sides_of
from tunefork._data.sources import open_data_source

CUT = {"message": {"content": "9 but"}, "finish_reason": "length"}
# A reply begins with its score.
REPLIES = {
    "graded": ["0.5 a", "1 b", "0 c", "2 d"],
    "cut": [CUT] * 4,
    "tied": ["1 a", "1 a ", "1 b", "1 a"],
    "mixed": [CUT, " ", "none a", "0 a"],
    "unscored": ["none a", "none b", "", 400],
}
PROMPTS = [{"prompt": prompt} for prompt in [*REPLIES, "graded"]]


def first_word(parsed):
    words = [(each.final.split() or ["9"])[0] for each in parsed]
    return [None if word == "none" else float(word) for word in words]


def length(completion_ids):
    return list(map(len, completion_ids))


def lines_of(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.fixture
def served():
    """`predict`, from a server that gives a prompt's replies in turn, and the same one for a seed again."""
    seeds = defaultdict(dict)

    def answer(body):
        own = seeds[prompt := body["messages"][-1]["content"]]
        return REPLIES[prompt][own.setdefault(body["seed"], len(own) % 4)]

    with endpoint(answer) as server:
        job = {"data": PROMPTS, "endpoint": server.url, "samples": 4, "concurrency": 1, "metric": first_word}
        predict = partial(tunefork.predict, "big", **job)
        predict.requests = server.requests
        yield predict


@pytest.mark.parametrize(
    ("options", "kept", "nothing"),
    [
        ({"keep": "best"}, [("graded", "2 d"), ("tied", "1 a"), ("mixed", "0 a")], {}),
        ({"keep": "best", "min_score": 2}, [("graded", "2 d")], {"failing": 2}),
        ({"keep": "passing"}, [("graded", "1 b"), ("graded", "2 d"), ("tied", "1 a"), ("tied", "1 b")], {"failing": 1}),
        ({"keep": "pairs"}, [("graded", "2 d", "0 c")], {"tied": 2}),
    ],
)
def test_only_whole_scored_and_distinct_replies_are_kept(options, kept, nothing, served, tmp_path, capsys):
    result = served(out=tmp_path / "out", **options)
    assert [tuple(line.values()) for line in lines_of(tmp_path / "out")] == kept
    assert result["gave_nothing"] == {"cut_off": 1, "unscored": 1, "duplicate": 1, **nothing}
    assert (result["records"], result["kept"], result["cut_off"]) == (6, len(kept), 5)
    assert "1 prompt gave nothing (cut off by --max-new-tokens)" in capsys.readouterr().err


def test_a_stop_at_any_line_of_the_records_or_of_their_log_loses_and_doubles_nothing(served, tmp_path):
    out, log = tmp_path / "out", tmp_path / ".out.tunefork"
    result, lines, entries = served(out=out, keep="passing"), out.read_bytes(), log.read_bytes()
    ends = [len(b"".join(entries.splitlines(True)[:count])) for count in range(8)]
    two = len(b"".join(lines.splitlines(True)[:2]))
    # The bytes of each file that were written, and the records that must be asked again.
    for size, logged, again in [(0, ends[2], 6), (two - 3, ends[2], 6), (two, ends[3] + 9, 4), (two + 3, None, 4)]:
        out.write_bytes(lines[:size])
        log.write_bytes(entries[:logged])
        served.requests.clear()
        assert served(out=out, keep="passing") == result
        assert (out.read_bytes(), log.read_bytes(), len(served.requests)) == (lines, entries, 4 * again)


def test_prompts_that_gave_nothing_are_not_asked_again(served, tmp_path):
    results = [served(out=tmp_path / "out", keep="passing", min_score=99) for _ in range(2)]
    assert (results[0], results[0]["kept"], len(served.requests)) == (results[1], 0, 24)


def test_kept_records_are_replaced_only_when_asked_and_once_the_new_ones_are_whole(served, tmp_path, monkeypatch):
    out = tmp_path / "out"
    best = served(out=out, keep="best") and out.read_text()
    with pytest.raises(tunefork.RefusedError, match="--keep differs"):
        served(out=out, keep="passing")
    for edited in (best + "mine\n", best.replace("0 a", "0 b")):
        out.write_text(edited)
        with pytest.raises(tunefork.RefusedError, match="has been changed"):
            served(out=out, keep="best")
    with monkeypatch.context() as patch:
        patch.setitem(REPLIES, "mixed", [401] * 4)
        with pytest.raises(tunefork.RunFailedError, match="key"):
            served(out=out, keep="passing", overwrite=True)
    assert out.read_text() == edited
    served.requests.clear()
    results = [served(out=out, keep="passing", overwrite=each) for each in (True, False)]
    assert [line["completion"] for line in lines_of(out)] == ["1 b", "2 d", "1 a", "1 b"]
    assert (results[0], len(served.requests)) == (results[1], 12)


@pytest.mark.parametrize(("keep", "method"), [("best", "sft"), ("pairs", "dpo")])
def test_training_reads_the_records_under_the_prompts_that_were_asked(keep, method, llama, tmp_path, capsys):
    tools = [{"type": "function", "function": {"name": "f", "parameters": {"type": "object", "properties": {}}}}]
    history = [user("Hi"), {"role": "assistant", "content": "Yes?"}]
    records = [{"prompt": "a", "tools": tools}, {"prompt": [*history, user("b")]}, {"prompt": "c"}, {"prompt": "d"}]
    good = {
        "a": {"message": {"tool_calls": [{"function": {"name": "f", "arguments": "{}"}}]}},
        "b": "Red",
        "c": '[{"role": "assistant", "content": "This is a text."}]',
        "d": {"message": {"content": "Blue", "reasoning_content": "Hm."}},
    }

    def is_good(parsed):
        return [each.text != "No" for each in parsed]

    with endpoint(lambda body: good.pop(body["messages"][-1]["content"], "No")) as server:
        job = {"endpoint": server.url, "samples": 2, "concurrency": 1, "metric": is_good, "system": "Be brief."}
        tunefork.predict("big", data=records, out=(out := tmp_path / "kept.jsonl"), keep=keep, **job)
    sides = [sides_of(record)[0][0] for record in open_data_source(str(out)).records()]
    asked = [(body["messages"], body.get("tools")) for body in server.requests[::2]]
    assert [(side.messages[:-1], side.tools) for side in sides] == asked
    assert [side.replies for side in sides] == [[2], [4], [2], [2]]
    replies = [side.messages[-1] for side in sides]
    assert replies[0]["tool_calls"][0]["function"] == {"name": "f", "arguments": {}}
    assert (replies[2]["content"][:9], replies[3]["content"]) == ('[{"role":', "<think>\nHm.\n</think>\n\nBlue")
    capsys.readouterr()
    getattr(tunefork, method)(model=llama, data=out, out=tmp_path / "run", steps=1, batch_size=2, **CPU)
    # The tiny model's template has no place for tools, which it says of any data that has some.
    warnings = [line for line in capsys.readouterr().err.splitlines() if line.startswith("warning")]
    assert ["tools" in line for line in warnings] == [True]


@pytest.fixture(scope="module")
def terse(llama, tmp_path_factory):
    """A model whose replies vary, and end."""
    records = [{"prompt": f"{row}?", "completion": " red" * (1 + row % 3)} for row in range(8)]
    out = tmp_path_factory.mktemp("terse")
    return tunefork.sft(model=llama, data=records, out=out, adapter="none", epochs=25, lr=0.01, **CPU).model_path


LOCAL = {"data": [{"prompt": f"{row}?"} for row in range(5)], "max_new_tokens": 6, "metric": length, **CPU}


@pytest.mark.slow
def test_the_best_is_the_highest_of_the_samples_and_a_small_top_p_is_greedy(terse, tmp_path):
    runs = {"all": {"samples": 4}, "best": {"samples": 4, "keep": "best"}, "narrow": {"top_p": 1e-6}, "greedy": {}}
    for name, options in runs.items():
        tunefork.predict(terse, out=tmp_path / name, **LOCAL, **options)
    ended = [[each for each in line["samples"] if "cut_off" not in each] for line in lines_of(tmp_path / "all")]
    best = [max(samples, key=lambda each: each["scores"]["length"])["prediction"] for samples in ended]
    assert lines_of(tmp_path / "best") == [{"prompt": f"{row}?", "completion": best[row]} for row in range(5)]
    assert best != [samples[0]["prediction"] for samples in ended]
    assert lines_of(tmp_path / "narrow") == lines_of(tmp_path / "greedy")


@pytest.mark.slow
def test_a_plain_prompt_and_a_begun_reply_stay_as_they_were_asked(terse, tmp_path):
    begun = [user("1?"), {"role": "assistant", "content": " red"}]
    job = {**LOCAL, "samples": 16, "keep": "best"}
    tunefork.predict(terse, out=tmp_path / "begun.jsonl", **job | {"data": [{"prompt": begun}]})
    (side,) = open_data_source(str(tmp_path / "begun.jsonl")).records()
    assert (side.prefill, side.messages[1]["content"][:8], len(side.messages)) == (" red", " red red", 2)

    base = shutil.copytree(terse, tmp_path / "base", ignore=shutil.ignore_patterns("chat_template*"))
    tunefork.predict(base, out=tmp_path / "plain.jsonl", **job | {"data": [{"instruction": "assistant"}]})
    (side,) = open_data_source(str(tmp_path / "plain.jsonl")).records()
    assert side.plain_prompt == "assistant\n"


@pytest.mark.slow
def test_an_episode_is_kept_with_its_calls_and_their_results(llama, tmp_path):
    def colour() -> str:
        """The colour."""
        return "red"

    call = {"role": "assistant", "content": "", "tool_calls": [{"name": "colour", "arguments": {}}]}
    messages = [user("What?"), call, {"role": "tool", "content": "red"}, {"role": "assistant", "content": "Yes"}]
    learning = {"adapter": "none", "epochs": 80, "lr": 0.01, "tools": colour, **CPU}
    model = save_tiny_model(tmp_path / "model", max_position_embeddings=1024)
    run = tunefork.sft(model=model, data=[{"messages": messages}], out=tmp_path / "run", **learning)
    job = {"data": [{"prompt": "What?"}], "tools": colour, "metric": "pattern:Yes", "keep": "passing", **CPU}
    tunefork.predict(run, out=tmp_path / "kept.jsonl", **job)
    (side,) = open_data_source(str(tmp_path / "kept.jsonl")).records()
    assert [(each["role"], each["content"]) for each in side.messages] == [(m["role"], m["content"]) for m in messages]
    assert (side.replies, side.tools[0]["function"]["name"]) == ([1, 3], "colour")


@pytest.mark.slow
def test_images_stay_in_their_places(tmp_path):
    records = [{"prompt": prompt, "completion": "red"} for prompt in prompts_with_images(tmp_path)]
    data, out = write_jsonl(tmp_path / "data.jsonl", records), tmp_path / "elsewhere" / "kept.jsonl"
    model = save_seeing(tmp_path / "model", "qwen3_vl")
    run = tunefork.sft(model=model, data=data, out=tmp_path / "run", adapter="none", epochs=15, lr=0.01, **CPU)
    tunefork.predict(run, data=data, out=out, metric="exact", keep="passing", max_new_tokens=4, **CPU)
    given, kept = (
        [each.messages for each in open_data_source(str(file), Reading(model_takes_images=True)).records()]
        for file in (data, out)
    )
    assert (kept, len(sources_of(kept[3]))) == (given, 3)


@pytest.mark.usefixtures("warm_ranks")
@pytest.mark.slow
def test_two_ranks_go_on_to_the_records_that_one_keeps(terse, tmp_path):
    out, job = tmp_path / "out", {**LOCAL, "metric": "pattern:red red", "samples": 4, "top_p": 0.9, "keep": "passing"}
    result, whole = tunefork.predict(terse, out=out, **job), out.read_bytes()
    out.write_bytes(whole[: len(whole) // 2])
    assert (tunefork.predict(terse, out=out, nproc=2, **job), out.read_bytes()) == (result, whole)
    assert result["kept"] >= 3
