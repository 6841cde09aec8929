import io
import json

import pytest
from rich.console import Console
from tiny import save_tiny_model, tiny_tokenizer, write_jsonl

from tunefork._config import DataSettings
from tunefork._jobs import preview

RECORDS = [{"prompt": "Q", "completion": ""}, {"prompt": "[red]é", "completion": "🙂\x1b[2J"}] * 7


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    folder = tmp_path_factory.mktemp("preview")
    return DataSettings(model=save_tiny_model(folder / "model"), data=write_jsonl(folder / "data.jsonl", RECORDS))


def test_json_has_one_line_for_every_sequence(settings, capsys):
    preview.run_preview(settings, as_json=True, rows=None)
    printed = capsys.readouterr()
    lines = [json.loads(line) for line in printed.out.splitlines()]
    assert [line["row"] for line in lines] == [1, 3, 5, 7, 9, 11, 13]
    targets = [token for token, is_trained in zip(lines[0]["ids"], lines[0]["trained"], strict=True) if is_trained]
    assert tiny_tokenizer().decode(targets) == "🙂\x1b[2J<|im_end|>"
    assert "7 records dropped" in printed.err
    assert lines == preview.preview_sequences(settings)


@pytest.mark.parametrize(("rows", "shown"), [(None, 5), (2, 2), (10**30, 7)])
def test_without_colour_trained_text_is_bracketed_and_stays_text(settings, monkeypatch, rows, shown):
    pipe = io.StringIO()
    monkeypatch.setattr(preview, "stdout", Console(file=pipe, color_system=None))
    preview.run_preview(settings, as_json=False, rows=rows)
    assert pipe.getvalue().count("[red]é<|im_end|>\n<|im_start|>assistant\n⟦🙂\\x1b[2J<|im_end|>⟧") == shown
    assert "\x1b" not in pipe.getvalue()


def test_on_a_terminal_trained_text_is_green(load, monkeypatch):
    screen = io.StringIO()
    monkeypatch.setattr(preview, "stdout", Console(file=screen, color_system="standard", no_color=False))
    # The untrained first token is one byte of the first character.
    preview.print_preview(load([{"text": "🙂 red"}]), tiny_tokenizer(), rows=1)
    assert "\x1b[32m🙂 red<|im_end|>\x1b[0m" in screen.getvalue()
