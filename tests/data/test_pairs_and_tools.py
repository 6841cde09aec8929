import json
import shlex

import pytest
from data_helpers import records_in, turns
from tiny import tiny_tokenizer

from tunefork._core.errors import RefusedError
from tunefork._data.in_memory import RECORDS_FILE, spill
from tunefork._data.schema.records import Pair

SEARCH = {"name": "search", "parameters": {"type": "object"}}
DIALOGUE = "\n\nHuman: P\n\nAssistant: R\n\nHuman: Q\n\nAssistant:"


@pytest.fixture
def read(tmp_path):
    def read_record(record, option=""):
        columns = dict(pair.split("=") for pair in shlex.split(option)[1].split(",")) if option else None
        return records_in(spill([record], tmp_path) / RECORDS_FILE, columns)[0]

    return read_record


def chat(texts):
    return [{"role": "user" if text in "PQ" else "assistant", "content": text} for text in texts]


def sharegpt(texts):
    return [{"from": "human" if text in "PQ" else "gpt", "value": text} for text in texts]


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": chat("PRQ"), "chosen": "A", "rejected": "B"},
        {"prompt": chat("PRQ"), "chosen": chat("A"), "rejected": chat("B")},
        {"conversations": sharegpt("PRQ"), "chosen": sharegpt("A")[0], "rejected": sharegpt("B")[0]},
        {"chosen": chat("PRQA"), "rejected": chat("PRQB")},
        {"prompt": "P", "chosen": chat("PRQA"), "rejected": chat("PRQB"), "messages": chat("PRQA")},
        {"instruction": "Q", "history": [["P", "R"]], "output": "C", "chosen": "A", "rejected": "B"},
        {"prompt": DIALOGUE, "chosen": " A", "rejected": " B"},
        {"chosen": DIALOGUE + " A", "rejected": DIALOGUE + " B"},
    ],
)
def test_every_spelling_of_a_pair_reads_alike_and_its_hint_gives_the_chosen_side(read, record):
    pair = read(record)
    assert (pair.chosen.messages, pair.rejected.messages) == (chat("PRQA"), chat("PRQB"))
    assert pair.chosen.replies == pair.rejected.replies == [3]
    assert read(record, pair.sft_hint).messages == chat("PRQA")


def test_two_texts_share_whole_words_as_their_prompt(read):
    pair = read({"chosen": "The sky is blue", "rejected": "The sky is black"})
    assert (turns(pair.chosen), turns(pair.rejected)) == (["The sky is", " blue"], ["The sky is", " black"])


def test_equal_sides_keep_their_reply(read):
    pair = read({"chosen": chat("QA"), "rejected": chat("QA")})
    assert isinstance(pair, Pair)
    assert pair.chosen.replies == [1]


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ({"chosen": chat("PA"), "rejected": chat("QB")}, "must share a prompt"),
        ({"chosen": chat("QA"), "rejected": chat("B")}, "only a reply"),
        ({"prompt": "P", "chosen": chat("QA"), "rejected": chat("QB")}, "another prompt"),
    ],
)
def test_sides_with_different_prompts_are_refused(read, record, cause):
    with pytest.raises(RefusedError, match=cause):
        read(record)


@pytest.mark.parametrize(("value", "label"), [(True, True), (False, False), (0, False), ("TRUE", True)])
@pytest.mark.parametrize(
    "record",
    [
        {"messages": chat("PRQA")},
        {"conversations": sharegpt("PRQA")},
        {"prompt": chat("PRQ"), "completion": chat("A")},
        {"instruction": "Q", "output": "A", "history": [["P", "R"]]},
    ],
)
def test_a_label_judges_the_last_reply(read, record, value, label):
    labelled = read({**record, "label": value})
    assert (labelled.messages, labelled.replies, labelled.label) == (chat("PRQA"), [3], label)
    assert read({**record, "label": value}, labelled.sft_hint).label is None


def test_three_spellings_of_tool_use_read_alike(read):
    call = {"name": "search", "arguments": {"for": "x"}}
    current = {
        "messages": [{"role": "assistant", "tool_calls": [{"function": call}]}, {"role": "tool", "content": "T"}],
        "tools": [{"type": "function", "function": SEARCH}],
    }
    legacy = {
        "messages": [{"role": "assistant", "function_call": call}, {"role": "function", "content": "T"}],
        "functions": [SEARCH],
    }
    shared = {
        "conversations": [{"from": "function_call", "value": json.dumps(call)}, {"from": "observation", "value": "T"}],
        "tools": json.dumps([SEARCH]),
    }
    first, *others = map(read, (current, legacy, shared))
    assert all((other.messages, other.tools) == (first.messages, current["tools"]) for other in others)


def test_arguments_of_any_type_or_spelling_render_as_they_were_given(load):
    template = (
        "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}{% for call in m.tool_calls or [] %}"
        "{{ call.function.name }} {{ call.function.arguments | tojson }}{% endfor %}<|im_end|>{% endfor %}"
        "{% if add_generation_prompt %}a:{% endif %}"
    )
    meant = [{"size": "7"}, {"size": 7}, {"size": 7.5, "unit": None}]
    given = [*meant[:2], json.dumps(meant[2])]
    calls = [{"role": "assistant", "tool_calls": [{"function": {"name": "cut", "arguments": a}}]} for a in given]
    tokenizer = tiny_tokenizer(template)
    dataset = load([{"messages": [*chat("Q"), call]} for call in calls], tokenizer)
    texts = [tokenizer.decode(example.sequences[0].ids.tolist()) for example in dataset]
    assert [json.loads(text.partition("cut ")[2].removesuffix("<|im_end|>")) for text in texts] == meant
