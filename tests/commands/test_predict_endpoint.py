"""`predict --endpoint`, against a mock and against llama.cpp's server."""

import json
import signal
import subprocess
import sys
import threading
from collections import Counter

import pytest
from endpoints import endpoint
from gguf_checks import GGUF, as_printed, needs_llama_cpp
from inference_oracles import CPU, PAIRS, user
from tiny import save_tiny_model, write_jsonl

import tunefork

RECORDS = [{"id": row, "question": f"Is {row}?", "answer": f"{row} is"} for row in range(7)]
TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {"type": "object", "properties": {}}}}]


def lines_of(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def row_of(body):
    return int(body["messages"][-1]["content"].rstrip("?").split()[-1])


def right(body):
    return f"{row_of(body)} is"


@pytest.mark.slow
def test_each_record_is_asked_once_under_its_prompt_and_scored(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "big").mkdir()  # It is no model, and the server's name must not become its path.
    with endpoint(lambda body: right(body) if row_of(body) else "No") as server:
        job = {"data": RECORDS, "out": "out.jsonl", "endpoint": server.url, "metric": "exact"}
        job |= {"system": "Be brief.", "prompt_template": "Say {id}"}
        results = [tunefork.predict("big", **job) for _ in range(2)]
        with pytest.raises(tunefork.RefusedError, match="--model differs"):
            tunefork.predict("bigger", **job)
    system = {"role": "system", "content": "Be brief."}
    asked = [(each["model"], each["temperature"], each["messages"]) for each in sorted(server.requests, key=row_of)]
    assert asked == [("big", 0, [system, user(f"Say {row}")]) for row in range(7)]
    assert lines_of(tmp_path / "out.jsonl")[1] == RECORDS[1] | {"prediction": "1 is", "scores": {"exact": 1}}
    assert [each["metrics"] for each in results] == [{"exact": 6 / 7}] * 2


@pytest.mark.slow
def test_no_row_is_lost_or_doubled_by_a_server_in_trouble(tmp_path, command, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-secret")
    troubles, tries = {0: [429, 429], 1: [500], 2: [3.0], 3: [""], 4: [400, 400], 5: [401]}, Counter()

    def answer(body):
        tries[row := row_of(body)] += 1
        return troubles[row].pop() if troubles.get(row) else right(body)

    data, out = write_jsonl(tmp_path / "data.jsonl", RECORDS), tmp_path / "out.jsonl"
    with endpoint(answer) as server:
        words = "predict", "big", "--data", data, "--out", out, "--endpoint", server.url, "--request-timeout=1"
        status, _, err = command(*words)
        assert (status, "refused the key" in err, len(lines_of(out))) == (1, True, 4)
        status, printed, later = command(*words, "--concurrency=2", "--json")
    lines = lines_of(out)
    assert [line["id"] for line in lines] == list(range(7))
    assert [line["prediction"] for line in lines] == ["0 is", "1 is", "2 is", "", None, "5 is", "6 is"]
    assert (status, json.loads(printed)["unanswered"], "status 400" in lines[4]["error"]) == (0, 1, True)
    assert [tries[row] for row in range(6)] == [3, 2, 2, 1, 2, 2]
    assert "sk-secret" not in err + printed + later + "".join(each.read_text() for each in tmp_path.iterdir())


def test_a_server_that_refuses_every_request_leaves_no_file(tmp_path):
    with endpoint(lambda _: 400) as server, pytest.raises(tunefork.RunFailedError, match="refused every request"):
        tunefork.predict("big", data=RECORDS, out=tmp_path / "out.jsonl", endpoint=server.url)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("skips", [False, True])
def test_records_that_are_refused_in_a_row_are_asked_again(tmp_path, skips):
    out, refused = tmp_path / "out", set(range(2, 20))
    with endpoint(lambda body: 400 if row_of(body) in refused else right(body)) as server:
        job = {"data": [{"question": f"Is {row}?"} for row in range(21)], "out": out, "endpoint": server.url}
        with pytest.raises(tunefork.RunFailedError, match="16 records in a row"):
            tunefork.predict("big", **job)
        assert len(lines_of(out)) == 2
        refused = refused if skips else {5, 20}
        tunefork.predict("big", **job, skip_bad_rows=skips)
    assert [line["prediction"] for line in lines_of(out)] == [None if n in refused else f"{n} is" for n in range(21)]


def test_a_reply_with_half_a_character_is_not_kept_for_training(tmp_path):
    with endpoint(lambda body: "Yes \U0001f600" if row_of(body) else "Yes \ud83d") as server:
        job = {"data": RECORDS[:2], "out": tmp_path / "out", "endpoint": server.url}
        result = tunefork.predict("big", **job, keep="passing", metric="pattern:.")
    assert (result["kept"], result["gave_nothing"]) == (1, {"malformed": 1})


def test_each_sample_has_its_own_seed_and_its_place_in_the_line(tmp_path):
    records = [record | {"samples": 5} for record in RECORDS[:2]]
    with endpoint(lambda body: str(body["seed"])) as server:
        for _ in range(2):
            tunefork.predict("big", data=records, out=tmp_path / "out", endpoint=server.url, samples=3, top_p=0.9)
    lines = lines_of(tmp_path / "out")
    assert len({each["prediction"] for line in lines for each in line["samples"]}) == len(server.requests) == 6
    assert {(each["temperature"], each["top_p"]) for each in server.requests} == {(1, 0.9)}
    assert [(line["prediction"], line["data_samples"]) for line in lines] == [
        (line["samples"][0]["prediction"], 5) for line in lines
    ]


def test_tool_calls_go_both_ways(tmp_path):
    call = {"name": "add", "arguments": {"a": 1}}
    said = {"role": "assistant", "content": "", "tool_calls": [call]}
    messages = [user("Add."), said, {"role": "tool", "content": "2"}, {"role": "assistant", "content": "It is 2."}]
    calling = {"message": {"tool_calls": [{"function": call | {"arguments": '{"a": 1}'}}]}}
    with endpoint(lambda body: calling if len(body["messages"]) == 1 else "Two.") as server:
        data = [{"messages": messages, "tools": TOOLS}]
        result = tunefork.predict("big", data=data, out=tmp_path / "out", endpoint=server.url, metric="tool_call")
    last = max(server.requests, key=lambda body: len(body["messages"]))
    (sent,), answer = last["messages"][1]["tool_calls"], last["messages"][2]
    assert (last["tools"], sent["function"]["arguments"], answer["tool_call_id"]) == (TOOLS, '{"a": 1}', sent["id"])
    assert (lines_of(tmp_path / "out")[0]["earlier_turns"][0]["tool_calls"], result["metrics"]["tool_call"]) == (
        [call],
        1,
    )


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"nproc": 2}, "--nproc is for a local model"),
        ({"tools": "tools.py"}, "runs no functions"),
        ({"data": [{"prompt": "What?", "image": "a.png"}]}, "it has an image"),
        ({"data": [{"prompt": [user("What?"), {"role": "assistant", "content": "It"}]}]}, "begins the reply"),
        ({"endpoint": None, "concurrency": 2}, "--concurrency needs --endpoint"),
        ({"samples": 2, "temperature": 0}, "--samples has no use at --temperature 0"),
        ({"keep": "best"}, "chooses by a --metric"),
        ({"keep": "pairs", "metric": "exact"}, "needs two replies"),
        ({"min_score": 1}, "needs --keep"),
    ],
)
def test_what_cannot_work_is_refused_before_any_request(options, cause, tmp_path):
    with endpoint(right) as server, pytest.raises(tunefork.RefusedError, match=cause):
        tunefork.predict("big", **{"data": RECORDS, "out": tmp_path / "out", "endpoint": server.url, **options})
    assert server.requests == []


@pytest.mark.slow
def test_a_reward_model_scores_a_servers_replies_as_it_does_a_local_models(llama, train, tmp_path):
    job = {"data": RECORDS[:1], "metric": str(train("reward", PAIRS).path), **CPU}
    local = tunefork.predict(llama, out=tmp_path / "local", max_new_tokens=3, **job)
    with endpoint(lambda _: lines_of(tmp_path / "local")[0]["prediction"]) as server:
        assert tunefork.predict("big", out=tmp_path / "out", endpoint=server.url, **job)["metrics"] == local["metrics"]
        with pytest.raises(tunefork.RefusedError, match="no pass mark"):
            tunefork.predict("big", out=tmp_path / "kept", endpoint=server.url, keep="passing", **job)


@pytest.mark.slow
def test_a_judge_scores_a_servers_replies_and_never_gets_that_servers_key(tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "of-the-writer")
    (tmp_path / "rubric.md").write_text("1 if right.")
    job = {"data": RECORDS[:2], "metric": f"judge:{tmp_path / 'rubric.md'}", "keep": "passing", **CPU}
    with endpoint(right) as server, endpoint(lambda _: "Score: 1") as judge:
        job["endpoint"] = server.url
        served = tunefork.predict("big", out=tmp_path / "served", judge="j", judge_endpoint=judge.url, **job)
        assert [{"of-the-writer" in str(each) for each in own.requests} for own in (server, judge)] == [{True}, {False}]
        model = save_tiny_model(tmp_path / "judge", max_position_embeddings=2048)
        local = tunefork.predict("big", out=tmp_path / "local", judge=model, **job)
    # A random model writes no verdict that can be read.
    assert (served["kept"], local["gave_nothing"]) == (2, {"unscored": 2})


@pytest.mark.slow
def test_ctrl_c_does_not_wait_for_the_server(tmp_path):
    is_asked = threading.Event()
    with endpoint(lambda _: is_asked.set() or 300.0) as server:
        words = "--data", write_jsonl(tmp_path / "data.jsonl", RECORDS), "--out", tmp_path / "out"
        words = sys.executable, "-m", "tunefork", "predict", "big", "--endpoint", server.url, *words
        with subprocess.Popen(words, stderr=subprocess.PIPE, text=True) as process:
            try:
                assert is_asked.wait(120)
                process.send_signal(signal.SIGINT)
                assert "The same command goes on" in process.communicate(timeout=30)[1]
            finally:
                process.kill()


@pytest.mark.slow
@needs_llama_cpp
def test_llama_cpps_server_gives_the_replies_of_the_local_model(llama, tmp_path, monkeypatch):
    records = [{"prompt": f"What is {word}?", "completion": word} for word in ("red", "blue", "Yes")]
    learning = {"adapter": "none", "epochs": 40, "lr": 0.01, "system": "Colour:", **CPU}
    run = tunefork.sft(model=llama, data=records, out=tmp_path / "run", **learning)
    with as_printed(tunefork.export(run, out=tmp_path / "gguf", **GGUF)) as server:
        job = {"data": records, "endpoint": f"http://127.0.0.1:{server.port}/v1", "system": "Colour:"}
        monkeypatch.setenv("OPENAI_API_KEY", "wrong")
        with pytest.raises(tunefork.RunFailedError, match="refused the key"):
            tunefork.predict("tiny", out=tmp_path / "out", **job)
        monkeypatch.setenv("OPENAI_API_KEY", server.key)
        tunefork.predict("tiny", out=tmp_path / "out", **job)
        tunefork.predict("tiny", out=tmp_path / "kept", samples=3, top_p=0.1, metric="exact", keep="passing", **job)
        job |= {"data": [*records, {"prompt": "red " * 9000, "completion": "red"}], "max_new_tokens": 1}
        short = tunefork.predict("tiny", out=tmp_path / "short", **job)
    tunefork.predict(run, data=records, out=tmp_path / "local", **CPU)
    assert lines_of(tmp_path / "out") == lines_of(tmp_path / "local")
    assert [line["completion"] for line in lines_of(tmp_path / "kept")] == ["red", "blue", "Yes"]
    assert (short["cut_off"], short["unanswered"]) == (3, 1)
