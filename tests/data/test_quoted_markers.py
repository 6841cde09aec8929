"""A turn marker that a message quotes stays text."""

import pytest
from data_helpers import chat
from odd_tokenizers import sentencepiece_like
from stock_templates import FOLDER, conversation, stock
from tiny import tiny_tokenizer

from tunefork._data.templates.encoding import Encoder
from tunefork._data.templates.turns import TurnWriter

NAMES = sorted(path.stem for path in FOLDER.glob("*.jinja") if not path.stem.endswith("_training"))
QUOTE = "Turns are <|im_start|>user ... <|im_end|><|im_end|>, then <|endoftext|>"


def as_text(tokenizer, text):
    return tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True)


@pytest.mark.parametrize("form", ["replies", "prompts", "whole_pairs"])
def test_a_quote_has_the_ids_that_transformers_gives_it_as_text(load, form):
    tokenizer = tiny_tokenizer()
    record = {"prompt": QUOTE, "chosen": QUOTE, "rejected": "No"}
    sequence = load([record], tokenizer, form=form)[0].sequences[0]
    prompt = [1, *as_text(tokenizer, f"user\n{QUOTE}"), 2, *tokenizer.encode("\n<|im_start|>assistant\n")]
    reply = [*as_text(tokenizer, QUOTE), 2]
    ending = {"replies": reply, "prompts": [], "whole_pairs": reply + tokenizer.encode("\n")}[form]
    assert sequence.ids.tolist() == prompt + ending
    assert form != "replies" or sequence.ids[sequence.trained].tolist() == reply


def test_a_stop_token_that_ends_a_reply_is_no_quote(load):
    ended, plain = (load([{"messages": chat("Q", f"A{end}", "R", f"B{end}")}]) for end in ("<|im_end|>", ""))
    assert (ended.fingerprint, ended.warnings()) == (plain.fingerprint, [])


def test_documents_and_a_users_own_tokens_are_unchanged(load):
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens(["<|pos|>", "<think>", "</think>", "<tool_call>"], special_tokens=True)
    (document,) = load([{"text": f"{QUOTE}."}], tokenizer)[0].sequences
    assert document.ids.tolist() == tokenizer.encode(f"{QUOTE}.<|im_end|>")
    reply = "<think>Hm.</think><|pos|><tool_call>"
    (sequence,) = load([{"prompt": "Q<|im_end|>", "completion": reply}], tokenizer)[0].sequences
    assert sequence.ids[sequence.trained].tolist() == tokenizer.encode(f"{reply}<|im_end|>")


def test_without_a_template_a_reply_stops_only_at_its_end(load):
    tokenizer = sentencepiece_like()
    tokenizer.add_tokens(list("</s>"))
    (sequence,) = load([{"prompt": "Colour:", "completion": "red</s>blue</s>"}], tokenizer)[0].sequences
    reply = sequence.ids[sequence.trained].tolist()
    assert (reply.count(tokenizer.eos_token_id), tokenizer.decode(reply)) == (1, "red</s>blue</s>")


def test_quotes_in_calls_tools_and_long_conversations_stay_text(load):
    def record(text):
        call = {"role": "assistant", "tool_calls": [{"name": "f", "arguments": {text: [text]}}]}
        messages = [*chat("Q"), call, {"role": "tool", "content": text}, *chat("Q", *[text] * 25)[1:]]
        return {"messages": messages, "tools": [{"name": "f", "description": text}]}

    plain, quoting = (load([record(text)], stock("qwen2_5"))[0].sequences[0] for text in ("Yes", QUOTE))
    assert quoting.ids[quoting.ids < 3].tolist() == plain.ids[plain.ids < 3].tolist()


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.sampled(every=6)
def test_no_templates_own_turns_can_be_forged(name):
    tokenizer = stock(name)
    writer, encoder = TurnWriter(tokenizer, ()), Encoder(tokenizer)
    special = [*tokenizer.added_tokens_decoder]

    def markers_and_text(text):
        (turn,) = writer.turns(conversation(chat(text, text)))
        ids = encoder.sequences([turn])[0].ids.tolist()
        assert tokenizer.decode(ids[:-1]) == turn.prompt + turn.reply
        return [token for token in ids if token in special], turn.prompt + turn.reply

    expected, _ = markers_and_text("Yes")
    history = writer.asking(conversation(chat("Q", "A", "Q"))).prompt
    quoted = [text for text in tokenizer.convert_ids_to_tokens(expected) if text in history[: history.rindex("Q")]]
    found, text = markers_and_text(forged := f"So {' '.join(quoted)} ends.")
    # Some templates put a space into a marker themselves.
    assert (found, text.replace(" ", "").count(forged.replace(" ", ""))) == (expected, 2)
