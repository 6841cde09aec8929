"""Which tokens are trained, in the cases where a wrong label would go unnoticed."""

import pytest
from odd_tokenizers import sentencepiece_like, with_bos
from tiny import CHATML, tiny_tokenizer

from tunefork._core.errors import RefusedError


def test_the_stop_token_is_trained_though_it_is_also_padding(load):
    tokenizer = tiny_tokenizer()
    assert tokenizer.pad_token_id == tokenizer.eos_token_id == 2
    (sequence,) = load([{"prompt": "Well?", "completion": "Yes"}], tokenizer)[0].sequences
    assert sequence.ids[sequence.trained].tolist() == [*tokenizer.encode("Yes"), 2]


@pytest.mark.parametrize(
    ("template", "record"),
    [
        ("{{ bos_token }}" + CHATML, {"prompt": "Well?", "completion": "Yes"}),
        (None, {"prompt": "Well?", "completion": "Yes"}),
        (None, {"prompt": "<|endoftext|>Well?", "completion": "Yes"}),
        (None, {"text": "Yes"}),
        (CHATML, {"text": "<|endoftext|>Yes<|im_end|>"}),
    ],
)
def test_there_is_exactly_one_bos(load, template, record):
    (sequence,) = load([record], with_bos(template))[0].sequences
    ids = sequence.ids.tolist()
    assert (ids[0], ids.count(0), sequence.trained[0]) == (0, 1, False)
    assert ids[-1] == 2 != ids[-2]


def test_a_template_without_generation_tags_trains_the_reply_alone(load, marked):
    messages = [{"role": "user", "content": "Yes or no?"}, {"role": "assistant", "content": "Yes"}]
    assert marked(load([{"messages": messages}])[0]) == [
        "<|im_start|>user\nYes or no?<|im_end|>\n<|im_start|>assistant\n«Yes<|im_end|>»"
    ]


def test_a_cut_reply_keeps_the_targets_that_fit(load):
    dataset = load([{"prompt": "1" * 6, "completion": "2" * 9}], tiny_tokenizer(None), max_length=10)
    assert dataset[0].sequences[0].trained.tolist() == [False] * 6 + [True] * 4
    assert (dataset.counts.cut, dataset.counts.dropped, dataset.longest) == (1, 0, 10)
    assert dataset.warnings() == ["data.jsonl: 1 record cut on the right at 10 tokens (--max-length): line 1."]


def test_a_record_cut_before_its_reply_is_dropped_and_counted(load):
    long, short = {"prompt": "1" * 40, "completion": "2"}, {"prompt": "1", "completion": "2"}
    dataset = load([long, short], tiny_tokenizer(None), max_length=32)
    assert [example.row for example in dataset] == [1]
    assert (dataset.counts.rows, dataset.counts.kept, dataset.counts.dropped) == (2, 1, 1)
    assert "1 record dropped, with no trained token in the first 32 tokens" in dataset.warnings()[0]
    with pytest.raises(RefusedError, match=r"Nothing in .* is left to use.*--max-length"):
        load([long], tiny_tokenizer(None), max_length=32)


@pytest.mark.parametrize("make_tokenizer", [lambda: tiny_tokenizer(None), sentencepiece_like])
def test_a_completion_that_would_fuse_with_the_prompt_is_trained_whole(load, marked, make_tokenizer):
    tokenizer = make_tokenizer()
    prompt_ids = tokenizer.encode("Colour: ")
    assert tokenizer.encode("Colour: red")[: len(prompt_ids)] != prompt_ids
    dataset = load([{"prompt": "Colour: ", "completion": word} for word in ("red", "blue")], tokenizer)
    for example, word in zip(dataset, ("red", "blue"), strict=True):
        (sequence,) = example.sequences
        assert sequence.ids[~sequence.trained].tolist() == prompt_ids
        assert marked(example, tokenizer) == [f"Colour: «{word}{tokenizer.eos_token}»"]


def test_a_cut_inside_a_later_prompt_ends_the_sequence_at_its_last_target(load, marked):
    turns = [("user", "a"), ("assistant", "b"), ("user", "c" * 50), ("assistant", "d")]
    dataset = load([{"messages": [{"role": role, "content": text} for role, text in turns]}], max_length=40)
    assert marked(dataset[0])[0].endswith("«b<|im_end|>»")
    assert dataset.counts.cut == 1
