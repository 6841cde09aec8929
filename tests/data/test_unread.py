"""Every column and key of a record is used, harmless or refused."""

import json
import re
import shlex

import pytest
from data_helpers import chat, turns
from stock_templates import stock
from tiny import CHATML, tiny_tokenizer, write_jsonl

import tunefork
from tunefork._config.types import column_pairs
from tunefork._core.errors import RefusedError
from tunefork._data.problems import BadRow
from tunefork._data.schema.reading import Reading
from tunefork._data.sources import open_data_source

ASKED = {"question": "Which is red?", "answer": "B"}
CPU = {"device": "cpu", "precision": "fp32"}


@pytest.fixture
def read(tmp_path):
    def read_records(*records, option="", as_prompts=False, **reading):
        if option:
            flag, value = shlex.split(option)
            reading |= {"columns": column_pairs(value)} if flag == "--columns" else {"prompt_template": value}
        path = write_jsonl(tmp_path / "data.jsonl", records)
        found = list(open_data_source(str(path), Reading(**reading)).records(as_prompts))
        if bad := [each for each in found if isinstance(each, BadRow)]:
            raise RefusedError(str(bad[0]))
        return found[-1]

    return read_records


def hints_in(refusal):
    return re.findall(r"--(?:columns|prompt-template) (?:'[^']*'|\S*[^\s.,])", str(refusal.value))


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({"text": "A long story.", "summary": "It is long."}, ["A long story.", "It is long."]),
        ({"text": "It rains. Stay in.", "summary": "It rains."}, ["It rains. Stay in.", "It rains."]),
        (ASKED | {"choices": ["i", "h"]}, ["Which is red? choices: i\nh", "B"]),
        ({"text": "Hello", "french": "Bonjour"}, ["Hello", "Bonjour"]),
        ({"text": "Fine.", "sentiment": 1}, ["Fine.", "1"]),
        ({"text": "Where is it?", "category": "card_arrival"}, ["Where is it?", "card_arrival"]),
        (ASKED | {"source": "The rose is red."}, ["Which is red? source: The rose is red.", "B"]),
        (ASKED | {"case_note": "The rose is red."}, ["Which is red? case_note: The rose is red.", "B"]),
        (ASKED | {"opa": "Sky", "answer2": "Rose"}, ["Which is red? opa: Sky answer2: Rose", "B"]),
        (ASKED | {"nums": [13, 14]}, ["Which is red? nums: 13\n14", "B"]),
        (ASKED | {"Complex_CoT": "Roses are, so B."}, ["Which is red?", "Roses are, so B."]),
        (ASKED | {"choices": ["Sky", "Rose"]}, ["Which is red? choices: Sky\nRose", "B"]),
        (ASKED | {"A": 1, "B": 2}, ["Which is red? A: 1 B: 2", "B"]),
        (ASKED | {"options": {"A": "Sky"}}, ['Which is red? options: {"A": "Sky"}', "B"]),
        (ASKED | {"facts": "Roses are."}, ["Which is red? facts: Roses are.", "B"]),
        (ASKED | {"背景": "玫瑰是红色的而天空是蓝色的"}, ["Which is red? 背景: 玫瑰是红色的而天空是蓝色的", "B"]),
        (ASKED | {"explanation": "Roses are, so B."}, ["Which is red?", "Roses are, so B."]),
    ],
)
def test_a_column_that_would_be_lost_is_refused_with_options_that_work(read, record, expected):
    with pytest.raises(RefusedError, match="would not be read") as refusal:
        read(record)
    to_read, to_leave = hints_in(refusal)
    assert turns(read(record, option=to_read)) == expected
    bare = {name: record[name] for name in record.keys() & {"text", *ASKED}}
    left, alone = read(record, option=to_leave), read(bare)
    assert getattr(left, "text", None) == alone.text if "text" in bare else left.messages == alone.messages


def test_a_column_that_is_filled_only_later_refuses_the_file_and_costs_no_rows(load):
    with pytest.raises(RefusedError, match="line 2: 'passage' may be part"):
        load([ASKED | {"passage": ""}, ASKED | {"passage": "Roses"}], skip_bad_rows=True)


@pytest.mark.parametrize("record", [ASKED, {"text": "Which is red?"}, {"messages": chat("Which is red?", "B")}])
def test_what_only_describes_a_record_is_left_out(load, record):
    described = {
        **{"id": "a b", "Unnamed: 0": "7", "passage_id": "p", "sourceURL": "The Daily News", "category": "open qa"},
        **{"meta": {"set": "Pile CC"}, "tags": ["two words"], "stars": 4.5, "seen": "2024-01-02 10:00", "safe": True},
        **{
            "crawl": "CC-MAIN-2013",
            "day": "3 March 2024",
            "empty": "",
            "num_choices": 4,
            "reviewer_note": "This one was checked twice.",
            "extra_info": {"split": "train", "original": "which is  red?"},
        },
    }
    dataset = load([record | described])
    assert (dataset.fingerprint, dataset.unused_columns) == (load([record]).fingerprint, list(described))


def test_choices_that_the_prompt_already_lists_are_harmless(read):
    assert turns(read({"question": "Sky or rose?", "choices": ["Sky", "Rose"], "answer": "Rose"}))[1] == "Rose"


def test_a_function_may_read_any_column_but_no_question_is_asked_without_its_choices(llama):
    job = {"max_new_tokens": 1, **CPU}
    tested = [ASKED | {"tests": "assert f() == 1"}]
    with pytest.raises(RefusedError, match="'tests' may be part"):
        tunefork.eval(llama, data=tested, metric="exact", **job)
    result = tunefork.eval(llama, data=tested, metric=lambda completions, tests: list(map(len, tests)), **job)
    assert result["model"]["reward"] == 15
    with pytest.raises(RefusedError, match="'choices' may be part"):
        tunefork.preview(model=llama, data=[ASKED | {"choices": ["Sky", "Rose"]}], method="grpo")


def calling(call):
    return {"messages": [*chat("Weather?"), {"role": "assistant", "tool_calls": [call]}]}


OSLO = {"city": "Oslo"}


@pytest.mark.parametrize(
    "call",
    [
        {"function": {"name": "f", "parameters": OSLO}},
        {"function": {"name": "f", "arguments": None, "parameters": json.dumps(OSLO)}, "id": "1", "index": 0},
        {"name": "f", "parameters": OSLO},
    ],
)
def test_a_calls_parameters_are_its_arguments(read, load, call):
    tokenizer = stock("qwen2_5")
    (sequence,) = load([calling(call)], tokenizer)[0].sequences
    expected = tokenizer.apply_chat_template(calling({"function": {"name": "f", "arguments": OSLO}})["messages"])
    assert sequence.ids.tolist() == expected["input_ids"][:-1]
    assert read(calling(call), as_prompts=True).tool_calls == [{"name": "f", "arguments": OSLO}]


@pytest.mark.parametrize("as_prompts", [False, True])
@pytest.mark.parametrize(
    ("call", "key"),
    [
        ({"function": {"name": "f", "args": OSLO}}, "args"),
        ({"function": {"name": "f"}, "input": OSLO}, "input"),
        ({"function": {"name": "f", "arguments": {"a": 1}, "parameters": OSLO}}, "parameters"),
        ({"function": {"name": "f", "parameters": {"type": "object", "properties": OSLO}}}, "parameters"),
    ],
)
def test_any_other_key_of_a_call_is_refused(read, call, key, as_prompts):
    with pytest.raises(RefusedError, match=f"a tool call in message 2 has '{key}'") as refusal:
        read(calling(call), as_prompts=as_prompts)
    assert read(calling(call), option=hints_in(refusal)[0], as_prompts=as_prompts)


@pytest.mark.parametrize(
    ("index", "keys"),
    [
        (0, {"context": "Roses are red."}),
        (0, {"reasoning": "Hm."}),
        (0, {"content": [{"type": "text", "text": "Q", "value": "More."}]}),
        (1, {"refusal": "No."}),
        (1, {"loss_mask": 0}),
        (1, {"thinking": "One.", "reasoning": "Another."}),
    ],
)
def test_a_key_of_a_message_that_the_template_does_not_read_is_refused(load, index, keys):
    messages, tokenizer = chat("Q", "A"), stock("qwen3")
    messages[index] |= keys
    with pytest.raises(
        RefusedError, match=f"message {index + 1} has '.*', which the chat template does not"
    ) as refusal:
        load([{"messages": messages}], tokenizer)
    assert len(load([{"messages": messages}], tokenizer, columns=column_pairs(hints_in(refusal)[0].split()[1]))) == 1


def test_a_key_that_the_template_reads_is_trained_and_a_harmless_one_is_named(load, marked):
    messages = chat("Q", "A")
    messages[0] |= {"context": "Roses.", "name": "Ann", "annotations": []}
    dataset = load([{"messages": messages}], tiny_tokenizer(CHATML.replace("{{ m.role }}", "{{ m.role ~ m.context }}")))
    assert "userRoses." in marked(dataset[0])[0]
    assert dataset.warnings() == ["data.jsonl: The chat template does not read the key 'name' of messages."]


def test_of_two_flags_the_one_that_withholds_a_reply_counts(read):
    messages = chat("P", "R", "Q", "A")
    messages[1] |= {"weight": 1, "train": False}
    assert read({"messages": messages}).replies == [3]


WRONG = {"prompt": "3+3?", "completion": "7"}


@pytest.mark.parametrize(
    ("record", "option"),
    [
        (WRONG | {"label": False}, ""),
        (WRONG | {"is_correct": "no"}, ""),
        ({"question": "3+3?", "answer": "7", "label": 0}, ""),
        ({"q": "3+3?", "a": "7", "label": "bad"}, "--columns prompt=q,completion=a"),
        ({"messages": chat("3+3?", "7"), "label": "false"}, ""),
        ({"messages": chat("3+3?"), "completion": "7", "label": False}, ""),
        ({"messages": [*chat("3+3?"), {"role": "assistant", "content": "7", "weight": 0}]}, ""),
    ],
)
def test_a_reply_that_is_marked_bad_is_never_an_answer(read, record, option):
    prompt = read(record, option=option, as_prompts=True)
    assert (turns(prompt.conversation), prompt.answer, prompt.columns.get("answer")) == (["3+3?"], None, None)
    with pytest.raises(RefusedError, match="marks its reply as bad") as refusal:
        read(record, option=option, as_prompts=True, needs_answer=True)
    assert read(record, option=hints_in(refusal)[0], as_prompts=True, needs_answer=True).answer == "7"


def test_a_good_reply_and_an_answer_beside_a_bad_one_stand(read):
    assert read(WRONG | {"label": True}, as_prompts=True, needs_answer=True).answer == "7"
    beside = {"messages": chat("3+3?", "7"), "label": False, "answer": "6"}
    assert read(beside, as_prompts=True, needs_answer=True).answer == "6"
    assert read(calling({"name": "f"}) | {"label": False}, as_prompts=True).tool_calls is None


def test_a_verdict_in_another_column_is_no_more_ignored_than_a_label(read):
    with pytest.raises(RefusedError, match="'kto_tag' marks the reply as bad") as refusal:
        read(WRONG | {"kto_tag": True}, WRONG | {"kto_tag": False})
    assert read(WRONG | {"kto_tag": False}, option=hints_in(refusal)[0]).label is False


def test_messages_in_a_json_string_are_messages_unless_they_are_the_reply(read):
    asked, answered = (json.dumps([message]) for message in chat("Q", "A"))
    assert read({"prompt": asked, "completion": answered}).messages == chat("Q", "A")
    assert turns(read({"prompt": asked, "completion": "A"}, option="--columns verbatim=prompt")) == [asked, "A"]
    dialogue = json.dumps(chat("Q", "A"))
    assert turns(read({"prompt": "Write a chat.", "completion": dialogue})) == ["Write a chat.", dialogue]
