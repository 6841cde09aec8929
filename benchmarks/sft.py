"""Supervised fine-tuning with tunefork and with TRL's SFTTrainer, side by side.

Both take the same steps of 8 records, with the tokens that `tunefork preview` shows, from the same first weights, so
their losses must agree step by step; if not, the exit status is 1. Each run is a process of its own, and the sides
alternate. TRL runs on its defaults (but for the precision) and on the fastest settings that a search finds.

Training time is the sum of the steps' wall times, without loading, tokenising or saving. Peak memory is the
process's resident set on a CPU, and the allocator's peak on an accelerator.
"""

import argparse
import json
import sys
import tempfile
from dataclasses import asdict
from pathlib import Path

import psutil

from benchmarks import report
from benchmarks.contest import TRL_BEST, TRL_DEFAULTS, TUNEFORK, alternate, search_trl
from benchmarks.process import BenchmarkError
from benchmarks.search import BATCH_SIZE, TrlSettings, fastest
from benchmarks.sft_workload import SftWorkload
from benchmarks.trial import LOSS_TOLERANCE

_LEARNING_RATES = {"lora": 2e-4, "none": 2e-5}
_DATA_OPTIONS = ("--columns", "--chat-template", "--max-length")


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError("expected a whole number above 0")
    return int(text)


def _trl_settings(text: str) -> TrlSettings:
    try:
        return TrlSettings.parse(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(error) from None


def _device(text: str) -> str:
    if ":" in text:
        raise argparse.ArgumentTypeError("TRL takes no index; hide the other devices with your vendor's variable")
    return text


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.sft", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--data", type=Path, required=True, help="a JSON or JSON Lines file")
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="default: %(default)s")
    add("--rows", type=_positive, default=24, help="records to take from the top of the file (default: %(default)s)")
    add("--repeats", type=_positive, default=3, help="default: %(default)s")
    add("--adapter", choices=_LEARNING_RATES, default="lora", help="default: %(default)s")
    add("--precision", choices=LOSS_TOLERANCE, default="fp32", help="default: %(default)s")
    add("--device", type=_device, default="auto", help="default: %(default)s")
    add("--threads", type=_positive, default=psutil.cpu_count(logical=False), help="default: one for each core")
    add(
        "--trl-best", type=_trl_settings, help="skip the search, as in micro-batch=2,checkpointing,grouped,padding-free"
    )
    add("--no-defaults", action="store_true", help="leave out TRL on its defaults")
    add("--json", type=Path, help="also write every measurement to this file")
    for option in _DATA_OPTIONS:
        add(option, dest=option, metavar="VALUE", help="as in tunefork sft")
    return parser.parse_args()


def _workload(args: argparse.Namespace, folder: Path) -> SftWorkload:
    data_flags = [word for option in _DATA_OPTIONS if vars(args)[option] for word in (option, vars(args)[option])]
    lr = _LEARNING_RATES[args.adapter]
    work = SftWorkload(folder, args.model, data_flags, args.adapter, lr, args.precision, args.device, args.threads)
    return work.prepared(args.data, args.rows)


def _benchmark(args: argparse.Namespace, work: SftWorkload) -> None:
    tokens = work.tokens()
    setting = {
        "Model": f"{args.model}, adapter {args.adapter}, {args.precision}",
        "Data": f"{args.rows} records of {args.data.name}, {tokens} tokens, {BATCH_SIZE} records a step",
        **report.machine(work.hardware(), work.threads),
    }
    _show(report.facts(setting))

    tried = {} if args.trl_best else search_trl(work)
    if tried:
        _show(report.search_table(tried))
    best = args.trl_best or fastest(tried)
    if not best:
        raise BenchmarkError("On none of these settings did TRL run to its end with tunefork's losses.")

    contest = alternate(work, {TRL_BEST: best} | ({} if args.no_defaults else {TRL_DEFAULTS: None}), args.repeats)
    flops = work.useful_flops(contest.trials[TUNEFORK][0])
    _show(f"TRL's best: {best} ({'found by the search' if tried else 'as given'})")
    _show(report.timing_table(contest, tokens), report.loss_table(contest), report.matmul_share(contest, flops))
    if args.json:
        searched = {str(settings): asdict(trial) for settings, trial in tried.items()}
        results = {"setting": setting, "tokens": tokens, "useful_flops": flops, "search": searched, "best": str(best)}
        args.json.parent.mkdir(parents=True, exist_ok=True)
        args.json.write_text(json.dumps(results | asdict(contest), indent=2) + "\n")
    if not contest.sound:
        raise BenchmarkError("The runs did not all do the same work, so their times cannot be compared.")


def _show(*sections: str) -> None:
    print(*sections, sep="\n\n", end="\n\n", flush=True)


def main() -> None:
    args = _arguments()
    with tempfile.TemporaryDirectory() as folder:
        try:
            _benchmark(args, _workload(args, Path(folder)))
        except BenchmarkError as error:
            sys.exit(str(error))


if __name__ == "__main__":
    main()
