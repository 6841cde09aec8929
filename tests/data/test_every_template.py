"""Every template that trl ships. Prompts are checked against transformers, and replies against a table."""

import re
from collections import Counter
from contextlib import suppress
from datetime import datetime
from types import SimpleNamespace

import pytest
from jinja2 import UndefinedError
from stock_templates import FOLDER, conversation, stock
from transformers.utils import chat_template_utils

from tunefork._data.problems import BadRecordError
from tunefork._data.templates.encoding import Encoder
from tunefork._data.templates.turns import TurnWriter

NAMES = sorted(path.stem for path in FOLDER.glob("*.jinja"))

NO_TOOLS, NO_SYSTEM = "has no form for tools", "does not accept a system message"
OFF, LEFT_OUT = "with reasoning switched off", "leaves out the reply's reasoning"
CAUSES = (NO_TOOLS, NO_SYSTEM, OFF, LEFT_OUT)

DEEPSEEK = "<\uff5cend\u2581of\u2581sentence\uff5c>"
END = "<|im_end|>"
WHOLE_BLOCK, REST_OF_BLOCK = "<think>\n{R}\n</think>\n\n{A}", "{R}\n</think>\n\n{A}"
EMPTY_REST, TIGHT, EMPTY_TIGHT = "\n</think>\n\n{A}", "{R}</think>{A}", "</think>{A}"
HARMONY = "<|channel|>final<|message|>{A}"
INKLING = "<|content_text|>{A}<|end_message|>"
MUSE = " to=user<|message|>{A}"

# Names; what the model writes for an answer A; what it writes for reasoning R and then A; its stop token.
# The first row that matches counts.
FAMILIES = [
    ("llava", " {A}", LEFT_OUT, "</s>"),
    ("gemma(_training)?$|mistral_v3", NO_SYSTEM, NO_SYSTEM, None),
    ("cohere2", "{A}<|END_RESPONSE|>", LEFT_OUT, "<|END_OF_TURN_TOKEN|>"),
    ("cohere", "{A}", LEFT_OUT, "<|END_OF_TURN_TOKEN|>"),
    ("deepseek(_r1_distill|v3)_v2", "{A}", WHOLE_BLOCK, DEEPSEEK),
    ("deepseekv3_v[34]", "{A}", LEFT_OUT, DEEPSEEK),
    ("deepseekv3_v[56]", "{A}", OFF, DEEPSEEK),
    ("deepseekv4", EMPTY_TIGHT, TIGHT, DEEPSEEK),
    ("deepseek", EMPTY_REST, REST_OF_BLOCK, DEEPSEEK),
    ("diffusion_gemma|gemma4_v5", "{A}", "<|channel>thought\n{R}\n<channel|>{A}", "<turn|>"),
    ("gemma4_v([6-9]|10)$", "{A}", OFF, "<turn|>"),
    ("gemma4", "{A}", LEFT_OUT, "<turn|>"),
    ("gemma3", "{A}", LEFT_OUT, "<end_of_turn>"),
    ("glm4moe", "\n<think></think>\n{A}", "\n<think>{R}</think>\n{A}", "<|user|>"),
    ("glm", EMPTY_TIGHT, TIGHT, "<|user|>"),
    ("gptoss", HARMONY, "<|channel|>analysis<|message|>{R}<|end|><|start|>assistant" + HARMONY, "<|return|>"),
    (
        "inkling",
        INKLING,
        "<|content_thinking|>{R}<|end_message|><|message_model|>" + INKLING,
        "<|content_model_end_sampling|>",
    ),
    ("laguna_v4", EMPTY_TIGHT, TIGHT, "</assistant>"),
    ("laguna_v3", "{A}", OFF, "</assistant>"),
    ("laguna", "\n{A}\n", OFF, "</assistant>"),
    ("lfm2_2_5_v3|nemotron_3_(5|ultra)", EMPTY_TIGHT, TIGHT, END),
    ("lfm2_2_5", "{A}", "<think>{R}</think>{A}", END),
    ("lfm2_v3", "{A}", WHOLE_BLOCK, END),
    ("llama", "{A}", LEFT_OUT, "<|eot_id|>"),
    ("mistral_(large|medium)", "{A}", "[THINK]{R}[/THINK]{A}", "</s>"),
    ("mistral", " {A}", LEFT_OUT, "</s>"),
    ("muse", MUSE, " to=self<|message|>{R}<|eom|><|start|>assistant" + MUSE, "<|eot|>"),
    ("nemotron", "\n</think>\n{A}", "{R}\n</think>\n{A}", END),
    (r"olmo3_instruct(_v\d)?$", "{A}", LEFT_OUT, "</s>"),
    ("olmo3_think", EMPTY_REST, REST_OF_BLOCK, "</s>"),
    ("phi3|phi4_mini", "{A}", LEFT_OUT, "<|end|>"),
    ("qwen3(_v2|_instruct_2507_v2)?(_training)?$", "<think>\n\n</think>\n\n{A}", WHOLE_BLOCK, END),
    ("qwen3_5_nothink", "{A}", OFF, END),
    ("qwen3_([568]|thinking)", EMPTY_REST, REST_OF_BLOCK, END),
    ("smolvlm|idefics", " {A}", LEFT_OUT, "<end_of_utterance>"),
    ("lfm2|olmo3|phi4|qwen|smollm2", "{A}", LEFT_OUT, END),
]
# Stop tokens that cannot be read from the template alone, and that these models list.
DECLARED = {"glm": ["<|user|>", "<|observation|>"], "phi4_mini": ["<|end|>"]}
CALL_STOPS = ("<|observation|>", "<|call|>", "<|tool_response>")

ANSWERS, THOUGHTS = ("Crimson.", "Azure."), ("Warm one.", "Cool one.")
SYSTEM = {"role": "system", "content": "Be brief."}
FIRST, SECOND = ({"role": "user", "content": text} for text in ("First hue?", "Second hue?"))
PARAMETERS = {"type": "object", "properties": {"spot": {"type": "string", "description": "Where."}}, "required": []}
TOOLS = [{"type": "function", "function": {"name": "peek", "description": "Look there.", "parameters": PARAMETERS}}]
FUNCTION = {"name": "peek", "arguments": {"spot": "attic"}}
CALL = {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "id": "a" * 9, "function": FUNCTION}]}
RESULT = {"role": "tool", "name": "peek", "tool_call_id": "a" * 9, "content": "Dusty."}


def chat(kind):
    replies = [
        {
            "role": "assistant",
            "content": WHOLE_BLOCK.format(R=thought, A=answer) if kind == "block" else answer,
            **({"reasoning_content": thought} if kind == "field" else {}),
        }
        for answer, thought in zip(ANSWERS, THOUGHTS, strict=True)
    ]
    return [SYSTEM, FIRST, *([CALL, RESULT] if kind == "tools" else []), replies[0], SECOND, replies[1]]


def expected(name, kind):
    """The form of a reply or the cause of a refusal, and the stop token."""
    plain, reasoned, stop = next(row[1:] for row in FAMILIES if re.match(row[0], name))
    if kind == "tools" and re.match("idefics|llava|smolvlm(_training)?$", name):
        return NO_TOOLS, stop
    if kind in ("plain", "tools"):
        return plain, stop
    # This one writes reasoning only beside tool calls.
    if kind == "block" and reasoned == LEFT_OUT and name != "gemma4_v10_training":
        return plain.replace("{A}", WHOLE_BLOCK), stop
    return reasoned, stop


def as_read(tokenizer, messages):
    """Some vision models' templates read only content that is a list of parts."""
    with suppress(UndefinedError):
        if FIRST["content"] in tokenizer.apply_chat_template([FIRST], tokenize=False):
            return messages
    return [each | {"content": [{"type": "text", "text": each["content"]}]} for each in messages]


def trained_replies(tokenizer, writer, messages, tools):
    """Each reply's trained text, having checked that exactly its prompt stands before it."""
    record = conversation(messages, tools)
    texts = []
    for index, sequence in zip(record.replies, Encoder(tokenizer).sequences(writer.turns(record)), strict=True):
        prompt = tokenizer.apply_chat_template(
            as_read(tokenizer, messages[:index]),
            tools,
            chat_template=writer.chat_template,
            add_generation_prompt=True,
            return_dict=False,
        )
        assert sequence.ids[: len(prompt)].tolist() == prompt
        assert sequence.trained.tolist() == [False] * len(prompt) + [True] * (len(sequence) - len(prompt))
        asked = tokenizer.decode(prompt)
        assert asked.count(SYSTEM["content"]) == 1
        assert messages[index - 1]["content"] in asked
        assert tools is None or "Look there." in asked
        texts.append(tokenizer.decode(sequence.ids[len(prompt) :].tolist()))
    return texts


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.sampled(every=3)
def test_a_template_trains_exactly_the_replies_or_is_refused_with_the_cause(name, monkeypatch):
    monkeypatch.setattr(chat_template_utils, "datetime", SimpleNamespace(now=lambda: datetime(2026, 1, 1)))
    tokenizer = stock(name)
    declared = next((tokens for family, tokens in DECLARED.items() if name.startswith(family)), [])
    # One writer, with tools first: an extended template must write the other conversations as the stock one does.
    writer = TurnWriter(tokenizer, tokenizer.convert_tokens_to_ids(declared))
    for kind in ("tools", "plain", "field", "block"):
        form, stop = expected(name, kind)
        messages, tools = chat(kind), TOOLS if kind == "tools" else None
        if form in CAUSES:
            with pytest.raises(BadRecordError, match=form):
                writer.turns(conversation(messages, tools))
            continue
        texts = trained_replies(tokenizer, writer, messages, tools)
        wanted = [form.format(R=thought, A=answer) + stop for answer, thought in zip(ANSWERS, THOUGHTS, strict=True)]
        if kind == "tools":
            called, after_result = texts.pop(0), texts.pop(0)
            assert re.search("peek.*spot.*attic", called, flags=re.DOTALL)
            assert called.endswith((stop, *CALL_STOPS))
            assert not re.search("hue|Dusty|brief|Look there", called)
            # After a result, some templates open no reasoning block, and one leaves the header to the model.
            assert after_result in (wanted[0], ANSWERS[0] + stop, f"<|turn>model\n{wanted[0]}")
            del wanted[0]
        else:
            assert tokenizer.apply_chat_template(
                as_read(tokenizer, messages), chat_template=writer.chat_template, tokenize=False
            ) == tokenizer.apply_chat_template(as_read(tokenizer, messages), tokenize=False)
        assert texts == wanted


def test_the_counts_in_the_docs():
    def counts(kind, is_variant):
        forms = [expected(name, kind)[0] for name in NAMES if name.endswith("_training") == is_variant]
        counted = Counter(form if form in CAUSES else "trained" for form in forms)
        return [counted[outcome] for outcome in ("trained", *CAUSES)]

    kinds = ("plain", "tools", "field", "block")
    assert [counts(kind, is_variant=False) for kind in kinds] == [
        [106, 0, 2, 0, 0],
        [102, 4, 2, 0, 0],
        [53, 0, 2, 11, 42],
        [95, 0, 2, 11, 0],
    ]
    assert [counts(kind, is_variant=True) for kind in kinds] == [
        [92, 0, 2, 0, 0],
        [88, 4, 2, 0, 0],
        [42, 0, 2, 6, 44],
        [85, 0, 2, 6, 1],
    ]
