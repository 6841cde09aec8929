import pytest
from tiny import tiny_tokenizer

from tunefork._core.errors import RefusedError

BRIEF = (
    "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}a:{% endif %}"
)


def chat(*turns):
    roles = {"s": "system", "u": "user", "a": "assistant"}
    return [{"role": roles[turn[0]], "content": turn[2:]} for turn in turns]


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({"prompt": "Q", "completion": "A", "id": 7}, "u:Q|a:«A|»"),
        ({"prompt": "Q", "response": "A"}, "u:Q|a:«A|»"),
        ({"question": "Q", "answer": 42}, "u:Q|a:«42|»"),
        ({"question": "Q", "context": "C", "answer": "A"}, "u:Q\n\nC|a:«A|»"),
        ({"instruction": "Q", "input": "", "output": "A"}, "u:Q|a:«A|»"),
        ({"instruction": "Q", "input": None, "output": "A", "system": "S"}, "s:S|u:Q|a:«A|»"),
        ({"instruction": "Q", "input": "C", "output": "A"}, "u:Q\n\nC|a:«A|»"),
        ({"instruction": "Q", "output": "A", "history": [["P", "R"]]}, "u:P|a:«R|»u:Q|a:«A|»"),
        ({"instruction": "Q", "context": "C", "response": "A", "category": "x"}, "u:Q\n\nC|a:«A|»"),
        ({"prompt": chat("u:P", "a:R", "u:Q"), "completion": chat("a:A")}, "u:P|a:R|u:Q|a:«A|»"),
        ({"prompt": chat("u:Q"), "completion": "A"}, "u:Q|a:«A|»"),
        ({"messages": chat("s:S", "u:P", "a:R", "u:Q", "a:A", "u:Bye")}, "s:S|u:P|a:«R|»u:Q|a:«A|»"),
        ({"messages": chat("u:Q", "a:A"), "system": "S"}, "s:S|u:Q|a:«A|»"),
        ({"messages": [{" Role": "User", "Content": "Q"}, *chat("a:A")]}, "u:Q|a:«A|»"),
        (
            {"messages": [*chat("u:P"), {"role": "assistant", "content": "R", "weight": 0}, *chat("u:Q", "a:A")]},
            "u:P|a:R|u:Q|a:«A|»",
        ),
        (
            {"messages": [*chat("u:Q"), {"role": "assistant", "content": [{"type": "text", "text": "A"}] * 2}]},
            "u:Q|a:«AA|»",
        ),
        ({"prompt": "Q<|im_end|>a:no", "completion": "A<|im_end|>u:B"}, "u:Q|a:no|a:«A|u:B|»"),
        ({"text": "123"}, "1«23|»"),
    ],
)
def test_shapes_under_a_template(load, marked, record, expected):
    assert marked(load([record], tiny_tokenizer(BRIEF))[0]) == [expected.replace("|", "<|im_end|>")]


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({"prompt": "Q", "completion": "A"}, "Q«A|»"),
        ({"prompt": "Q", "completion": "A<|im_end|>"}, "Q«A|»"),
        ({"instruction": "Q", "input": "", "output": "A"}, "Q\n«A|»"),
        ({"instruction": "Q", "context": "C", "response": "A"}, "Q\n\nC\n«A|»"),
    ],
)
def test_shapes_without_a_template(load, marked, record, expected):
    assert marked(load([record], tiny_tokenizer(None))[0]) == [expected.replace("|", "<|im_end|>")]


@pytest.mark.parametrize("record", [{"messages": chat("u:Q", "a:A")}, {"prompt": "Q", "answer": "A", "system": "S"}])
def test_a_chat_without_a_template_is_refused(load, record):
    with pytest.raises(RefusedError, match="--chat-template FILE"):
        load([record], tiny_tokenizer(None))


@pytest.mark.parametrize(
    ("record", "columns"),
    [
        ({"in": "Q", " Out": "A"}, {"prompt": "in", "completion": "out"}),
        ({"prompt": "Q", "chosen": "A", "rejected": "B"}, {"completion": "chosen"}),
        ({"answer": "Q", "question": "A"}, {"prompt": "answer", "completion": "question"}),
        ({"text": "Q", "label": "A"}, {"instruction": "text", "output": "label"}),
        ({"chat": chat("u:Q", "a:A"), "text": "other"}, {"messages": "chat"}),
    ],
)
def test_columns_are_given_their_roles(load, record, columns):
    assert load([record], columns=columns).fingerprint == load([{"prompt": "Q", "completion": "A"}]).fingerprint


def test_a_weight_may_be_spelled_as_text(load):
    records = [{"messages": [*chat("u:Q"), {"role": "assistant", "content": "A", "weight": w}]} for w in ("0", "1")]
    assert [example.row for example in load(records)] == [1]


def test_optional_columns_may_come_and_go(load, marked):
    records = [{"instruction": "Q", "output": "A"}, {"instruction": "Q", "input": "C", "output": "A"}]
    for order in (records, records[::-1]):
        assert sorted("Q\n\nC" in marked(example)[0] for example in load(order)) == [False, True]


def test_replies_with_nothing_to_train_are_counted(load):
    chats = [chat("u:Q"), chat("u:Q", "a: "), [], chat("a:Hi", "u:Q", "a:A"), chat("u:Q", "a:A")]
    dataset = load([{"messages": messages} for messages in chats])
    assert [example.row for example in dataset] == [3, 4]
    dropped, partly = dataset.warnings()
    assert "3 records dropped, with no reply or text to train: line 1, line 2, line 3." in dropped
    assert "1 record kept with a reply untrained" in partly
    assert "2 of 5 records kept (0 cut, 3 dropped)" in dataset.summary()


def test_rows_keep_their_numbers_and_tokens_across_batches(load, marked):
    dataset = load([{"prompt": "Q", "completion": str(row) if row % 7 else ""} for row in range(600)])
    assert [example.row for example in dataset] == [row for row in range(600) if row % 7]
    assert marked(dataset[-1])[0].endswith("«599<|im_end|>»")
    assert dataset.warnings()[0].endswith("line 29 and 81 more.")


def test_the_fingerprint_covers_the_mask(load):
    first, second = (
        load([{"prompt": prompt, "completion": completion}], tiny_tokenizer(None))
        for prompt, completion in (("1", "23"), ("12", "3"))
    )
    assert first[0].sequences[0].ids.tolist() == second[0].sequences[0].ids.tolist()
    assert first.fingerprint != second.fingerprint
