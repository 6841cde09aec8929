import json
import re
import subprocess
import sys
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
import yaml
from browser import dom_of
from hypothesis import given
from hypothesis import strategies as st

from tunefork import RefusedError
from tunefork._runs.compare import compare_runs
from tunefork._runs.report import write_report
from tunefork._runs.report.charts import _losses
from tunefork._runs.report.drawing import linear_scale
from tunefork._runs.report.reading import Series, read_runs

HOSTILE = "</pre></title><script>document.body.remove()</script><img src=x> \"' &amp; \x1b[31m \ud800 \u202e"
SPELLED_OUT = r"""</pre></title><script>document.body.remove()</script><img src=x> "' &amp; \x1b[31m \ud800 \u202e"""


class Page(HTMLParser):
    """The elements and the pieces of text of a page, and its charts by title."""

    def __init__(self, html):
        super().__init__()
        self.elements, self.texts, self.charts = [], [], {}
        self._chart = []
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        attrs = dict(attrs)
        self.elements.append((tag, attrs))
        if attrs.get("role") == "img":
            self._chart = self.charts[attrs["aria-label"].removesuffix(" by step")] = []
        elif tag == "path":
            self._chart.append(attrs)

    def handle_endtag(self, tag):
        if tag == "svg":
            self._chart = []

    def handle_data(self, data):
        self.texts.append(data.strip())

    def points(self, title, style):
        """Of one curve, as percentages from the plot's top left."""
        (path,) = [path["d"] for path in self.charts[title] if path["class"] == style]
        return [(float(x), float(y)) for x, y in re.findall(r"[ML]([\d.]+) ([\d.]+)", path)]

    def header(self, name):
        return next((attrs["content"] for _, attrs in self.elements if attrs.get("http-equiv") == name), None)


def step(number, **changes):
    usual = {"loss": 1 + 1 / number, "grad_norm": 0.5, "lr": 1e-3, "tokens": 100, "seconds": 0.5}
    return {"step": number, "split": "train", **usual, **changes}


def make_run(folder, lines=(), settings=None, samples=(), **info):
    folder.mkdir(parents=True, exist_ok=True)
    record = {
        "format": 1,
        "status": "finished",
        "method": "sft",
        "precision": "fp32",
        "device": {"type": "cpu", "name": "Some CPU", "count": 1},
        "versions": {"torch": "2.9"},
        "data": {"fingerprint": "f", "rows": 1234},
        "choices": {"lr": {"value": 0.001, "reason": "the default"}},
    }
    (folder / "run.json").write_text(json.dumps(record | info))
    (folder / "config.yaml").write_text(yaml.safe_dump({"model": "/m/small", "data": ["/d/a"]} | (settings or {})))
    for name, entries in (("metrics.jsonl", lines), ("samples.jsonl", samples)):
        if entries:
            (folder / name).write_text("".join(json.dumps(entry) + "\n" for entry in entries))
    return folder


def draw(*runs, comparison=None):
    return Page(write_report(runs, runs[0] / "report.html", comparison).read_text(encoding="utf-8"))


def test_a_real_run_shows_its_curves_phases_and_choices(sft, records):
    run = sft(steps=2, eval_data=records)
    page = draw(run.path)
    assert {"Loss", "Gradient norm", "Learning rate", "Tokens a second", "Peak host memory, GB"} <= set(page.charts)
    assert all(title[0].isupper() for title in page.charts), "a figure of the loop is drawn as the method's own"
    assert {"finished", "backward", *(choice["reason"] for choice in run.info["choices"].values())} <= set(page.texts)
    assert "The runs agree." in draw(run.path, run.path, comparison=compare_runs(run.path, run.path)).texts


def test_a_run_without_steps_reloads_only_while_it_runs(tmp_path):
    page = draw(make_run(tmp_path, status="running"))
    assert (page.charts, page.header("refresh")) == ({}, "10")
    page = draw(make_run(tmp_path, status="failed", error="Out of memory."))
    assert page.header("refresh") is None
    assert {"failed", "Out of memory."} <= set(page.texts)


def test_a_null_loss_is_a_gap_and_a_torn_line_is_left_out(tmp_path):
    make_run(tmp_path, [step(1), step(2, loss=None, grad_norm=None, skipped=True), step(3), step(4)])
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write('{"step": 5, "spl')
    page = draw(tmp_path)
    assert [x for x, _ in page.points("Loss", "plain run-0")] == [25, 75, 100]
    assert page.charts["Loss"][0]["d"].count("M") == 2
    assert page.points("Loss", "skip") == [(50, 95)]
    assert "1 skipped" in page.texts


def test_absent_readings_are_not_drawn(tmp_path):
    page = draw(make_run(tmp_path, [step(1, seconds=0), step(2, seconds=0)]))
    assert set(page.charts) == {"Loss", "Gradient norm", "Learning rate"}
    assert not {"Peak memory", "Time by phase", "Held-out loss"} & set(page.texts)


def test_headline_metrics_and_phases(tmp_path):
    lines = [step(number, phases={"forward": 0.25, "forward/head": 0.1}, peak_memory_bytes=25e8) for number in (1, 2)]
    page = draw(make_run(tmp_path, [*lines, {"step": 2, "split": "eval", "loss": 7.25, "tokens": 900, "seconds": 9}]))
    after = dict(zip(texts := list(filter(None, page.texts)), texts[1:], strict=False))
    metrics = {"Training loss": "1.5", "Held-out loss": "7.25", "Training time": "1.0 s", "Peak memory": "2.5 GB"}
    shares = {"forward": "50.0%", "forward/head": "20.0%", "between phases": "50.0%"}
    assert (metrics | shares).items() <= after.items()
    assert {"sft · small · a · Some CPU · fp32", "200", "200 in all"} <= set(page.texts)


def test_a_methods_own_metrics_are_found_and_the_splits_kept_apart(tmp_path):
    held_out = [{"step": number, "split": "eval", "loss": 1.0, "reward": 1, "accuracy": 0.5} for number in (0, 2)]
    page = draw(make_run(tmp_path, [step(1, reward=0, note="text", clipped=True), step(2, reward=0.5), *held_out]))
    assert page.points("reward", "plain run-0") == [(50, 100), (100, 50)]
    assert page.points("reward", "held-out run-0") == [(0, 0), (100, 0)]
    assert [path["class"] for path in page.charts["accuracy"]] == ["held-out run-0"]
    assert not {"note", "clipped"} & set(page.charts)


def test_a_long_run_is_thinned_and_keeps_its_spikes(tmp_path):
    losses = {7_001: 5.0, 13_003: 0.0}
    page = draw(make_run(tmp_path, [step(number, loss=losses.get(number, 1.0)) for number in range(1, 20_001)]))
    points = page.points("Loss", "raw run-0")
    assert len(points) < 1000
    assert (min(y for _, y in points), max(y for _, y in points)) == (0, 100)


def test_only_the_latest_samples_are_shown(tmp_path):
    samples = [{"step": n, "prompt": "p" * 50_000, "completion": f"reply {n}", "reward": n / 8} for n in range(100)]
    texts = draw(make_run(tmp_path, samples=samples)).texts
    assert [text for text in texts if text.startswith("reply")] == [f"reply {n}" for n in range(99, 93, -1)]
    assert {"reward 12.375", "… and 46,000 more characters"} <= set(texts)


def test_earlier_stretches_are_listed(tmp_path):
    stretch = {"until_step": 40, "device": {"name": "Old GPU"}, "precision": "bf16"}
    assert {"Until step 40", "name Old GPU"} <= set(draw(make_run(tmp_path, earlier_stretches=[stretch])).texts)


def test_runs_of_one_name_overlay_under_distinct_names_and_colours(tmp_path, monkeypatch):
    runs = [make_run(tmp_path / side / "run", [step(1)], {"seed": seed, "out": side}) for seed, side in enumerate("ab")]
    monkeypatch.chdir(tmp_path)
    assert write_report(runs) == Path("report.html")
    html = Path("report.html").read_text(encoding="utf-8")
    assert [path["class"] for path in Page(html).charts["Loss"]] == ["plain run-0", "plain run-1"]
    differences = Page(html.partition('id="differences">')[2].partition("</section>")[0])
    assert list(filter(None, differences.texts)) == [str(Path("a/run")), str(Path("b/run")), "seed", "0", "1"]


def test_a_comparison_is_drawn_with_its_reasons_and_first_departure(tmp_path):
    a = make_run(tmp_path / "a", [step(1), step(2), step(3), step(4)], status="stopped")
    b = make_run(tmp_path / "b", [step(1), step(2), step(3, loss=9.0), step(4, loss=None)], status="stopped")
    comparison = compare_runs(a, b)
    page = draw(a, b, comparison=comparison)
    assert {"The runs do not agree. They first depart at step 3.", "A", "B", *comparison["reasons"]} <= set(page.texts)
    assert page.points("Loss", "departure") == page.points("Gap in loss", "departure") == [(75, 0)]


@pytest.mark.parametrize(
    ("entry", "content", "cause"),
    [
        ("run.json", None, "is not a run: it holds no run.json"),
        ("run.json", "{", "Cannot read run.json"),
        ("run.json", "[]", "Cannot read run.json"),
        ("run.json", '{"format": 99}', "has format 99"),
        ("run.json", '{"format": 1, "status": "running", "choices": 3}', "run.json .* choices"),
        ("config.yaml", None, "Cannot read config.yaml"),
        ("config.yaml", "a: [", "Cannot read config.yaml"),
        ("metrics.jsonl", '{"step": 1, "split": "train"}\n{"step":\n', "line 2 is not JSON"),
        ("metrics.jsonl", '{"step": "one", "split": "train"}\n', "line 1 has no step"),
        ("samples.jsonl", "3\n", "Cannot read samples.jsonl"),
    ],
)
def test_damage_is_refused_with_its_cause(tmp_path, entry, content, cause):
    file = make_run(tmp_path) / entry
    file.unlink() if content is None else file.write_text(content)
    with pytest.raises(RefusedError, match=cause):
        write_report([tmp_path])


def test_only_a_report_is_replaced_and_nothing_is_left_aside(tmp_path):
    out = write_report([make_run(tmp_path)])
    assert write_report([tmp_path]) == out == tmp_path / "report.html"
    out.write_text("my own page")
    refusals = {None: "not a tunefork report", tmp_path: "is a folder", tmp_path / "absent/page.html": "Cannot write"}
    for target, cause in refusals.items():
        with pytest.raises(RefusedError, match=cause):
            write_report([tmp_path], target)
    assert out.read_text() == "my own page"
    assert {path.name for path in tmp_path.iterdir()} == {"run.json", "config.yaml", "report.html"}


@given(st.lists(st.floats(-1e99, 1e99), min_size=1, max_size=2))
def test_a_scale_holds_its_values_under_a_few_ticks(values):
    scale = linear_scale(min(values), max(values))
    assert all(-1e-6 <= share <= 1 + 1e-6 for share in scale.share(np.array(values)))
    assert 2 <= len(set(scale.ticks)) == len(scale.ticks) <= 8


@pytest.mark.parametrize("count", [20, 401, 5000])
def test_smoothing_does_not_lag(count):
    smoothed = Series(np.arange(count, dtype=float), np.arange(count, dtype=float)).smoothed()
    middle = len(smoothed) // 2
    assert smoothed.values[middle] == pytest.approx(smoothed.steps[middle])


@pytest.mark.slow
def test_drawing_needs_no_torch(tmp_path):
    code = "import sys, tunefork._runs.report as r; r.write_report(sys.argv[1:]); assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code, make_run(tmp_path, [step(1)])], check=True)


@pytest.fixture
def hostile_report(tmp_path):
    run = make_run(
        tmp_path / "run",
        [step(1, **{HOSTILE: 1.0}, phases={HOSTILE: 0.1})],
        {"data": HOSTILE},
        [{"step": 1, "prompt": HOSTILE, "completion": f"said {HOSTILE}"}],
        status="failed",
        error=f"failed {HOSTILE}",
    )
    return write_report([run])


def assert_text_stayed_text(page):
    assert {f"said {SPELLED_OUT}", f"failed {SPELLED_OUT}", SPELLED_OUT} <= set(page.texts)
    assert SPELLED_OUT in page.charts
    assert not [tag for tag, attrs in page.elements if tag in ("script", "img") or {"src", "href"} & set(attrs)]
    assert page.header("Content-Security-Policy").startswith("default-src 'none'")


def test_users_text_stays_text(hostile_report):
    assert_text_stayed_text(Page(hostile_report.read_text(encoding="utf-8")))


@pytest.mark.slow
def test_users_text_stays_text_in_a_browser(hostile_report, tmp_path):
    assert_text_stayed_text(Page(dom_of(hostile_report.as_uri(), tmp_path)))


def test_minus_the_reward_is_not_drawn_as_a_loss(tmp_path):
    run = make_run(tmp_path, [step(1), step(1, split="eval", loss=-0.5, reward=0.5)])
    assert len(_losses(read_runs([run]))) == 1
    assert "Held-out reward" in write_report([run]).read_text()
