"""A reply is parsed back to the message that the chat template rendered it from."""

import json
import random
import re
from contextlib import suppress
from dataclasses import replace
from functools import cache

import pytest
from stock_templates import FOLDER, conversation, stock
from tiny import CHATML, tiny_tokenizer
from transformers import AutoTokenizer

from tunefork import RefusedError
from tunefork._data.problems import BadRecordError
from tunefork._data.templates.responses import ResponseParser, parse_response
from tunefork._data.templates.tool_turns import ToolTurns
from tunefork._data.templates.turns import TurnWriter

NAMES = sorted(path.stem for path in FOLDER.glob("*.jinja"))
WITHOUT_TOOLS = ("idefics", "llava", "smolvlm")
TYPES = {"text": "string", "note": "string", "count": "integer", "size": "number", "on": "boolean"}
TYPES |= {"items": "array", "options": "object"}


def tool(name, properties, **more):
    parameters = {"type": "object", "properties": properties, "required": [], **more}
    return {"type": "function", "function": {"name": name, "description": "A tool.", "parameters": parameters}}


PROPERTIES = {key: {"type": kind, "description": key} for key, kind in TYPES.items()}
TOOLS = [tool(name, PROPERTIES) for name in ("save", "files.look-up_2")]
SAVE = {"name": "save", "arguments": {"text": "a"}}
FOREIGN = [
    *("<think>", "</think>", "<think>notes</think>", "[THINK]", "[/THINK]", "<tool_call>", "</tool_call>"),
    *("[TOOL_CALLS]", "</parameter>", "<parameter=note>", "</arg_value>", "<|python_tag|>", "<|message|>"),
    *('{"name": "resnet", "parameters": {"depth": 50}}', '{"name": "save", "arguments": {}}', "[1, {", "}]"),
    *("94110", "true", "None", "it's", '"quoted"', "C:\\new", "f(x), g(y)", "tốt 好 \N{GRINNING FACE}", "a\n\nb", ";"),
]


def written(writer, words="", reasoning="", calls=(), tools=TOOLS, **template_args):
    message = {"role": "assistant", "content": words} | ({"reasoning_content": reasoning} if reasoning else {})
    if calls:
        message["tool_calls"] = [{"type": "function", "id": "abcdefghi", "function": call} for call in calls]
    record = conversation([{"role": "user", "content": "Mind <think>"}, message], tools)
    (turn,) = writer.turns(replace(record, template_args=template_args or None))
    return turn


def own_markers(writer, tools):
    """Every tag of the template's replies."""
    replies = []
    for message in ({"words": "a"}, {"words": "a", "reasoning": "b"}, {"calls": [SAVE]}):
        with suppress(BadRecordError):
            replies.append(written(writer, **message, tools=tools).reply)
    return sorted(set(re.findall(r"<[^<>]+>|\[/?[A-Z_]+\]", "".join(replies))))


def random_message(chance, markers, has_tools):
    def prose(first, *pieces):
        """Markers stand between words. `test_an_ambiguous_reply_gets_the_safe_reading` has them at the edges."""
        return " ".join([first, *(f"{chance.choice(pieces)} and" for _ in range(chance.randint(0, 3))), "so."])

    def string():
        return chance.choice([prose("Put", *markers), prose("Put", *FOREIGN), chance.choice(FOREIGN), " padded\n", ""])

    def call():
        inner = chance.choice(FOREIGN)
        values = {"text": string(), "note": string(), "count": chance.randint(-9, 9), "size": 1.5e-7, "on": False}
        values |= {"items": [inner, 2, None, []], "options": {"deep key": {"k": inner}, "on": True}}
        keys = chance.sample(sorted(values), chance.randint(0, 4))
        return {"name": chance.choice(TOOLS)["function"]["name"], "arguments": {key: values[key] for key in keys}}

    calls = [call() for _ in range(chance.choice([0, 1, 1, 2]) * has_tools)]
    words = prose("Say", *markers, *FOREIGN) if not calls or chance.random() < 0.4 else ""
    reasoning = prose("Think", *markers, *FOREIGN) if chance.random() < 0.4 else ""
    return {"words": words, "reasoning": reasoning, "calls": calls}


def is_in_doubt(writer, message, turn, tools):
    """Whether the template has lost a part of the message, or writes another message in just the same way."""
    words, reasoning, calls = message.values()
    if words not in turn.reply or reasoning not in turn.reply or "< |" in turn.reply:
        return True  # Some templates take a </think> in the words for a marker, and Muse's breaks markers up.
    if calls and "to=functions." in turn.reply and (words or len(calls) > 1):
        return True  # gpt-oss's writes words beside a call as reasoning, and only the first call.
    if not reasoning:
        return False
    # Without white space of its own, a closing marker looks like a mention of itself.
    closing = turn.reply.partition(reasoning)[2]
    return any(closing.startswith(marker) and marker in reasoning for marker in ("</think>", "[/THINK]"))


def assert_round_trips(tokenizer, count, has_tools=True):
    writer, parse, tools = TurnWriter(tokenizer, ()), ResponseParser(tokenizer), TOOLS if has_tools else None
    chance, markers, compared = random.Random(0), own_markers(writer, tools) or ["a"], []
    for _ in range(count):
        message = random_message(chance, markers, has_tools)
        try:
            turn = written(writer, **message, tools=tools)
        except BadRecordError:
            continue  # The template cannot write it, so no model is trained on it.
        if not is_in_doubt(writer, message, turn, tools):
            response = parse(turn.reply, turn.prompt, tools=tools)
            found = {"words": response.answer, "reasoning": response.reasoning, "calls": response.tool_calls}
            # As JSON, since Python finds 0, 0.0 and False equal.
            assert json.dumps(found, sort_keys=True) == json.dumps(message, sort_keys=True), turn.reply
            assert not response.is_malformed, turn.reply
            compared.append(message)
    assert len(compared) > count / 6  # Llama's template can write few of them.
    assert any(each["calls"] for each in compared) == has_tools


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
@pytest.mark.sampled(every=9)
def test_a_message_is_parsed_back_from_its_rendering(name):
    assert_round_trips(stock(name), 60, has_tools=not name.startswith(WITHOUT_TOOLS))


@pytest.mark.slow
def test_granite_4s_published_template_is_parsed_back():
    try:
        tokenizer = AutoTokenizer.from_pretrained("ibm-granite/granite-4.0-350m", local_files_only=True)
    except OSError:
        pytest.skip("needs ibm-granite/granite-4.0-350m in the hub's cache")
    assert_round_trips(tokenizer, 200)


@cache
def parser_of(name):
    return ResponseParser(stock(name))


def read(name, text, prompt="", tools=TOOLS):
    """The reasoning, the answer and the calls, or only "malformed"."""
    response = parser_of(name)(text, prompt, tools=tools) if name else parse_response(text, tools)
    return "malformed" if response.is_malformed else (response.reasoning, response.answer, response.tool_calls)


def saving(text):
    return {"name": "save", "arguments": {"text": text}}


def xml(**arguments):
    pairs = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in arguments.items())
    return f"<tool_call>\n<function=save>\n{pairs}</function>\n</tool_call>"


TAGGED = f"<tool_call>\n{json.dumps(SAVE)}\n</tool_call>"
BARE = '{"name": "save", "parameters": {"text": "a"}}'
RESNET = '{"name": "resnet", "parameters": {"depth": 50}}'


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        # Words that end in a whole call on a line of its own are a call: that is how the template writes one.
        ("qwen2_5", f"Like this:\n{TAGGED}", ("", "Like this:", [SAVE])),
        # Words that end in a broken call run nothing, not even the whole call beside it.
        ("qwen2_5", f"{TAGGED}\n<tool_call>\n{{", "malformed"),
        ("qwen2_5", f"<tool_call>{{save}}</tool_call>\n{TAGGED}", "malformed"),
        # Llama's call has no marker, so it is one only if it names a listed tool.
        ("llama3_1", BARE, ("", "", [SAVE])),
        ("llama3_1", RESNET, ("", RESNET, [])),
        # Reasoning ends at the first closing marker, as it did for the model that wrote it.
        ("glm5", "<think>Use </think> here</think>Yes", ("Use", "here</think>Yes", [])),
        # Words that begin with a think block are reasoning, as they are in a record.
        ("qwen2_5", "<think>4?</think>5", ("4?", "5", [])),
        ("qwen2_5", "<think> is a tag", ("is a tag", "", [])),
        # gpt-oss's template writes words beside a call as reasoning, which is never scored as an answer.
        (
            "gptoss",
            "<|channel|>analysis<|message|>Hi<|end|><|start|>assistant "
            'to=functions.save<|channel|>commentary json<|message|>{"text": "a"}',
            ("Hi", "", [SAVE]),
        ),
        # A string without quotes ends where the next argument could begin, and no argument is given twice.
        ("qwen3_coder", xml(text="a\n</parameter>\n<parameter=text>\nb"), "malformed"),
    ],
)
def test_an_ambiguous_reply_gets_the_safe_reading(name, text, expected):
    assert read(name, text) == expected


@pytest.mark.parametrize(
    ("name", "text"),
    [
        *(("qwen2_5", text) for text in (RESNET, BARE, json.dumps(SAVE), '[TOOL_CALLS]save[ARGS]{"text": "a"}')),
        *(("qwen2_5", text) for text in (f"{TAGGED}\nis how I call.", f"I would write {TAGGED}", "Use <tool_call>")),
        *(("qwen3", text) for text in ("Put <think>notes</think> first", "End with </think>", "[THINK]a[/THINK]b")),
        *(("llama3_1", text) for text in (TAGGED, f"{BARE} is how I call.", '{"name": "save", "age": 3}', "{a, b}")),
        *(("glm5", text) for text in ("Wrap it in <tool_call> and </tool_call>", "Begin with <tool_call>")),
        ("mistral_medium_3_5", "Begin with [TOOL_CALLS] and a name."),
        (None, "Put <think>notes</think> first"),
    ],
)
def test_a_marker_counts_only_where_the_template_would_write_it(name, text):
    assert read(name, text) == ("", text, [])


@pytest.mark.parametrize("name", ["qwen3", "qwen3_coder", "glm4moe", "mistral_medium_3_5", "gptoss", "llama3_1"])
@pytest.mark.parametrize(
    "text", ["Put <think>notes</think> first", "End with </think>", TAGGED, f"As {xml(text='b')}."]
)
def test_an_argument_keeps_its_markers_with_and_without_the_template(name, text):
    turn = written(TurnWriter(stock(name), ()), calls=[saving(text)])
    assert read(name, turn.reply, turn.prompt) == ("", "", [saving(text)])
    assert read(None, turn.reply) == ("", "", [saving(text)])


CHANNEL = "<|end|><|start|>assistant<|channel|>"


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("llama3_1", f"{BARE}; {BARE};{BARE}", ("", "", [SAVE] * 3)),
        ("llama3_1", f"<|python_tag|>{BARE}; {BARE}", ("", "", [SAVE] * 2)),
        ("llama3_1", BARE[:-2], "malformed"),
        (
            "gptoss",
            f"<|channel|>analysis<|message|>Hmm.{CHANNEL}commentary<|message|>I will save it."
            f'{CHANNEL}commentary to=functions.save <|constrain|>json<|message|>{{"text":"a"}}',
            ("Hmm.", "I will save it.", [SAVE]),
        ),
        (
            "gptoss",
            f"<|channel|>analysis<|message|>A{CHANNEL}analysis<|message|>B{CHANNEL}final <|constrain|>json<|message|>1",
            ("A\nB", "1", []),
        ),
        ("qwen2_5", '<tool_call>{"arguments":{"text":"a"},"name":"save"}</tool_call>\n', ("", "", [SAVE])),
        ("qwen3_coder", xml(text="a").replace("\n", ""), ("", "", [SAVE])),
        ("qwen3_coder", xml(text="a").replace("</function>", ""), "malformed"),
        ("lfm2_2_5", '<|tool_call_start|>[save(text="a")]<|tool_call_end|>', ("", "", [SAVE])),
        (
            "inkling",
            'save<|content_invoke_tool_json|>{"name":"save","args":{"text":"a"}}<|end_message|>',
            ("", "", [SAVE]),
        ),
    ],
)
def test_what_a_model_writes_beside_its_templates_spelling_is_read(name, text, expected):
    assert read(name, text) == expected
    assert name in ("lfm2_2_5", "inkling") or expected == "malformed" or read(None, text) == expected


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "94110", "94110"),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "None", None),
        ({"type": "string", "nullable": True}, "null", None),
        ({"type": "string"}, "None", "None"),
        ({"type": "string"}, '"a"', '"a"'),
        ({"type": ["null", "string"]}, "1.10", "1.10"),
        ({"oneOf": [{"type": "integer"}, {"type": "string"}]}, "7", "7"),
        ({"oneOf": [{"type": "array"}, {"type": "string"}]}, '["a"]', ["a"]),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"const": "true"}, "true", "true"),
        ({"allOf": [{"$ref": "#/$defs/Zip"}]}, "94110", "94110"),
        ({"$ref": "#/properties/zip"}, "94110", 94110),
        ({"type": "str, optional"}, "94110", "94110"),
        ({"anyOf": [{"type": "integer"}, {"type": "null"}]}, "5.0", 5),
        ({"type": "integer"}, "five", "five"),
        ({"type": "object"}, "{'a': [True, None]}", {"a": [True, None]}),
    ],
)
def test_an_argument_without_quotes_gets_its_schemas_type(schema, text, value):
    tools = [tool("save", {"zip": schema}, **{"$defs": {"Zip": {"type": "string"}}})]
    (call,) = read("qwen3_coder", xml(zip=text), tools=tools)[2]
    assert repr(call["arguments"]["zip"]) == repr(value)


def with_calls(calls):
    """ChatML, with reasoning in markers that no known model has."""
    reasoning = "{% if m.reasoning_content %}<muse>{{ m.reasoning_content }}</muse>{% endif %}"
    content = reasoning + "{{ m.content }}{% for c in m.tool_calls or [] %}" + calls + "{% endfor %}"
    return tiny_tokenizer(CHATML.replace("{{ m.content }}", content))


@pytest.mark.parametrize(
    "calls",
    [
        "<do id={{ c.id }} tool={{ c.function.name }}>{{ c.function.arguments | tojson }}</do>",
        '{{ "<calls>[" if loop.first else ", " }}{"id": "{{ c.id }}", "tool": "{{ c.function.name }}", '
        '"input": {{ c.function.arguments | tojson }}}{{ "]" if loop.last }}',
    ],
)
def test_the_markers_come_from_the_template_and_from_no_list(calls):
    tokenizer = with_calls(calls)
    turn = written(TurnWriter(tokenizer, ()), "Words", "Thought", [SAVE, saving("</do>]")])
    response = ResponseParser(tokenizer)(turn.reply, turn.prompt, tools=TOOLS)
    assert (response.reasoning, response.answer, response.tool_calls) == ("Thought", "Words", [SAVE, saving("</do>]")])


def test_a_response_template_reads_calls_whose_form_cannot_be_learned():
    tokenizer = with_calls("<do>{{ c.function.arguments | tojson }} for {{ c.function.name }}</do>")
    turn = written(TurnWriter(tokenizer, ()), calls=[SAVE])
    with pytest.raises(RefusedError, match="response_template"):
        ToolTurns(tokenizer, ()).stop_of_call(TOOLS)
    calls = {"open": "<do>", "close_pattern": r" for (?P<name>\w+)</do>", "repeats": True, "content": "json"}
    calls["transform"] = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
    tokenizer.response_template = {"start_anchor": "assistant\n", "fields": {"tool_calls": calls, "content": {}}}
    assert ResponseParser(tokenizer)(turn.reply, turn.prompt, tools=TOOLS).tool_calls == [SAVE]


def test_the_templates_arguments_decide_whether_the_prompt_opens_reasoning():
    tokenizer = stock("qwen3_5_think")
    for is_on in (True, False):
        turn = written(TurnWriter(tokenizer, ()), "Words", "Thought" * is_on, enable_thinking=is_on)
        response = ResponseParser(tokenizer)(turn.reply, turn.prompt, template_args={"enable_thinking": is_on})
        assert (response.reasoning, response.answer) == ("Thought" * is_on, "Words")


@pytest.mark.parametrize("name", [None, "qwen3", "qwen3_coder", "glm5", "gemma4", "lfm2_v2", "llama3_1", "gptoss"])
def test_a_damaged_reply_is_read_without_an_error(name):
    chance, writer = random.Random(0), TurnWriter(stock(name or "qwen3_coder"), ())
    call = {"name": "save", "arguments": {"text": "a", "items": [1, {"k": "\\"}]}}
    reply = written(writer, calls=[call]).reply
    for _ in range(300):
        start, end = sorted(chance.choices(range(len(reply) + 1), k=2))
        damaged = reply[:start] + chance.choice([*FOREIGN, "", reply, "[" * 2000, "\\ud800"]) + reply[end:]
        found = read(name, damaged)
        assert found == "malformed" or all(isinstance(each["arguments"], dict) for each in found[2])
