"""Records as people have them: nested, in workbooks and other encodings, with templates and arguments."""

import csv
import json
import os

import numpy as np
import pytest
import yaml
from data_helpers import chat, items_in, records_in, turns
from openpyxl import Workbook
from oracles import column, stopping_after
from stock_templates import FOLDER, conversation, stock
from tiny import CHATML, tiny_tokenizer, uneven_pairs, write_jsonl

import tunefork
from tunefork._cli import main
from tunefork._config import DataSettings
from tunefork._config.reading import read_settings, read_yaml
from tunefork._core.errors import RefusedError
from tunefork._data import cache as token_cache
from tunefork._data.problems import BadRow
from tunefork._data.templates.encoding import Encoder, long_sequences, merge
from tunefork._data.templates.rendering import Renderer
from tunefork._data.templates.turns import TurnWriter
from tunefork._evaluation.chatting import Prompter
from tunefork._evaluation.settings import ChatSettings

CPU = {"device": "cpu", "precision": "fp32"}
TOKENIZER = tiny_tokenizer()
ASKING = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"


@pytest.fixture
def shown(llama):
    """Each sequence as its untrained text and its trained text."""

    def show(data, model=llama, **settings):
        lines = tunefork.preview(model=model, data=data, **settings)
        masked = [(np.array(line["ids"]), np.array(line["trained"])) for line in lines]
        return [(TOKENIZER.decode(ids[~mask]), TOKENIZER.decode(ids[mask][:-1])) for ids, mask in masked]

    return show


def calling(*cities):
    calls = [{"function": {"name": "weather", "arguments": {"city": city}}} for city in cities]
    return {"role": "assistant", "content": "", "tool_calls": calls}


@pytest.mark.parametrize("cities", [("Oslo", "Rome"), ("Oslo", "Oslo")])
@pytest.mark.parametrize("is_history", [False, True])
def test_every_calls_arguments_are_in_the_tokens_or_the_record_is_refused(load, marked, cities, is_history):
    asked = [*chat("The weather in Oslo and Rome?"), calling(*cities)]
    later = [{"role": "tool", "content": "Sun."}, {"role": "assistant", "content": "Fine."}, *chat("Sure?")]
    record = {"prompt": asked + later, "completion": "Yes."} if is_history else {"messages": asked}
    with pytest.raises(RefusedError, match=r"line 1: the chat template leaves out"):
        load([record], stock("gptoss"))
    tokenizer = stock("qwen3")
    assert marked(load([record], tokenizer)[0], tokenizer)[0].count('"city"') == 2


@pytest.mark.parametrize("form", ["replies", "prompts"])
def test_an_earlier_message_that_the_template_skips_is_refused(load, form):
    skipping = tiny_tokenizer(
        CHATML.replace("in messages", "in messages if m.role != 'system' or loop_first is defined")
    )
    prompt = [{"role": "system", "content": "a"}, *chat("a", "b", "c")]
    with pytest.raises(RefusedError, match=r"leaves out the text of message 1 \(system\)"):
        load([{"prompt": prompt, "completion": "d"}], skipping, form=form)


def test_a_prompt_that_ends_with_the_assistant_is_continued(llama, shown):
    prompt, begun = chat("Where?", '{"city":'), ASKING.format("Where?") + '{"city":'
    for record in ({"prompt": prompt}, {"prompt": prompt, "answer": ' "Oslo"}'}):
        assert shown([record], method="grpo") == [(begun, "")]
    assert shown([{"prompt": prompt, "completion": ' "Oslo"}'}]) == [(begun, ' "Oslo"}')]
    assert shown([{"prompt": prompt, "chosen": " 1", "rejected": " 2"}]) == [(begun, " 1"), (begun, " 2")]
    assert Prompter(ChatSettings(model=str(llama)))(prompt).text == begun


def test_a_prompts_last_reply_is_the_answer_where_a_reward_needs_one(llama):
    result = tunefork.eval(llama, data=[{"prompt": chat("1+1?", "2")}], metric="number", max_new_tokens=1, **CPU)
    assert result["model"]["samples"][0]["prompt"] == chat("1+1?")


def test_a_prefill_under_a_thinking_template_is_as_transformers_continues_it(load):
    tokenizer, prompt = stock("qwen3"), chat("Where?", "In")
    (example,) = load([{"prompt": prompt}], tokenizer, form="prompts")
    expected = tokenizer.apply_chat_template(prompt, continue_final_message=True, tokenize=False)
    assert tokenizer.decode(example.sequences[0].ids) == expected


@pytest.mark.parametrize("columns", [None, "input=instances.input,completion=instances.output"])
def test_each_instance_is_a_record(shown, columns):
    instances = [{"input": "1, 2", "output": "3"}, {"input": "", "output": "0"}]
    expected = [(ASKING.format("Add.\n\n1, 2"), "3"), (ASKING.format("Add."), "0")]
    assert shown([{"id": "t", "instruction": "Add.", "instances": instances}], columns=columns) == expected


@pytest.mark.parametrize("instances", [[], [{"x": 1}, {"x": 2}], [{"input": "Z", "a": "other"}]])
def test_instances_beside_the_reply_are_only_a_column(shown, instances):
    record = {"q": "Why?", "a": "So.", "instances": instances}
    assert shown([record], columns="prompt=q,completion=a") == [(ASKING.format("Why?"), "So.")]


def test_fields_beside_a_path_are_listed_as_unused(shown, capsys):
    shown([{"x": {"q": "Why?", "a": {"text": "So.", "image": "a.png"}}}], columns="prompt=x.q,completion=x.a.text")
    said = capsys.readouterr().err
    assert ("columns not used: 'x.a.image'." in said, "without its media" in said) == (True, True)


def test_a_reply_that_is_a_dialogue_stays_text(shown):
    pair = {"prompt": "Write a dialogue.", "chosen": "Human: hi\nAssistant: a", "rejected": "Human: hi\nAssistant: b"}
    assert [reply for _, reply in shown([pair])] == [pair["chosen"], pair["rejected"]]


def test_columns_take_dotted_paths(shown):
    record = {"question": "Why?", "a": {"B": [{"c": "So."}, {"c": "No."}]}}
    assert shown([record], columns="completion=a.b.0.c") == [(ASKING.format("Why?"), "So.")]
    assert shown([record | {"a": json.dumps(record["a"])}], columns="completion=a.B.-1.c")[0][1] == "No."
    with pytest.raises(RefusedError, match=r"'a\.b' is a list of 2"):
        shown([record], columns="completion=a.b.2.c")
    with pytest.raises(RefusedError, match=r"completion=a\.B\.0\.c"):
        shown([record], method="sft")


def test_a_path_enters_every_item_of_lists_within_lists(tmp_path):
    def asked(question, *answers):
        return {"question": question, "answers": [{"text": text} for text in answers]}

    paragraphs = [{"context": "C", "qas": [asked("P", "A", "B"), asked("None?")]}, {"context": "", "qas": []}]
    articles = [{"paragraphs": paragraphs}, {"paragraphs": [{"context": "D", "qas": [asked("Q", "E")]}]}]
    path = write_jsonl(tmp_path / "squad.json", [{"set": {"data": articles}}])
    within = "set.data.paragraphs"
    columns = {"input": f"{within}.context", "prompt": f"{within}.qas.question"}

    def read(answer):
        items = items_in(path, columns | {"completion": f"{within}.qas.{answer}"})
        return [item.cause if isinstance(item, BadRow) else turns(item) for item in items]

    unanswered, unasked = (f"'{within}.{name}' is an empty list." for name in ("qas.answers", "qas"))
    assert read("answers.text") == [["P\n\nC", "A"], ["P\n\nC", "B"], unanswered, unasked, ["Q\n\nD", "E"]]
    assert read("answers.0.text")[::3] == [["P\n\nC", "A"], ["Q\n\nD", "E"]]
    side_by_side = write_jsonl(tmp_path / "lists.json", [{"q": [{"text": "P"}, {"text": "Q"}], "a": [{"text": "A"}]}])
    with pytest.raises(RefusedError, match="leads nowhere"):
        records_in(side_by_side, {"prompt": "q.text", "completion": "a.text"})


def test_problem_and_solution_are_a_prompt_and_its_reply(shown, llama):
    record = {"problem": "1+1?", "solution": "It is 2."}
    assert shown([record]) == [(ASKING.format("1+1?"), "It is 2.")]
    assert tunefork.preview(model=llama, data=[record | {"answer": "2"}], method="grpo")[0]["answer"] == "2"
    with pytest.raises(RefusedError, match="could be the completion"):
        shown([record | {"answer": "2"}], method="sft")


def test_each_source_has_its_own_columns(llama, tmp_path, capsys):
    one = write_jsonl(tmp_path / "one.jsonl", [{"q": "A?", "a": "B."}])
    other = write_jsonl(tmp_path / "other.jsonl", [{"messages": chat("C?", "D.")}])
    words = ["preview", "--model", str(llama), "--data", str(one), str(other), "--eval-data", str(one), "--columns"]
    assert main([*words, "prompt=q,completion=a", "auto"]) == 0
    assert "⟦D." in capsys.readouterr().out
    assert main([*words, *["auto"] * 4]) == 2
    assert "one for each: 3, not 4" in capsys.readouterr().err


@pytest.mark.parametrize(
    "respell", [str.lstrip, lambda text: text.lstrip().replace("\n\n", "\n"), lambda text: text[1:]]
)
def test_a_transcript_needs_no_blank_line_before_it(shown, respell):
    start = "\n\nHuman: Hi\n\nAssistant: Yes?\n\nHuman: Why?\n\nAssistant:"
    for pair in (
        {"chosen": f"{start} So.", "rejected": f"{start} No."},
        {"prompt": start, "chosen": " So.", "rejected": " No."},
    ):
        expected = shown([pair])
        assert shown([{key: respell(text) if "Human" in text else text for key, text in pair.items()}]) == expected
        assert "Human" not in expected[0][0]


def test_a_margin_enters_the_reward_models_loss_and_unused_columns_are_listed(llama, tmp_path, capsys):
    pairs = [pair | {"margin": 2, "source": "web"} for pair in uneven_pairs(4)]
    run = tunefork.reward(model=llama, data=pairs, steps=1, batch_size=1, out=tmp_path / "reward", **CPU)
    assert column(run, "loss") == [
        pytest.approx(np.log1p(np.exp(2 - lead)), rel=1e-5) for lead in column(run, "margin")
    ]
    assert run.info["unused_columns"] == ["source"]
    tunefork.preview(model=llama, data=pairs, method="dpo")
    assert "columns not used: 'source', 'margin'." in capsys.readouterr().err
    with pytest.raises(RefusedError, match="the margin is 'wide'"):
        tunefork.preview(model=llama, data=[pairs[0] | {"margin": "wide"}], method="reward")


@pytest.mark.parametrize(
    "record",
    [
        {"messages": [{"role": "user", "content": "What?", "images": ["a.png"]}, *chat("", "A cat.")[1:]]},
        {"prompt": [{"role": "user", "content": [{"text": "What?", "image_url": "a.png"}]}], "completion": "A cat."},
        {"prompt": "Draw.", "chosen": [{"role": "assistant", "content": "So.", "Audio": "a.wav"}], "rejected": "No."},
        {"prompt": "What?", "completion": "A cat.", "video": "a.mp4"},
        {"instruction": "What?", "instances": [{"output": "A cat.", "image_path": "a.png"}]},
    ],
)
def test_media_refuse_the_record_wherever_they_sit(shown, record):
    with pytest.raises(RefusedError, match=r"it has an image|'(audio|video)'.*([Vv]ideo)"):
        shown([record])


@pytest.mark.parametrize(
    "text",
    [
        '{"prompt": "A?", "completion": "B."}\n\n{"prompt": "C?", "completion": "D."}\n',
        '[\n {"prompt": "A?", "completion": "B."}, {"prompt": "C?", "completion": "D."}]',
        "Prompt\tCompletion\nA?\tB.\nC?\tD.\n",
        "My data\nprompt;completion\nA?;B.\nC?;D.\n",
    ],
)
def test_records_that_were_saved_as_txt_are_read_as_records(tmp_path, text):
    (tmp_path / "data.txt").write_text(text)
    assert list(map(turns, records_in(tmp_path / "data.txt"))) == [["A?", "B."], ["C?", "D."]]


def test_a_txt_that_may_be_a_table_is_refused_until_it_is_named(tmp_path):
    path = tmp_path / "data.txt"
    path.write_text("Good food.\t1\nBad food.\t0\n")
    with pytest.raises(RefusedError, match=r"prompt=0,completion=1.*--columns text=text"):
        records_in(path)
    assert records_in(path, {"text": "text"})[0].text == path.read_text()
    path.write_text("title,body\nA?,B.\n")
    with pytest.raises(RefusedError, match="prompt=title,completion=body"):
        records_in(path)


@pytest.mark.parametrize(
    "text",
    [
        "\tIt was late.\n\tThe question, he said, was the answer.\n{He left.}\n",
        "1.\tThe first clause.\n2.\tThe second.\n",
        "ANNA\tWho is it?\nBEN:\tMe.\n",
        '{"name": "x"} is an example of JSON.\n',
        "Question, answer\n\nAn essay.\n",
    ],
)
def test_a_document_in_a_txt_stays_one(tmp_path, text):
    (tmp_path / "data.txt").write_text(text)
    assert records_in(tmp_path / "data.txt")[0].text == text


def test_what_a_spreadsheet_saves_trains_as_its_csv_does(shown, tmp_path, capsys):
    rows = [
        ["Prompt", "Completion", "Note"],
        ['Café, "é"?\nWell?', "1.50", ""],
        ["Share?", "25%", "x"],
        ["N?", "7", ""],
    ]
    for name, encoding, delimiter in (
        ("plain.csv", "utf-8", ","),
        ("wide.txt", "utf-16", "\t"),
        ("old.csv", "cp1252", ";"),
    ):
        with (tmp_path / name).open("w", encoding=encoding, newline="") as file:
            csv.writer(file, delimiter=delimiter).writerows(rows)
    book = Workbook()
    for row in (["Our data"], [], rows[0], [rows[1][0], 1.5], ["Share?", 0.25, "x"], [], ["N?", 7.0]):
        book.active.append(row)
    book.active["B4"].number_format, book.active["B5"].number_format = "0.00", "0%"
    book.create_sheet("Notes").append(["Unread."])
    book.save(tmp_path / "book.xlsx")
    expected = shown(tmp_path / "plain.csv")
    assert shown(tmp_path / "book.xlsx") == expected
    assert "and not 'Notes'" in capsys.readouterr().err
    for name, encoding in (("wide.txt", "utf-16"), ("old.csv", "cp1252")):
        assert shown(tmp_path / name, encoding=encoding) == expected
        with pytest.raises(RefusedError, match="--encoding"):
            shown(tmp_path / name)
    with pytest.raises(RefusedError, match="as a workbook"):
        shown((tmp_path / "plain.csv").rename(tmp_path / "false.xlsx"))


def test_yaml_refuses_a_repeated_key_and_reads_leading_zeros_as_decimal(tmp_path):
    path = tmp_path / "config.yaml"
    path.write_text("steps: 0100\nsystem: 12:30\nseed: 0x10\n")
    assert read_yaml(path) == {"steps": 100, "system": "12:30", "seed": 16}
    for text in ("lr: 1\nlr: 2\n", "batch-size: 1\nbatch_size: 2\n", "columns: {prompt: a,\n  prompt: b}"):
        path.write_text(text)
        with pytest.raises(RefusedError, match="twice, on lines 1 and 2"):
            read_yaml(path)


def long_chat(count):
    """A reply that opens with a line break can fuse with its prompt."""
    return chat(*("\n" * (index == 21) + f"Is {index} red or blue?" for index in range(count)))


def test_preparing_a_conversation_grows_with_its_length(load, monkeypatch):
    render, rendered = Renderer.__call__, []
    monkeypatch.setattr(
        Renderer, "__call__", lambda *given, **ask: rendered.append(len(given[1])) or render(*given, **ask)
    )
    work = []
    for count in (60, 600):
        rendered.clear()
        (example,) = load([{"messages": long_chat(count)}])
        work.append(sum(rendered))
    assert work[1] < 12 * work[0]
    assert sum(sequence.ids[sequence.trained].tolist().count(2) for sequence in example.sequences) == 300


@pytest.mark.parametrize(
    "name", ["smollm2", "llama3_1", "qwen3", "gptoss", "gemma3", "glm4moe", "mistral_medium_3_5", None]
)
def test_a_long_conversation_has_the_tokens_of_its_replies_one_by_one(name):
    counting = CHATML.replace("{{ m.role }}", "{{ m.role }} {{ loop.index }}").replace(
        "assistant\n", "assistant {{ messages | length + 1 }}\n"
    )
    tokenizer = stock(name) if name else tiny_tokenizer(counting)
    record = conversation([{"role": "system", "content": "Be red."}, *long_chat(30)])
    record.replies.remove(8)
    writer, encoder = TurnWriter(tokenizer, ()), Encoder(tokenizer)
    quick, slow = merge(long_sequences(record, writer, encoder)), merge(encoder.sequences(writer.turns(record)))
    assert [(each.ids.tolist(), each.trained.tolist()) for each in quick] == [
        (each.ids.tolist(), each.trained.tolist()) for each in slow
    ]


@pytest.mark.slow
def test_template_arguments_reach_training_sampling_and_chat(llama, shown, sft):
    qwen, closed = {"chat_template": FOLDER / "qwen3.jinja"}, "<think>\n\n</think>\n\n"
    record, off = {"prompt": "Why?", "completion": "So."}, {"chat_template_kwargs": {"enable_thinking": False}}
    thinking, direct = (ASKING.format("Why?"), f"{closed}So."), (ASKING.format("Why?") + closed, "So.")
    assert shown([record, record | off], **qwen) == [thinking, direct]
    run = sft(data=[record], steps=1, template_args="enable_thinking=false", **qwen)
    on = {"chat_template_kwargs": '{"enable_thinking": true}'}
    assert shown([record, record | on], model=run.path) == [direct, thinking]
    assert shown([record], model=run.path, method="grpo") == [(direct[0], "")]
    assert Prompter(ChatSettings(model=str(run.path)))("Why?").text == direct[0]
    assert tunefork.eval(run, data=[record], **CPU)["data"]["trained_tokens"] == run.info["data"]["trained_tokens"]


@pytest.mark.slow
def test_a_runs_way_of_reading_serves_eval_chat_and_the_next_run(sft, shown, tmp_path):
    for name, encoding in (("train", "cp1252"), ("test", "utf-8")):
        (tmp_path / f"{name}.csv").write_text("text,label\nCafé {ok},good\n", encoding=encoding)
    reading = {
        "columns": "completion=label",
        "prompt_template": "Review: {text}",
        "system": "Judge.",
        "encoding": "cp1252",
    }
    run, system = sft(data=tmp_path / "train.csv", steps=1, **reading), "<|im_start|>system\nJudge.<|im_end|>\n"
    prompt = system + ASKING.format("Review: Café {ok}")
    for name in ("train", "test"):
        assert shown(tmp_path / f"{name}.csv", model=run.path) == [(prompt, "good")]
    assert shown([{"messages": chat("A?", "B.")}], model=run.path) == [(system + ASKING.format("A?"), "B.")]
    assert shown([{"messages": chat("A?", "B.")}], model=run.path, system="") == [(ASKING.format("A?"), "B.")]
    assert Prompter(ChatSettings(model=str(run.path)))("Café {ok}").text == prompt
    evaluated = tunefork.eval(run, data=tmp_path / "test.csv", **CPU)
    assert evaluated["base"]["loss"] == pytest.approx(column(run, "loss")[0], rel=1e-5)
    later = sft(model=run.path, data=tmp_path / "test.csv", steps=1)
    assert (later.info["data"]["fingerprint"], later.config["system"]) == (run.info["data"]["fingerprint"], "Judge.")


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ({"prompt_template": "{text!r}"}, "write each column as"),
        ({"encoding": "base64"}, "text encoding"),
        ({"template_args": "thinking"}, "name=value"),
        ({"template_args": "messages=[]"}, "gives the template messages itself"),
    ],
)
def test_a_way_of_reading_that_cannot_work_is_refused(setting, message):
    with pytest.raises(RefusedError, match=message):
        read_settings(DataSettings, {"model": "m", "data": "d", **setting})


def test_a_prompt_template_without_a_field_is_refused_where_there_is_no_image(llama):
    with pytest.raises(RefusedError, match="names no column"):
        tunefork.preview(model=llama, data=[{"label": "A"}], columns="completion=label", prompt_template="No field")


def test_a_run_of_the_first_release_goes_on_reading_a_text_file_as_plain_text(sft, tmp_path):
    (tmp_path / "data.txt").write_text('{"prompt": "A?", "completion": "B."}\n')
    with stopping_after(1):
        sft(data=tmp_path / "data.txt", columns="text=text", steps=2, out=tmp_path / "run")
    config = tmp_path / "run" / "config.yaml"
    config.write_text(yaml.safe_dump(yaml.safe_load(config.read_text()) | {"columns": None, "data_rules": 1}))
    run = tunefork.resume(tmp_path / "run")
    assert column(run, "step") == [1, 2]
    assert len(set(column(run, "tokens"))) == 1


def test_the_token_cache_drops_what_was_used_longest_ago(load, tmp_path, monkeypatch):
    monkeypatch.setenv("TUNEFORK_CACHE", str(tmp_path / "cache"))

    def use(number):
        monkeypatch.setattr(token_cache, "_in_use", set())  # As in a new process.
        entry = load([{"text": str(number) * 5000}]).parts[0].store.skipped_list.parent
        return entry, sum(file.stat().st_size for file in entry.iterdir())

    (first, size), (second, _) = use(1), use(2)
    for age, entry in enumerate((first, second)):
        os.utime(entry, (age, age))
    monkeypatch.setenv("TUNEFORK_CACHE_LIMIT", str(int(2.5 * size)))
    use(1)
    third, _ = use(3)
    assert [entry.exists() for entry in (first, second, third)] == [True, False, True]
    monkeypatch.setenv("TUNEFORK_CACHE_LIMIT", "1B")
    assert len(load([{"text": "Too large, and still used."}])) == 1
