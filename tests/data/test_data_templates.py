"""Stock templates, as the trl package ships them."""

import json
import re
from importlib.util import find_spec
from pathlib import Path

import pytest
from tiny import CHATML, tiny_tokenizer

from tunefork._errors import RefusedError

TEMPLATES = Path(find_spec("trl").origin).parent / "chat_templates"
CHAT = [
    {"role": "user", "content": "One?"},
    {"role": "assistant", "content": "Red 🙂"},
    {"role": "user", "content": "Two?"},
    {"role": "assistant", "content": "Blue"},
]
SYSTEM = {"role": "system", "content": "Be brief."}
TOOLS = [{"type": "function", "function": {"name": "climb", "description": "Go up.", "parameters": {}}}]


def stock(name):
    """A tokenizer whose EOS is not the template's stop token, as on many base models."""
    template = (TEMPLATES / f"{name}.jinja").read_text(encoding="utf-8")
    tokenizer = tiny_tokenizer(template)
    markers = sorted(set(re.findall(r"<\|\w+\|>|<\w+_of_turn>", template)))
    tokenizer.add_special_tokens({"bos_token": "<s>", "eos_token": "</s>", "extra_special_tokens": markers})
    return tokenizer


def trained_texts(texts):
    return [re.findall("«(.*?)»", text, flags=re.DOTALL) for text in texts]


def call(arguments):
    function = {"name": "climb", "arguments": arguments}
    return {"role": "assistant", "tool_calls": [{"type": "function", "function": function}]}


@pytest.mark.parametrize(
    ("name", "replies"),
    [
        ("smollm2", ["Red 🙂<|im_end|>", "Blue<|im_end|>"]),
        ("qwen2_5", ["Red 🙂<|im_end|>", "Blue<|im_end|>"]),
        ("llama3", ["Red 🙂<|eot_id|>", "Blue<|eot_id|>"]),
        ("llama3_1_v2", ["Red 🙂<|eot_id|>", "Blue<|eot_id|>"]),
        ("gemma", ["Red 🙂<end_of_turn>", "Blue<end_of_turn>"]),
        ("phi3", ["Red 🙂<|end|>", "Blue<|end|>"]),
        ("mistral", [" Red 🙂</s>", " Blue</s>"]),
        ("cohere2", [f"{text}<|END_RESPONSE|><|END_OF_TURN_TOKEN|>" for text in ("Red 🙂", "Blue")]),
    ],
)
def test_exactly_the_replies_and_their_stop_tokens_are_trained(load, marked, name, replies):
    tokenizer = stock(name)
    dataset = load([{"messages": CHAT}], tokenizer)
    assert trained_texts(marked(dataset[0], tokenizer)) == [replies]
    ids = dataset[0].sequences[0].ids.tolist()
    assert ids == tokenizer.apply_chat_template(CHAT, return_dict=False)[: len(ids)]
    assert dataset.stop_ids == [ids[-1]]


def test_each_reply_has_its_own_sequence_where_history_is_rewritten(load, marked):
    tokenizer = stock("qwen3")
    chat = [CHAT[0], {**CHAT[1], "reasoning_content": "Hm."}, *CHAT[2:]]
    example = load([{"messages": chat}], tokenizer)[0]
    assert trained_texts(marked(example, tokenizer)) == [
        ["<think>\nHm.\n</think>\n\nRed 🙂<|im_end|>"],
        ["<think>\n\n</think>\n\nBlue<|im_end|>"],
    ]
    for sequence, asked in zip(example.sequences, (chat[:1], chat[:3]), strict=True):
        prompt = tokenizer.apply_chat_template(asked, add_generation_prompt=True, return_dict=False)
        assert sequence.ids[~sequence.trained].tolist() == prompt


def test_the_next_role_marker_ends_a_reply_where_the_model_stops_at_it(load, marked):
    tokenizer = stock("glm4moe")
    stop_ids = tokenizer.convert_tokens_to_ids(["<|user|>", "<|observation|>"])
    dataset = load([{"messages": CHAT[:2]}, {"messages": [CHAT[0], call({})]}], tokenizer, stop_ids=stop_ids)
    assert marked(dataset[0], tokenizer)[0].endswith("Red 🙂<|user|>»")
    assert marked(dataset[1], tokenizer)[0].endswith("</tool_call><|observation|>»")


def test_eos_ends_a_reply_where_the_template_writes_no_stop_token(load, marked):
    template = "{% for m in messages %}{{ m.role }}={{ m.content }}\n{% endfor %}"
    tokenizer = tiny_tokenizer(template + "{% if add_generation_prompt %}assistant={% endif %}")
    assert marked(load([{"messages": CHAT[:2]}], tokenizer)[0]) == ["user=One?\nassistant=«Red 🙂<|im_end|>»"]


def test_a_system_message_that_shows_only_in_the_prompt_is_kept(load, marked):
    tokenizer = tiny_tokenizer(
        "{% for m in messages %}{% if m.role == 'user' %}["
        "{% if loop.last and messages[0].role == 'system' %}{{ messages[0].content }} {% endif %}"
        "{{ m.content }}]{% elif m.role == 'assistant' %}{{ m.content }}<|im_end|>{% endif %}{% endfor %}"
    )
    assert marked(load([{"messages": [SYSTEM, *CHAT]}], tokenizer)[0]) == [
        "[Be brief. One?]«Red 🙂<|im_end|>»",
        "[One?]Red 🙂<|im_end|>[Be brief. Two?]«Blue<|im_end|>»",
    ]


@pytest.mark.parametrize("spell", [dict, json.dumps])
def test_tool_calls_are_trained_and_tool_results_are_not(load, marked, spell):
    tokenizer = stock("qwen2_5")
    chat = [CHAT[0], call(spell({"metres": 1.5})), {"role": "tool", "content": "done"}, CHAT[3]]
    (text,) = marked(load([{"messages": chat, "tools": json.dumps(TOOLS)}], tokenizer)[0], tokenizer)
    assert "Go up." in text
    assert trained_texts([text]) == [
        ['<tool_call>\n{"name": "climb", "arguments": {"metres": 1.5}}\n</tool_call><|im_end|>', "Blue<|im_end|>"]
    ]


def test_the_date_does_not_follow_the_clock(load, marked):
    tokenizer = stock("llama3_2")
    assert "Today Date: 01 Jan 2026" in marked(load([{"messages": CHAT}], tokenizer)[0], tokenizer)[0]


@pytest.mark.parametrize(
    ("name", "record", "cause"),
    [
        ("gemma", {"messages": [SYSTEM, *CHAT]}, "fails: System role not supported"),
        ("smollm2", {"messages": [CHAT[0], call({})], "tools": TOOLS}, "leaves out the reply's tool call 'climb'"),
        ("smollm2", {"messages": CHAT, "tools": TOOLS}, "leaves out the record's tools"),
        ("smollm2", {"messages": [CHAT[0], {**CHAT[1], "thinking": "Hm."}]}, "of the reply's 'thinking'"),
        ("phi3", {"messages": [{**SYSTEM, "role": "developer"}, *CHAT]}, "leaves out the developer message"),
        ("deepseek_r1_distill", {"messages": CHAT}, "<think>.* does not continue its prompt"),
        ("deepseek_r1_distill_v2", {"prompt": "Q", "completion": "<think>Hm.</think>A"}, "of the reply's 'content'"),
    ],
)
def test_what_a_template_cannot_write_is_refused(load, name, record, cause):
    with pytest.raises(RefusedError, match=f"data.jsonl, line 1: the chat template .*{cause}.*--chat-template FILE"):
        load([record], stock(name))


@pytest.mark.parametrize("template", ["{% if %}", "{{ 1 + messages[0].content }}" + CHATML, "{{ 1 // 0 }}"])
def test_a_broken_template_is_refused(load, template):
    with pytest.raises(RefusedError, match="the chat template fails"):
        load([{"messages": CHAT}], tiny_tokenizer(template))
