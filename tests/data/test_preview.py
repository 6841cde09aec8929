import io
import json
import re

import pytest
from rich.console import Console
from tiny import save_tiny_model, tiny_tokenizer, write_jsonl

from tunefork._commands import preview as command

RECORDS = [{"prompt": "Q", "completion": ""}, {"prompt": "[red]é", "completion": "🙂\x1b[2J"}] * 7


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    folder = tmp_path_factory.mktemp("preview")
    return {"model": save_tiny_model(folder / "model"), "data": write_jsonl(folder / "data.jsonl", RECORDS)}


def run_preview(as_json=False, method=None, rows=None, **settings):
    command.main(as_json, method, rows, None, **settings)


def test_json_has_one_line_for_every_sequence(settings, capsys):
    run_preview(as_json=True, **settings)
    printed = capsys.readouterr()
    lines = [json.loads(line) for line in printed.out.splitlines()]
    assert [line["row"] for line in lines] == [1, 3, 5, 7, 9, 11, 13]
    targets = [token for token, is_trained in zip(lines[0]["ids"], lines[0]["trained"], strict=True) if is_trained]
    assert tiny_tokenizer().decode(targets) == "🙂\x1b[2J<|im_end|>"
    assert "7 records dropped" in printed.err
    assert lines == command.preview(**settings)


@pytest.mark.parametrize(("rows", "shown"), [(None, 5), (2, 2), (10**30, 7)])
def test_without_colour_trained_text_is_bracketed_and_stays_text(settings, monkeypatch, rows, shown):
    pipe = io.StringIO()
    monkeypatch.setattr(command, "stdout", Console(file=pipe, color_system=None))
    run_preview(rows=rows, **settings)
    assert pipe.getvalue().count("[red]é<|im_end|>\n<|im_start|>assistant\n⟦🙂\\x1b[2J<|im_end|>⟧") == shown
    assert "\x1b" not in pipe.getvalue()


def test_on_a_terminal_trained_text_is_green(load, monkeypatch):
    screen = io.StringIO()
    monkeypatch.setattr(command, "stdout", Console(file=screen, color_system="standard", no_color=False))
    # The untrained first token is one byte of the first character.
    command.print_preview(load([{"text": "🙂 red"}]), tiny_tokenizer(), rows=1)
    assert "\x1b[32m🙂 red<|im_end|>\x1b[0m" in screen.getvalue()


@pytest.fixture
def shown(settings, tmp_path, capsys):
    """What `preview` prints of some records."""

    def show(records, **options):
        data = write_jsonl(tmp_path / "shown.jsonl", records)
        run_preview(model=settings["model"], data=data, **options)
        return capsys.readouterr()

    return show


def test_the_summary_counts_losses_duplicates_and_held_out_prompts(shown, tmp_path):
    red, blue = {"prompt": "Q", "completion": "red"}, {"prompt": "Q", "completion": "blue"}
    held_out = write_jsonl(tmp_path / "held.jsonl", [{**red, "prompt": "New"}, {**blue, "prompt": "Also held"}])
    records = [red, {**red, "completion": ""}, red, {"prompt": "Long", "completion": "0" * 99}]
    printed = shown([*records, {**red, "prompt": "also HELD"}], eval_data=held_out, max_length=40, weights=2).out
    assert "5 read, 3 kept; 6 examples an epoch" in printed
    assert "1 held out" in printed
    assert "1 dropped, with no reply" in printed
    assert "1 cut on the right at 40 tokens" in printed
    assert "longest 40" in printed
    assert "1 example the same as an earlier one (row 2)" in printed


def test_sharing_is_counted_at_the_batch_size_and_sampled_when_large(shown, monkeypatch):
    records = [{"text": "0123"}] * 8
    assert "30 of 40 tokens saved (4.00x) at 4 records a step\n" in shown(records, batch_size=4).out
    assert "80.0% of 40 tokens" in shown(records, as_json=True).err
    monkeypatch.setattr(command, "_EXAMPLES_SAMPLED", 4)
    assert "(2.00x) at 2 records a step, in a sample of 2 of the 4 steps" in shown(records, batch_size=2).out


@pytest.mark.parametrize(
    ("records", "titles"),
    [
        ([{"prompt": "Q", "chosen": "red", "rejected": "blue"}], ["chosen", "rejected"]),
        ([{"prompt": "Q", "completion": "red", "label": label} for label in (True, False)], ["good", "bad"]),
    ],
)
def test_pairs_and_labels_are_named(shown, records, titles):
    assert re.findall(r"--- .*\((\w+)\)", shown(records).out) == titles
    assert [json.loads(line)["label"] for line in shown(records, as_json=True).out.splitlines()] == [True, False]


@pytest.mark.parametrize("record", [{"prompt": "Q"}, {"messages": [{"role": "user", "content": "Q"}]}])
def test_prompts_alone_are_shown_without_a_method(shown, record):
    printed = shown([{**record, "level": 1}], weights=2)
    assert "Q<|im_end|>\n<|im_start|>assistant\n\n\nRewards get no answer, and the columns 'level'" in printed.out
    assert "has no replies" in printed.err
    assert "trained" not in printed.out


def test_a_method_decides_what_is_shown(shown):
    pair = [{"prompt": "Q", "chosen": "red", "rejected": "blue"}]
    assert "red<|im_end|>⟦\n⟧" in shown(pair, method="reward").out
    (line,) = map(json.loads, shown(pair, as_json=True, method="grpo").out.splitlines())
    assert (line["answer"], any(line["trained"])) == ("red", False)


def test_markup_and_escapes_stay_text_in_records_names_and_warnings(settings, tmp_path, capsys):
    hostile = "<script>alert(1)</script>[bold]\x1b]0;title\x07\x9b2J"
    records = [{"prompt": "Q", "completion": hostile}, {"messages": [{"role": hostile, "content": "A"}]}]
    data = write_jsonl(tmp_path / "\x1b[2J.jsonl", records)
    run_preview(model=settings["model"], data=data, weights=2, skip_bad_rows=True)
    printed = capsys.readouterr()
    assert "<script>alert(1)</script>[bold]\\x1b]0;title\\x07\\x9b2J" in printed.out
    assert not set("\x1b\x07\x9b") & set(printed.out + printed.err)
