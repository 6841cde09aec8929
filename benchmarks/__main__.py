"""A training method with tunefork and with TRL, side by side.

Both take the same steps, with the tokens that `tunefork preview` shows, from the same first weights. Each run is a
process of its own, and the sides alternate. TRL runs on its defaults (but for the precision) and on the fastest
settings that a search finds, with the allocator tuned as tunefork tunes its own.
If the two did not do the same work, the exit status is 1:

  sft   24 records, 8 a step. The losses must agree step by step.
  dpo   24 pairs, 8 a step, the sigmoid loss. The losses must agree step by step.
  grpo  8 prompts, 4 a step, 8 completions of up to 64 tokens for each. Each side draws its own, so their tokens must
        agree in number within 15 percent, and speed is compared for each completion token.
  tools    As grpo, in episodes of up to 3 turns and 128 tokens with the tool of examples/calculator.py. It needs a
           --model that calls the tool, and the --data for it: both come from that example.
  distill  As sft, with the forward KL from a --teacher as the loss.

With --questions and a vision-language --model, each record has an image, and the tower is frozen on both sides.

Training time is the sum of the steps' wall times, with sampling and reference passes, and without loading, tokenising
or saving. Peak memory is the process's resident set on a CPU, and the allocator's peak on an accelerator.
"""

import argparse
import json
import sys
import tempfile
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from benchmarks import report
from benchmarks.arguments import data_flags, read_arguments
from benchmarks.contest import TRL_BEST, TRL_DEFAULTS, TUNEFORK, alternate, search_trl
from benchmarks.process import BenchmarkError
from benchmarks.records import first_records, generated_records, image_records
from benchmarks.search import fastest
from benchmarks.trl_settings import TrlSettings
from benchmarks.workload import Workload

# The words of a reply about an image.
_SHORT = 32


def _workload(args: argparse.Namespace, folder: Path) -> Workload:
    flags = data_flags(args)
    work = Workload(folder, args.method, args.model, flags, args.adapter, args.precision, args.device, args.threads)
    work = replace(work, tunes_trl_allocator=not args.untuned_allocator, kernels=args.kernels, teacher=args.teacher)
    if args.data:
        return work.prepared(first_records(args.data, args.rows))
    if args.questions:
        return work.prepared(image_records(work.method.generated(_SHORT), args.rows, args.questions, folder))
    return work.prepared(generated_records(work.method.generated(args.length), args.rows))


def _setting(args: argparse.Namespace, work: Workload) -> dict[str, str]:
    lengths, source = work.lengths(), f"records of {args.data.name}" if args.data else "generated records"
    return {
        "Model": f"{args.model}, {args.method}, adapter {args.adapter}, {args.precision}",
        "Data": f"{args.rows} {source}, {sum(lengths)} tokens, the longest sequence {max(lengths)}, "
        f"{work.method.batch_size} records a step",
        **report.machine(work.hardware(), work.threads),
        "TRL's environment": " ".join(map("=".join, work.trl_variables.items())) or "as it is here",
    }


def _peers(args: argparse.Namespace, work: Workload, results: dict[str, Any]) -> dict[str, TrlSettings | None]:
    best = args.trl_best
    if not best:
        tried = search_trl(work)
        _show(report.search_table(tried))
        results["search"] = {str(settings): asdict(trial) for settings, trial in tried.items()}
        best = fastest(tried)
    if not best:
        raise BenchmarkError("On none of these settings did TRL run to its end and do tunefork's work.")
    results["best"] = str(best)
    _show(f"TRL's best: {best} ({'as given' if args.trl_best else 'found by the search'})")
    return {TRL_BEST: best} | ({} if args.no_defaults else {TRL_DEFAULTS: None})


def _benchmark(args: argparse.Namespace, work: Workload, results: dict[str, Any]) -> None:
    results |= {"setting": _setting(args, work), "tokens": sum(work.lengths())}
    _show(report.facts(results["setting"]))
    peers = {} if args.no_trl else _peers(args, work, results)
    if args.search_only:
        return
    has_flop_count = args.method == "sft" and not work.has_images
    contest = alternate(work, peers, args.repeats, with_matmul_rates=has_flop_count)
    results |= asdict(contest)
    _show(report.kernel_list(work.choices()))
    tokens = None if work.method.samples else results["tokens"]
    _show(report.timing_table(contest, tokens), report.step_table(contest), report.loss_table(contest))
    if has_flop_count:
        results["useful_flops"] = work.useful_flops(contest.trials[TUNEFORK][0])
        _show(report.matmul_share(contest, results["useful_flops"]))
    if not contest.sound:
        raise BenchmarkError("The runs did not all do the same work, so their times cannot be compared.")


def _show(*sections: str) -> None:
    print(*sections, sep="\n\n", end="\n\n", flush=True)


def main(words: list[str]) -> None:
    args = read_arguments(words, __doc__)
    results: dict[str, Any] = {}
    try:
        with tempfile.TemporaryDirectory() as folder:
            _benchmark(args, _workload(args, Path(folder)), results)
    except BenchmarkError as error:
        sys.exit(str(error))
    finally:
        if args.json and results:
            args.json.parent.mkdir(parents=True, exist_ok=True)
            args.json.write_text(json.dumps(results, indent=2) + "\n")


if __name__ == "__main__":
    main(sys.argv[1:])
