"""A benchmark's results as Markdown, which also reads well in a terminal."""

import platform
from collections.abc import Iterable, Mapping, Sequence
from importlib.metadata import version
from statistics import median
from typing import Any

import psutil

from benchmarks.contest import TRL_BEST, TRL_DEFAULTS, TUNEFORK, Contest
from benchmarks.flops import FORMULA
from benchmarks.search import Tried, fastest
from benchmarks.trial import ROLLOUT_MARGIN, Trial

_LIBRARIES = ("tunefork", "trl", "torch", "transformers", "peft")


def machine(device: Mapping[str, Any], threads: int) -> dict[str, str]:
    memory = psutil.virtual_memory().total / 1e9
    return {
        "Device": f"{device['name']} ({device['type']}), {threads} threads",
        "Host": f"{platform.system()} {platform.machine()}, {psutil.cpu_count()} CPUs, {memory:.0f} GB",
        "Libraries": ", ".join([f"Python {platform.python_version()}", *(f"{n} {version(n)}" for n in _LIBRARIES)]),
    }


def facts(named: Mapping[str, object]) -> str:
    return "\n".join(f"- {name}: {value}" for name, value in named.items())


def kernel_list(choices: Mapping[str, Any]) -> str:
    kernels = {name: choice for name, choice in choices.items() if name.endswith("_kernel")}
    return facts({name: f"**{choice['value']}** ({choice['reason']})" for name, choice in kernels.items()})


def search_table(tried: Tried) -> str:
    return table(["TRL's settings", "First step, s", "Outcome"], search_rows(tried))


def search_rows(tried: Tried) -> list[list[str]]:
    best = fastest(tried)
    return [
        [
            str(settings),
            "" if trial.failure else f"{trial.seconds:.2f}",
            trial.problem or ("chosen" if settings == best else ""),
        ]
        for settings, trial in tried.items()
    ]


def timing_table(contest: Contest, tokens: int | None) -> str:
    """Without a number of `tokens` that all runs share, each run is measured by its own completion tokens."""

    def rates(trials: Iterable[Trial]) -> list[float]:
        return [(tokens or trial.trained_tokens) / trial.seconds for trial in trials]

    ours = contest.trials[TUNEFORK]
    header = ["Trainer", "Training, s", "Tokens", "Tokens/s", "To first step, s", "Process, s", "Peak memory, GB"]
    header += ["Our speed", "Our whole command", "Our memory"]
    rows = []
    for name, trials in contest.trials.items():
        if problem := next((trial.problem for trial in trials if trial.problem), None):
            rows.append([name, problem, *[""] * (len(header) - 2)])
            continue
        figures = [
            _spread(_seconds(trials)),
            str(tokens or _spread([trial.trained_tokens for trial in trials], ".0f")),
            f"{median(rates(trials)):.1f}",
            _spread([trial.start_seconds for trial in trials], ".1f"),
            _spread([trial.process_seconds for trial in trials], ".1f"),
            _spread(_gigabytes(trials)),
        ]
        ratios = [
            _ratio(rates(ours), rates(trials)),
            _ratio(*([trial.process_seconds for trial in side] for side in (trials, ours))),
            _ratio(_gigabytes(ours), _gigabytes(trials)),
        ]
        rows.append([name, *figures, *([""] * len(ratios) if name == TUNEFORK else ratios)])
    note = f"Median (least-most) of {len(ours)}. The spread of a ratio is over the rounds."
    if not tokens:
        note += f" Tokens are those of the completions, and may differ by {ROLLOUT_MARGIN:.0%}; speed is by the token."
    if _defaults_won(contest):
        note += " TRL's defaults beat its best settings, so those are not its best: search again on a quiet machine."
    return f"{table(header, rows)}\n\n{note}"


def _defaults_won(contest: Contest) -> bool:
    best, defaults = (contest.trials.get(name, []) for name in (TRL_BEST, TRL_DEFAULTS))
    if not best or not defaults or any(trial.problem for trial in best + defaults):
        return False
    return median(_seconds(defaults)) < median(_seconds(best))


def loss_table(contest: Contest) -> str:
    """The first round's losses. Those of every round are checked."""
    first = {name: trials[0] for name, trials in contest.trials.items() if not trials[0].failure}
    steps = zip(*(trial.steps for trial in first.values()), strict=False)
    rows = [
        [str(lines[0]["step"]), *(f"{line['loss']:.6f} ({line['trained_tokens']})" for line in lines)]
        for lines in steps
    ]
    return table(["Step", *(f"{name}: loss (trained tokens)" for name in first)], rows)


def step_table(contest: Contest) -> str:
    """Tells a slow first step from a slow trainer."""
    whole = {name: trials for name, trials in contest.trials.items() if not any(trial.failure for trial in trials)}
    columns = [
        map(_spread, zip(*(trial.each("seconds") for trial in trials), strict=False)) for trials in whole.values()
    ]
    rows = [[str(step), *cells] for step, cells in enumerate(zip(*columns, strict=False), 1)]
    return table(["Step", *(f"{name}, s" for name in whole)], rows)


def calls_table(counts: Mapping[str, tuple[Sequence[int], Sequence[int]]]) -> str:
    """`counts` has each method's calls and synchronisations, of tunefork and of TRL."""
    rows = [
        [method, *(f"{count:,}" for pair in zip(ours, theirs, strict=True) for count in pair)]
        for method, (ours, theirs) in counts.items()
    ]
    kinds = ("calls", "synchronisations")
    return table(["Method", *(f"{name}: {kind}" for kind in kinds for name in (TUNEFORK, "TRL"))], rows)


def matmul_share(contest: Contest, flops: int) -> str:
    best = max(contest.matmul_rates, key=lambda rate: rate["flops_per_second"])
    rates = [flops / seconds for seconds in _seconds(contest.trials[TUNEFORK])]
    shares = [100 * rate / best["flops_per_second"] for rate in rates]
    return facts(
        {
            "Useful work": f"{flops / 1e9:.1f} GFLOP = {FORMULA}",
            "Best measured matmul rate": f"{best['flops_per_second'] / 1e9:.0f} GFLOP/s ({best['how']})",
            "tunefork": f"{median(rates) / 1e9:.0f} GFLOP/s, {_spread(shares, '.0f')} percent of that rate",
        }
    )


def _seconds(trials: Iterable[Trial]) -> list[float]:
    return [trial.seconds for trial in trials]


def _gigabytes(trials: Iterable[Trial]) -> list[float]:
    return [trial.peak_memory_bytes / 1e9 for trial in trials if trial.peak_memory_bytes]


def _spread(values: Sequence[float], style: str = ".2f") -> str:
    return f"{median(values):{style}}{_extremes(values, style)}" if values else ""


def _ratio(above: Sequence[float], below: Sequence[float]) -> str:
    if not above or not below or not all(below):
        return ""
    rounds = [top / bottom for top, bottom in zip(above, below, strict=True)]
    return f"{median(above) / median(below):.2f}x{_extremes(rounds, '.2f')}"


def _extremes(values: Sequence[float], style: str) -> str:
    return f" ({min(values):{style}}-{max(values):{style}})" if len(values) > 1 else ""


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    lines = [header, ["-" * width for width in widths], *rows]
    return "\n".join("| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in lines)
