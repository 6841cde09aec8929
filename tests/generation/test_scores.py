"""What the built-in rewards make of a completion, against values worked out by hand."""

import json
import random
import unicodedata
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
from stock_templates import stock
from tiny import CHATML, save_tiny_model, tiny_tokenizer

import tunefork
from tunefork import rewards
from tunefork._config.functions import name_functions
from tunefork._core.sequences import Completion, Question
from tunefork._data.templates.responses import ResponseParser
from tunefork._distributed.ranks import ALONE
from tunefork._generation.rewards import math_checker, open_rewards
from tunefork._generation.rewards.built_in import refuse_unreadable_calls
from tunefork._generation.rewards.numbers import final_number
from tunefork._generation.sampling import Sampler

SHARED = Path(__file__).parents[3] / "shared" / "data"
CPU = {"device": "cpu", "precision": "fp32"}


def score(reward, answer, completion):
    (result,) = reward(completions=[completion], answer=[answer])
    return result


@pytest.mark.parametrize(
    ("answer", "completion"),
    [
        (r"\frac{3}{4}", r"\frac{1}{4}"),
        ("1e-05", "5"),
        ("5 2/3", "2 2/3"),
        ("5", "-5"),
        ("2", r"\sqrt{2}"),
        ("2", "3^2"),
        ("2", r"x^{2}"),
        ("2", "2x"),
        ("2", r"\boxed{2\pi}"),
        ("2", r"\boxed{2 x}"),
        ("3", r"\boxed{\frac{x}{3}}"),
        ("3", r"0.\overline{3}"),
        ("5", r"\boxed{5!}"),
        ("5", "10-5"),
        ("5", "10 - 5"),
        ("5", "x > 5"),
        ("5", "1,5"),
        ("5", "3 or 5"),
        ("5", "(3, 5)"),
        ("5", r"\pm 5"),
        ("5", "5 million"),
        ("45", "3:45"),
        ("2020", "1/2/2020"),
        ("0", "1/0"),
        ("0", "1 000"),
        ("12", r"\boxed{11}, not 12"),
        ("4", r"\boxed{4"),
        ("4", "<think>It is 4"),
        ("1", "#### Step 1: add\nThe answer is 7"),
        ("1", "#### 1. Add\nThe answer is 7"),
        (r"\frac{3}2", r"\frac{1}2"),
        ("2", r"\frac{\pi}2"),
        ("1/2", r"The answer is $- \frac{1}{2}$"),
        ("5", "The answer is - 5"),
        ("200000", "1 million 200 thousand"),
        ("5000", "3万5千"),
        ("3", "5 ft 3 in"),
        ("2", "1\N{FRACTION SLASH}2"),
        ("5", "1\N{FULLWIDTH FULL STOP}5"),
        *(("2", text) for text in ("2 millions", "2 and a half", "2bn", "2 squared", "square root of 2", "3 x 2")),
        *(("2", text) for text in (r"\boxed{2xy}", r"\boxed{2\text{ thousandths}}", "10<sup>2</sup>")),
        ("9", "**Answer: 18** Check: 18 / 2 = 9"),
        ("18", "Answer: 18 or 20"),
        ("18", "<answer>unknown</answer> 18"),
        *(("5000", text) for text in ("一共5千克", "5千米", "5 千瓦", r"\boxed{5\text{千克}}")),
        *(("5", f"{sign}5") for sign in ("负", "零下", "マイナス", "Minus ", "минус ", "moins ", "3分之", "▲", "-**")),
        *(("5", f"{sign}5") for sign in "\N{SMALL HYPHEN-MINUS}\N{HEAVY MINUS SIGN}\N{EM DASH}\N{SUPERSCRIPT MINUS}"),
        *(("5", f"5{scale}") for scale in ("萬", "兆", "十", "多万", "成", "个半", "만", "억", "‰", "-million")),
        *(("5", f"5 {scale}") for scale in ("Millionen", "millones", "mil", "тысяч", "triệu", "juta", "लाख", "K", "M")),
        *(("5", text) for text in ("5 quadrillion", "5 below zero", "**5** million", "五万5", "3点5", r"\boxed{5兆}")),
        *(("5", text) for text in ("5\N{NO-BREAK SPACE}million", r"\boxed{5 \text{ Millionen}}", "Answer: 5 млн")),
        ("1000000000", "1 Billionen"),
        ("1", "1e999999999"),
        ("1", "1" * 100_000),
    ],
    ids=lambda text: text[:20],
)
def test_number_gives_nothing_to_a_wrong_answer(answer, completion):
    assert score(rewards.number, answer, completion) == 0


@pytest.mark.parametrize("answer", [r"\sqrt{2}", r"2\pi", "x^2", "(1, 2)", "3 to 5", "2+3i", "12,3456", "many", None])
def test_an_answer_that_number_cannot_read_is_refused_naming_math(answer):
    with pytest.raises(tunefork.RefusedError, match="use math"):
        score(rewards.number, answer, "2")


@pytest.mark.parametrize(
    ("answer", "completion"),
    [
        ("0.75", r"\boxed{\frac{3}{4}}"),
        ("12", r"\boxed{12} after 3 steps."),
        ("1000", r"\boxed{1{,}000}"),
        (1e-05, r"$1 \times 10^{-5}$"),
        ("17/3", "It takes 5 2/3 hours."),
        ("2.5", "2½ cups"),
        ("18", "#### 18 eggs in 2 days\nQuestion 2"),
        ("1250.5", "First 5, then $1,250.50."),
        ("-3", "a loss of -$3"),
        ("-0.5", "x = \N{MINUS SIGN}0.5"),
        ("-0.5", r"\boxed{x = -\dfrac12}"),
        ("7", "3 + 4 = 7"),
        ("72", "The answer is **72**!"),
        ("5", "So...5"),
        ("5", "<answer>5</answer>"),
        ("5", "Answer: 5kg"),
        *(("18", f"Answer: {text}") for text in ("3 boxes of 6 eggs make 18 eggs.", "The 3 friends pay $18 each.")),
        *(("18", f"Answer: {text}") for text in ("Tom's 3 sons have 18 apples.", "18 eggs because each box has 6.")),
        *(("18", f"18 {unit}") for unit in ("lace ribbons", "billiard balls", "T-shirts", "trilogies")),
        ("5", "In 2020, 5 people came."),
        ("5", "Totals:\n- 5"),
        ("5", "答案是5。"),
        ("7", "#### Step 1: add\nThe answer is 7"),
        ("1/2", r"#### \frac{1}2" + "\nQuestion 3"),
        *(
            ("5", text)
            for text in (r"\boxed{5\text{ m/s}}", r"\boxed{5 m}", "An area of 5 m^2", "US$5", "5 times a day.")
        ),
        ("40", r"\boxed{40\%}"),
        ("90", r"\boxed{90^\circ}"),
        ("6", r"\boxed{6 \text{ cm}^2}"),
        ("18", r"\(\boxed{\$18.00}\)"),
        ("1500000", "about 1.5 million"),
        *(
            ("5", text)
            for text in ("一共5千克", "5千米", "5个百分点", "百分之5", "5 miles", "5 milliliters", "5 minutes")
        ),
        *(
            ("5", text)
            for text in ("5 milliamps", "5 km", "5 kids", "5 bills", "It is clear\N{EM DASH}5", "a 5-year-old")
        ),
        *(("5000", text) for text in ("5千人", "5千元")),
        ("50000", "5万千克"),
        ("-5", "零下5度"),
        ("-5", "答案是负5"),
        *(
            ("18", f"{marked} Check: 18 / 2 = 9")
            for marked in (
                *("**Answer: 18**", "**Answer:** 18.", "Answer: **18** eggs in 2 days.", "<answer>\n18\n</answer>"),
                *("So the final answer is $18.", "The answer is 18,", "答案\N{FULLWIDTH COLON}18。", "ANSWER = 18\n"),
                *(
                    "Add 9 and 9.\n## Final Answer\n\n18\n",
                    "Answer: 9 * 2 = 18 eggs in 2 days.",
                    r"Answer: \(x = 18\).",
                ),
                *(
                    "Add.\nAnswer: In 2 days she makes 18 dollars.",
                    "Answer: 17\nNo. Answer: 18\n",
                    r"Answer: \boxed{18}",
                ),
                *(
                    r"\boxed{3} a day. Final answer: 18.",
                    r"\boxed{18}, so the answer is 2 nines.",
                    "Answer:\n\\[\n18\n\\]",
                ),
            )
        ),
        # These mark nothing.
        *(
            ("18", f"{words} So she has 18.")
            for words in (
                *("Answer: Janet has 16 eggs.", "Answer:\n1. Add 2.", "If the answer is 20, it fails."),
                *("The answer is 2 more than 16.", "The answer is not 5.", "To answer: add."),
            )
        ),
        ("<think>2 and 2</think>4", [{"role": "assistant", "content": "<think>5?</think>It is 4."}]),
    ],
)
def test_number_finds_a_right_answer(answer, completion):
    assert score(rewards.number, answer, completion) == 1


def spellings(chance):
    """Texts, each with its value. The digits are few, so that different values often share some."""

    def some(most=4):
        return int("".join(chance.choices("1235", k=chance.randint(1, most))))

    a, b, c, power, large = some(), some(2), some(2), chance.randint(-6, 6), some(8)
    top, bottom = min(b, c), max(b, c) + 1
    scaled = Fraction(f"{a}.{b}") * Fraction(10) ** power
    for text, value in [
        (f"{a}", a),
        (f"{a}.{b}", Fraction(f"{a}.{b}")),
        (f"{a}.00", a),
        (f".{b}", Fraction(f"0.{b}")),
        *((f"{large:,}".replace(",", mark), large) for mark in (",", "{,}", r"\,", "\N{NARROW NO-BREAK SPACE}")),
        (f"{a}/{b}", Fraction(a, b)),
        (f"{a} / {b}", Fraction(a, b)),
        (rf"\frac{{{a}}}{{{b}}}", Fraction(a, b)),
        (rf"\dfrac{{{a}.5}}{{{b}}}", (a + Fraction(1, 2)) / b),
        (f"{a} {top}/{bottom}", a + Fraction(top, bottom)),
        (rf"{a}\frac{{{top}}}{{{bottom}}}", a + Fraction(top, bottom)),
        (f"{a}¾", a + Fraction(3, 4)),
        (f"{a}.{b}e{power}", scaled),
        (f"{a}.{b}E{power:+03}", scaled),
        (rf"{a}.{b} \times 10^{{{power}}}", scaled),
        (f"{a}.{b} million", Fraction(f"{a}.{b}") * 10**6),
        (f"${a}", a),
    ]:
        sign = chance.choice(["", "", "-", "\N{MINUS SIGN}"])
        frame = chance.choice(["@", "So it is @.", r"\boxed{@} in 3 steps", "2 + 2\n#### @", "x = $@$", "**@** days"])
        yield frame.replace("@", sign + text), -value if sign else value


def test_number_scores_two_spellings_as_equal_only_if_their_values_are():
    chance = random.Random(0)
    written = [each for _ in range(150) for each in spellings(chance)]
    assert [(text, value) for text, value in written if final_number(text) != value] == []
    pairs = [chance.sample(written, 2) for _ in range(3000)]
    scores = rewards.number([one for (one, _), _ in pairs], [other for _, (other, _) in pairs])
    assert scores == [float(one == other) for (_, one), (_, other) in pairs]


@pytest.mark.skipif(not SHARED.exists(), reason="../shared is absent")
def test_every_gsm8k_answer_is_read_and_scores_1_against_itself():
    files = sorted(SHARED.glob("gsm8k*.jsonl"))
    answers = [json.loads(line)["answer"] for file in files for line in file.read_text().splitlines()]
    assert set(rewards.number(answers, answers)) == {1}
    assert [final_number(each) for each in answers] == [int(each.split()[-1].replace(",", "")) for each in answers]


@pytest.mark.slow
def test_math_compares_expressions_and_ends_an_endless_one(monkeypatch, capsys):
    cases = [
        (r"\frac{\sqrt{2}}{2}", r"So $\boxed{\frac{1}{\sqrt{2}}}$.", 1),
        (r"2\pi", "2", 0),
        ("2", r"2\pi", 0),
        ("(x+1)^2", r"<think>$x$</think>It is $x^2+2x+1$", 1),
        ("1e-07", "2e-07", 0),
        ("(0.0000001,1)", "(0.0000002,1)", 0),
        ("0.001", r"\frac{1}{1000}", 1),
        ("7", "#### Step 1\nThe answer is $7$", 1),
        ("3 + 4 = 7\n#### 7", "The answer is 7.", 1),
        (r"\frac{3}{4}", r"\frac{1}{4}", 0),
        ("5", r"\boxed{9^{9^{9^{9}}}}", 0),
        ("0.5", r"\frac12", 1),
        ("18", "**Answer: 18** Check: $18 / 2 = 9$", 1),
        (r"\sqrt{2}", r"The answer is $\sqrt{2}$. Its square is $2$.", 1),
        (r"\sqrt{2}", r"Answer: \sqrt{2}", 1),
        ("(1, 2)", "The answer is $(1, 2)$.", 1),
        ("120", "Answer: $5!$", 1),
        ("0", "", 0),
    ]
    monkeypatch.setattr(math_checker, "SECONDS", 2)
    answers, completions, expected = zip(*cases, strict=True)
    assert rewards.math(completions, answers) == list(expected)
    assert "could not judge within 2 s" in capsys.readouterr().err
    with pytest.raises(tunefork.RefusedError, match=r"math-verify can read.*1 of 2 have none; the first is answer 2"):
        rewards.math(["4", "4"], ["4", "There is no such thing"])


CALLS = [
    {"name": "weather", "arguments": {"city": "Zürich", "zip": "8001", "days": 2}},
    {"name": "now", "arguments": {}},
]
PROPERTIES = {
    name: {"type": kind, "description": name}
    for name, kind in (("city", "string"), ("zip", "string"), ("days", "integer"))
}
TOOLS = [
    {
        "type": "function",
        "function": {"name": name, "description": "A tool.", "parameters": {"type": "object", "properties": own}},
    }
    for name, own in (("weather", PROPERTIES), ("now", {}))
]


def tagged(*calls):
    return "".join(f"<tool_call>{json.dumps(call)}</tool_call>" for call in calls)


@pytest.mark.parametrize(
    ("completion", "expected"),
    [
        (tagged(*CALLS), 1),
        (tagged(CALLS[1], {"arguments": {"days": 2.0, "zip": "8001", "city": "Zürich"}, "name": "weather"}), 1),
        (tagged(CALLS[0]), 0),
        (tagged(*CALLS, CALLS[1]), 0),
        (tagged(*CALLS).replace('"8001"', "8001"), 0),
        (tagged(*CALLS) + "<tool_call>{", 0),
        (f"<think>{tagged(*CALLS)}</think>No.", 0),
    ],
)
def test_tool_call_compares_names_and_parsed_arguments(completion, expected):
    assert [score(rewards.tool_call, each, completion) for each in (CALLS, json.dumps(CALLS))] == [expected] * 2


def test_where_the_record_replies_in_words_any_words_without_a_call_are_right():
    replies = ["Hello.", tagged(CALLS[1]), "", " \n", "<think>Hmm.</think>"]
    assert rewards.tool_call(replies, ["Hi."] * 5) == [1, 0, 0, 0, 0]


def test_json_that_names_no_listed_tool_is_an_answer_in_words():
    answer = '{"name": "resnet", "parameters": {"depth": 50}}'
    assert judged(["tool_call"], [asked(answer)], ["ResNet-50."], "qwen2_5")[0].by_reward["tool_call/text"] == 1


def test_calls_that_a_record_spells_as_text_are_right_in_that_spelling():
    text = json.dumps(CALLS)
    scores = judged(["tool_call"], [asked(text), asked(calls=CALLS)], [text, text], "qwen2_5")
    assert [each.reward for each in scores] == [1, 0]


def test_tool_call_refuses_a_model_whose_calls_it_cannot_read():
    calls = "{% for c in m.tool_calls or [] %}{{ c.function.arguments | tojson }} to {{ c.function.name }}{% endfor %}"
    with pytest.raises(tunefork.RefusedError, match="response_template"):
        refuse_unreadable_calls(
            tiny_tokenizer(CHATML.replace("}}<|im_end", "}}" + calls + "<|im_end")), (), [asked(calls=CALLS)]
        )
    refuse_unreadable_calls(stock("gemma4"), (), [asked(calls=CALLS)])


def asked(answer=None, calls=None, **more):
    return Question("?", [{"role": "user", "content": "?"}], answer, {}, "line 1", TOOLS, tool_calls=calls, **more)


def judged(names, questions, texts, template="smollm2", weights=None, model=None):
    scorers, parse = open_rewards(name_functions(names), weights), ResponseParser(stock(template))
    scorers.load_models(lambda _: model)
    scorers.check(questions)
    return scorers.score(questions, [parse(text, "", tools=TOOLS) for text in texts], [[]] * len(texts), ALONE)


def test_only_tool_call_sees_earlier_turns_and_its_parts_are_not_summed():
    seen = []

    def length(completions):
        seen.append(completions)
        return [len(each) for each in completions]

    questions = [asked(calls=CALLS[1:], is_earlier_turn=True), asked("Hello", is_earlier_turn=True), asked("4")]
    texts, names = [tagged(CALLS[1]), tagged(CALLS[1]), "4"], ["tool_call", "number", length, "some/judge"]
    scores = judged(names, questions, texts, weights=[2, 1, 1, 1], model=lambda _, own: seen.append(own) or [0.5])
    assert list(scores[0].by_reward) == ["tool_call", "tool_call/calls", "tool_call/text", "number", "length", "judge"]
    assert [(each.reward, *each.by_reward.values()) for each in scores] == [
        (2, 1, 1, None, None, None, None),
        (0, 0, None, 0, None, None, None),
        (4.5, 1, None, 1, 1, 1, 0.5),
    ]
    assert judged([length], questions[:2], texts[:2])[0].reward is None
    assert seen == [["4"], ["4"]]


def test_texts_are_compared_in_nfc():
    composed, decomposed = (unicodedata.normalize(form, "tốt") for form in ("NFC", "NFD"))
    assert rewards.exact([composed, decomposed, "tot"], [decomposed, composed, decomposed]) == [1, 1, 0]
    one, other = ({"name": "say", "arguments": {text: [text]}} for text in (composed, decomposed))
    assert score(rewards.tool_call, [one], tagged(other)) == 1
    assert judged([f"pattern:^{decomposed}$"], [asked()], [composed])[0].reward == 1


def test_an_answer_that_mentions_a_marker_is_exactly_right():
    assert judged(["exact"], [asked("End with </think> there")], ["End with </think> there"])[0].reward == 1


@pytest.fixture
def writes(monkeypatch):
    """Makes every model write the given text, and then stop or be cut off."""

    def script(tokenizer, text, has_stopped=True):
        ids = np.array([*tokenizer.encode(text, add_special_tokens=False), *[2] * has_stopped], np.int32)
        completion = Completion(ids, np.zeros(len(ids), np.float32), has_stopped)
        monkeypatch.setattr(Sampler, "__call__", lambda _, asked: [[completion] * each.count for each in asked])
        monkeypatch.setattr(Sampler, "stream", lambda *given: [given[-1](int(token)) for token in ids] and completion)

    return script


@pytest.mark.parametrize("has_stopped", [True, False])
def test_a_reply_that_was_cut_off_scores_0_but_a_pattern_may_match(llama, writes, has_stopped):
    writes(tiny_tokenizer(), "First, she has 18", has_stopped)
    seen = []
    names = ["number", "exact", "tool_call", "pattern:18", lambda parsed: seen.extend(parsed) or [0]]
    found = tunefork.eval(llama, data=[{"question": "?", "answer": "First, she has 18"}], metric=names, **CPU)["model"]
    assert [found[f"metric/{name}"] for name in (*names[:3], "tool_call/text")] == [has_stopped] * 4
    assert (found["metric/pattern"], [each.is_cut_off for each in seen]) == (1, [not has_stopped])


@pytest.mark.parametrize("has_stopped", [True, False])
def test_labels_are_compared_in_nfc_and_a_cut_reply_names_none(llama, writes, has_stopped):
    composed, decomposed = (unicodedata.normalize(form, "tốt") for form in ("NFC", "NFD"))
    writes(tiny_tokenizer(), decomposed, has_stopped)
    data = [{"prompt": f"{row}?", "completion": label} for row, label in enumerate([composed, decomposed, "bad"])]
    found = tunefork.eval(llama, data=data, metric="exact", **CPU)["model"]
    assert found["metric/exact"] == pytest.approx(2 / 3 * has_stopped)
    assert found["confusion"][composed][composed if has_stopped else "(other)"] == 2
    # One label has precision 2/3 and recall 1, and the other is never given.
    assert found["macro_f1"] == pytest.approx((0.8 + 0) / 2 * has_stopped)


def dialogue(call, ending):
    """A turn of text, a call, and a last turn of text."""
    turns = [("user", f"Hi, {ending}"), ("assistant", "Hello."), ("user", "Go on.")]
    messages = [{"role": role, "content": content} for role, content in turns]
    messages += [{"role": "assistant", "tool_calls": [{"type": "function", "function": call}]}]
    messages += [{"role": "tool", "content": "Done."}, {"role": "assistant", "content": ending}]
    return {"messages": messages, "tools": TOOLS}


DIALOGUES = [dialogue(CALLS[0], "yes"), dialogue(CALLS[1], "yes"), dialogue(CALLS[1], "no")]
PARTS = ("metric/tool_call", "metric/tool_call/calls", "metric/tool_call/text")


@pytest.fixture(scope="module")
def roomy(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("roomy"), max_position_embeddings=4096)


@pytest.mark.parametrize(
    ("text", "expected", "exact"), [("yes", [6 / 9, 0, 1], 2 / 3), (tagged(CALLS[1]), [2 / 9, 2 / 3, 0], 0)]
)
def test_tool_call_scores_every_turn_and_other_metrics_only_the_last(roomy, writes, tmp_path, text, expected, exact):
    writes(tiny_tokenizer(), text)
    options = {"data": DIALOGUES, "metric": ["tool_call", "exact"], **CPU}
    found = tunefork.eval(roomy, **options)["model"]
    assert [found[name] for name in (*PARTS, "metric/exact")] == pytest.approx([*expected, exact])
    assert {label: each["count"] for label, each in found["labels"].items()} == {"no": 1, "yes": 2}
    predicted = tunefork.predict(roomy, out=tmp_path / "out.jsonl", **options)["metrics"]
    assert {f"metric/{name}": value for name, value in predicted.items()} == pytest.approx(
        {name: found[name] for name in (*PARTS, "metric/exact")}
    )


@pytest.mark.parametrize("is_published", [False, True])
def test_replies_of_two_tokens_get_no_turn_right(roomy, is_published):
    path = Path(__file__).parents[3] / "shared" / "data" / "sharegpt_glaive_tools.json"
    if is_published and not path.exists():
        pytest.skip("needs the published data files in ../shared/data")
    data = [json.loads(path.read_bytes())[row] for row in (0, 7)] if is_published else DIALOGUES
    found = tunefork.eval(roomy, data=data, metric="tool_call", max_new_tokens=2, **CPU)["model"]
    assert [found[name] for name in (*PARTS, "cut_off")] == [0, 0, 0, 1]


@pytest.mark.parametrize(
    "record",
    [
        {"messages": [{"role": "user", "content": "3+3?"}, {"role": "assistant", "content": "6"}]},
        {"prompt": "3+3?", "completion": "6"},
    ],
)
def test_a_function_that_names_the_answer_gets_the_reply_that_was_taken_off(llama, record):
    def needing(completions, answer):
        return list(map(int, answer))

    def allowing(completions, answer=None):
        return list(map(int, answer))

    result = tunefork.eval(llama, data=[record], metric=[needing, allowing], max_new_tokens=1, **CPU)
    assert result["model"]["reward"] == 12


def test_added_tokens_reach_rewards_and_chat(tmp_path, writes):
    folder, tokenizer, seen = save_tiny_model(tmp_path, vocab_size=322), tiny_tokenizer(), []
    tokenizer.add_tokens(["<ans>", "</ans>"], special_tokens=True)
    tokenizer.save_pretrained(folder)
    writes(tokenizer, "<ans>4</ans>")
    tunefork.eval(folder, data=[{"prompt": "2+2?"}], metric=lambda completions: seen.extend(completions) or [0], **CPU)
    assert seen == [tunefork.chat(folder, "2+2?", **CPU)] == ["<ans>4</ans>"]


@pytest.mark.parametrize(
    ("opening", "text", "expected"),
    [
        ("", "<think>Hmm.</think>Paris", 1),
        ("<think>\n", "Hmm.</think>\n\nParis", 1),
        ("<think>\n", "Paris", 0),
        ("", "Paris", 1),
    ],
)
def test_built_in_rewards_read_what_follows_the_reasoning(llama, tmp_path, writes, opening, text, expected):
    tokenizer, seen = tiny_tokenizer(), []
    template = tmp_path / "template.jinja"
    template.write_text(tokenizer.chat_template.replace("assistant\n{% endif", f"assistant\n{opening}{{% endif"))
    writes(tokenizer, text)

    def own(completions, parsed, answer):
        seen.extend(completions)
        return rewards.exact(parsed, answer)

    data = [{"question": "Use <think>", "answer": "Paris"}]
    names = [rewards.exact, "pattern:^Paris", own, "pattern:</think>"]
    found = tunefork.eval(llama, data=data, chat_template=template, metric=names, **CPU)["model"]
    assert [value for name, value in found.items() if name.startswith("metric/")][:3] == [expected] * 3
    assert (seen, found["metric/pattern.4"]) == ([text], "</think>" in text)
