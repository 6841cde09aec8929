"""A wait says what it is: again and again on a terminal, and once in a log."""

import time

import pytest

from tunefork._core import phases
from tunefork._core.phases import counting, end_open_phases, phase, shown_by
from tunefork._core.terminal import stderr


@pytest.fixture(autouse=True)
def _impatient(monkeypatch):
    monkeypatch.setattr(phases, "_QUIET_SECONDS", 0)
    monkeypatch.setattr(phases, "_SECONDS_BETWEEN_LOOKS", 0.01)


def wait_until(is_done):
    for _ in range(1000):
        if is_done():
            return
        time.sleep(0.01)
    pytest.fail("nothing was shown")


@pytest.fixture
def said(capsys):
    parts = []
    return lambda: "".join(parts.append(capsys.readouterr().err) or parts)


def test_a_log_gets_one_line_for_each_phase(said):
    with phase("starting"):
        wait_until(said)
        for _ in range(2):
            with phase("generating", 8, lambda: 2):
                wait_until(lambda: "generating" in said())
                time.sleep(0.05)
    assert said() == "starting\ngenerating 2/8\n"


def test_a_terminal_gets_a_bar_that_is_erased_at_the_end(said, monkeypatch):
    monkeypatch.setattr(type(stderr), "is_terminal", True)
    done = []
    with phase("generating", 4, lambda: len(done)):
        wait_until(lambda: "generating [................] 0/4" in said())
        done += [1, 2]
        wait_until(lambda: "generating [########........] 2/4" in said())
    assert said().endswith("\r\x1b[2K")


def test_a_loop_is_counted_and_its_phase_ends_with_it():
    lines = []

    def fail_at_the_third():
        for letter in counting("reading", "abcd"):
            lines.append(phases._phases[-1].count())
            assert letter != "c"

    with pytest.raises(AssertionError):
        fail_at_the_third()
    assert (lines, phases._phases) == ([" 0/4", " 1/4", " 2/4"], [])


def test_a_line_that_would_wrap_is_cut(said, monkeypatch):
    monkeypatch.setattr(type(stderr), "is_terminal", True)
    monkeypatch.setattr(type(stderr), "width", 10)
    with phase("a\x1b" + "b" * 20):
        wait_until(said)
    assert said().startswith("\x1b[2Ka\\x1bbbbb\r")


def test_under_a_progress_bar_that_bar_shows_the_phase(said):
    lines = []
    with shown_by(lines.append), phase("starting"):
        end_open_phases()
        with phase("evaluating"):
            wait_until(lambda: any(line.startswith("evaluating (") for line in lines))
        wait_until(lambda: lines[-1] == "")
    assert not said()
