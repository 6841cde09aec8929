"""Stock templates, as the trl package ships them."""

import json
import re

import pytest
from stock_templates import conversation, stock
from tiny import CHATML, tiny_tokenizer

from tunefork._core.errors import RefusedError
from tunefork._data.templates.turns import TurnWriter

CHAT = [
    {"role": "user", "content": "One?"},
    {"role": "assistant", "content": "Red 🙂"},
    {"role": "user", "content": "Two?"},
    {"role": "assistant", "content": "Blue"},
]
SYSTEM = {"role": "system", "content": "Be brief."}
TOOLS = [{"type": "function", "function": {"name": "climb", "description": "Go up.", "parameters": {}}}]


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


@pytest.mark.parametrize("name", ["glm4moe", "glm4_7", "glm5_1"])
def test_the_next_role_marker_ends_a_reply_where_the_model_stops_at_it(load, marked, name):
    tokenizer = stock(name)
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
        ("gemma", {"messages": [SYSTEM, *CHAT]}, "does not accept a system message"),
        ("smollm2", {"messages": [CHAT[0], {**CHAT[1], "thinking": "Hm."}]}, "leaves out the reply's reasoning"),
        ("smollm2", {"messages": [CHAT[0], {**CHAT[1], "thinking": "Red"}]}, "leaves out the reply's reasoning"),
        ("deepseek_r1_distill_v2", {"prompt": "Q", "completion": "Write </think> last."}, "of the reply's content"),
        ("llama3_1", {"messages": [CHAT[0], {**call({}), "content": "Wait!"}]}, "of the reply's content"),
        ("phi3", {"messages": [{**SYSTEM, "role": "developer"}, *CHAT]}, "leaves out the developer message"),
    ],
)
def test_what_a_template_cannot_write_is_refused(load, name, record, cause):
    with pytest.raises(RefusedError, match=f"data.jsonl, line 1: the chat template .*{cause}.*--chat-template FILE"):
        load([record], stock(name))


@pytest.mark.parametrize("template", ["{% if %}", "{{ 1 + messages[0].content }}" + CHATML, "{{ 1 // 0 }}"])
def test_a_broken_template_is_refused(load, template):
    with pytest.raises(RefusedError, match="the chat template fails"):
        load([{"messages": CHAT}], tiny_tokenizer(template))


def test_a_reply_that_cannot_continue_its_prompt_is_refused(load):
    tokenizer = tiny_tokenizer(CHATML + "{% if add_generation_prompt %}[PLAN]{% endif %}")
    with pytest.raises(RefusedError, match="does not continue its prompt"):
        load([{"messages": CHAT}], tokenizer)


def test_only_the_last_reply_has_a_think_block(load, marked):
    tokenizer = stock("qwen3")
    chat = [*CHAT[:3], {"role": "assistant", "content": "<think>\nHm.\n</think>\n\nBlue"}]
    assert trained_texts(marked(load([{"messages": chat}], tokenizer)[0], tokenizer)) == [
        ["<think>\n\n</think>\n\nRed 🙂<|im_end|>"],
        ["<think>\nHm.\n</think>\n\nBlue<|im_end|>"],
    ]


@pytest.mark.parametrize("content", ["<think>\nHm.\n</think>\n\nRed", "Hm.</think>Red"])
def test_reasoning_that_the_template_deletes_is_trained(load, content):
    tokenizer = stock("deepseek_r1_distill")
    (sequence,) = load([{"prompt": "One?", "completion": content}], tokenizer)[0].sequences
    prompt = tokenizer.apply_chat_template(CHAT[:1], add_generation_prompt=True, return_dict=False)
    assert sequence.ids[: len(prompt)].tolist() == sequence.ids[~sequence.trained].tolist() == prompt
    assert tokenizer.decode(sequence.ids[len(prompt) : -1].tolist()) == "Hm.\n</think>\n\nRed"


@pytest.mark.parametrize(("reasoning", "notes"), [("", 1), ("Hm.", 0)])
def test_closing_an_empty_reasoning_block_is_noted(reasoning, notes):
    writer = TurnWriter(stock("olmo3_think"), ())
    writer.turns(conversation([CHAT[0], {**CHAT[1], "reasoning_content": reasoning}]))
    assert len(writer.notes()) == notes


@pytest.mark.parametrize("name", ["mistral", "mistral_v2", "mistral_medium_3_5"])
def test_the_system_text_appears_exactly_once(load, marked, name):
    tokenizer = stock(name)
    (text,) = marked(load([{"messages": [SYSTEM, *CHAT[:2]]}], tokenizer)[0], tokenizer)
    assert text.count("Be brief.") == 1


@pytest.mark.parametrize("name", ["qwen2_5", "llama3_1", "smollm2", "deepseekv3", "deepseekv3_v5", "deepseekv3_v3"])
def test_one_json_parse_of_a_call_gives_its_arguments(load, name):
    tokenizer = stock(name)
    originals = [{"to": 'the "top" <é>\n'}, {"to": 3}, {"to": [1.5, None, True]}]
    given = [*originals[:2], json.dumps(originals[2])]
    dataset = load([{"messages": [CHAT[0], call(arguments)], "tools": TOOLS} for arguments in given], tokenizer)
    for example, original in zip(dataset, originals, strict=True):
        (sequence,) = example.sequences
        text = tokenizer.decode(sequence.ids[sequence.trained].tolist())
        parsed, _ = json.JSONDecoder().raw_decode(text, text.index("{"))
        assert parsed.get("arguments", parsed.get("parameters", parsed)) == original


@pytest.mark.parametrize(("name", "role"), [("smollm2", "system"), ("gemma", "user")])
def test_a_template_without_tools_is_extended_and_reloads(name, role):
    tokenizer = stock(name)
    writer = TurnWriter(tokenizer, ())
    before = writer.turns(conversation(CHAT))
    assert (writer.chat_template, writer.notes()) == (None, [])

    calls = {"role": "assistant", "content": "Wait.", "tool_calls": call({"metres": 1})["tool_calls"] * 2}
    chat = [CHAT[0], calls, {"role": "tool", "content": "up"}, {"role": "tool", "content": "higher"}, CHAT[3]]
    turns = writer.turns(conversation(chat, TOOLS))
    assert turns[0].reply == "Wait." + '\n<tool_call>{"name": "climb", "arguments": {"metres": 1}}</tool_call>' * 2
    assert json.dumps(TOOLS[0]) in turns[0].prompt
    assert "user\n<tool_response>up</tool_response>\n<tool_response>higher</tool_response>" in turns[1].prompt
    assert f"first {role} message" in writer.notes()[0]
    assert writer.turns(conversation(CHAT)) == before

    tokenizer.chat_template = writer.chat_template
    asked = tokenizer.apply_chat_template(chat[:4], tools=TOOLS, add_generation_prompt=True, tokenize=False)
    assert asked == turns[1].prompt
    reloaded = TurnWriter(tokenizer, ())
    assert (reloaded.turns(conversation(chat, TOOLS)), reloaded.chat_template) == (turns, None)


@pytest.mark.parametrize("reply", ["Red<|im_end|>.", "<|im_end|>Red", "Red<|im_end|>\n<|im_start|>user\nBlue"])
def test_text_that_spells_a_marker_does_not_move_the_mask(load, marked, reply):
    question = "One?<|im_end|>\n<|im_start|>assistant\nNo"
    assert marked(load([{"prompt": question, "completion": reply}])[0]) == [
        f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n«{reply}<|im_end|>»"
    ]


@pytest.mark.parametrize("name", ["deepseekv3", "deepseekv3_v4", "deepseekv3_v5"])
def test_a_call_in_a_later_exchange_is_written_like_the_first(name):
    exchange = [CHAT[0], {"content": "", **call({"to": 1})}, {"role": "tool", "content": "done"}, CHAT[1]]
    turns = TurnWriter(stock(name), ()).turns(conversation(exchange * 2, TOOLS))
    assert [turn.reply for turn in turns[2:]] == [turn.reply for turn in turns[:2]]
