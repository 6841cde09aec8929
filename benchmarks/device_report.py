"""One Markdown file on this machine's device: the doctor's verdict, each kernel's check and time, and speed beside TRL.

It downloads nothing. The models are random, of the shapes of Qwen3-0.6B and Llama-3.1-8B, or of smaller ones where
those do not fit or would take too long. SFT goes first on each, and then DPO and GRPO for as long as there is time.
"""

import argparse
import json
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil

from benchmarks import process, report
from benchmarks.contest import matmul_rate, search_trl
from benchmarks.methods import FOR_A_RANDOM_MODEL, METHODS
from benchmarks.process import BenchmarkError, PastDeadlineError, run_module
from benchmarks.records import generated_records
from benchmarks.search import fastest
from benchmarks.shapes import PREFIX, rough_weights
from benchmarks.trial import Trial
from benchmarks.workload import Workload

_WANTED = "qwen3-0.6b", "llama3.1-8b"
_LARGEST_FIRST = ["llama3.1-8b", "llama3.2-3b", "llama3.2-1b", "qwen3-0.6b", "smollm2-135m", "llama-4m"]
_KNOWN_TO_TRL = "cpu", "cuda", "xpu", "npu", "mps"
_STEPS = 3
# Of an SFT step's products, at the share of the device's best rate that a step reaches.
_LONGEST_STEP_SECONDS = 2
# That share on a CPU, where bf16 has AMX at worst. An accelerator's has not been measured, and counts as all.
_SHARE_OF_A_CPUS_RATE = {"fp32": 0.5, "bf16": 0.15, "fp16": 0.15}
# The weights' share of the device's memory, and of the host's, which holds them while they load.
_LARGEST_SHARE = 0.5, 0.7
_SECONDS_TO_CLEAN_UP = 10


def shapes_for(device: dict[str, Any], flops_per_second: float, precision: str, length: int) -> list[str]:
    rate = flops_per_second * (_SHARE_OF_A_CPUS_RATE[precision] if device["type"] == "cpu" else 1)

    def fits(name: str) -> bool:
        weights, memories = rough_weights(name), (device["memory_bytes"] or 0, psutil.virtual_memory().available)
        room = min(share * each for share, each in zip(_LARGEST_SHARE, memories, strict=True) if each)
        seconds = 4 * weights * METHODS["sft"].batch_size * length / rate
        return weights * (4 if precision == "fp32" else 2) <= room and seconds <= _LONGEST_STEP_SECONDS

    ladders = (_LARGEST_FIRST[_LARGEST_FIRST.index(name) :] for name in _WANTED)
    return list(dict.fromkeys(next(filter(fits, ladder), ladder[-1]) for ladder in ladders))


def _sections(args: argparse.Namespace, folder: Path, problems: list[str]) -> Iterator[str]:
    threads = psutil.cpu_count(logical=False)
    child = run_module("tunefork", "doctor", "--device", args.device, "--json", threads=threads)
    doctor = json.loads((child if child.stdout else child.checked("tunefork doctor")).stdout)
    device = doctor["device"]
    yield report.facts(report.machine(device, threads) | {"Driver": doctor["driver"] or "none"})
    yield _doctor_section(doctor)
    if not doctor["ok"]:
        problems.append(f"The doctor's verdict is {doctor['verdict']}.")
    precision = doctor["kernels"]["precision"] if doctor["kernels"] else "fp32"
    if device["type"] not in _KNOWN_TO_TRL and precision != "fp32":
        yield f"TRL refuses {precision} on this kind of device, so both sides train in fp32."
        precision = "fp32"
    rate = matmul_rate(device["type"], precision, threads)
    yield f"The best product in {precision} runs at {rate['flops_per_second'] / 1e9:,.0f} GFLOP/s ({rate['how']})."

    shapes, prepared = shapes_for(device, rate["flops_per_second"], precision, args.length), {}
    # By the shape, but with every SFT first.
    contests = sorted(((shape, name) for shape in shapes for name in args.methods), key=lambda each: each[1] != "sft")
    for number, (shape, name) in enumerate(contests):
        method = METHODS[name]
        records = generated_records(method.generated(args.length), _STEPS * method.batch_size)
        cut = [] if method.samples else ["--max-length", str(args.length)]
        yield f"## {name} on {shape}"
        try:
            if shape in prepared:
                work = prepared[shape].with_method(name, cut, records)
            else:
                (folder / shape).mkdir(exist_ok=True)
                work = Workload(
                    folder / shape,
                    name,
                    PREFIX + shape,
                    cut,
                    "lora",
                    precision,
                    args.device,
                    threads,
                    kernels=args.kernels or ("auto" if device["type"] == "cpu" else "fastest"),
                )
                work = prepared[shape] = work.prepared(records)
            yield from _contest(work)
        except PastDeadlineError:
            left = ", ".join(f"{name} on {shape}" for shape, name in contests[number:])
            yield f"The time was up before these had ended: {left}. Give more with MINUTES or --minutes."
            return
        except BenchmarkError as error:
            problems.append(f"{name} on {shape} failed.")
            yield f"It failed:\n\n```\n{str(error)[-2000:]}\n```"


def _doctor_section(doctor: dict[str, Any]) -> str:
    statuses = [probe["status"] for probe in doctor["probes"]]
    counts = ", ".join(f"{statuses.count(each)} {each}" for each in ("passed", "failed", "skipped"))
    failed = {
        f"{each['name']} in {each['precision']}": each["detail"]
        for each in doctor["probes"]
        if each["status"] == "failed"
    }
    lacking = {f"No {name}": each["reason"] for name, each in doctor["capabilities"].items() if each["reason"]}
    return f"## Doctor\n\nThe verdict is **{doctor['verdict']}**: {counts}.\n\n{report.facts(failed | lacking)}"


def _contest(work: Workload) -> Iterator[str]:
    ours, choices = work.run_tunefork(), work.choices()
    if work.method.samples:
        yield f"The decoder: {choices['shared_decoding']['reason']}."
    elif work.method_name == "sft":
        yield "A kernel with a time has agreed with its formula in fp32.\n\n" + report.kernel_list(choices)
    utilisation = ours.steps[-1]["utilisation"]
    yield f"tunefork took {ours.seconds:.2f} s for {_STEPS} steps, the last at {utilisation:.0%} utilisation."
    tried = search_trl(work, ours)
    yield report.table(["TRL's settings", "Seconds", "Outcome"], report.search_rows(tried))
    if not (best := fastest(tried)):
        raise BenchmarkError("On none of these settings did TRL run to its end and do tunefork's work.")
    speed = (ours.trained_tokens / ours.seconds) / (tried[best].trained_tokens / tried[best].seconds)
    # TRL reports none on a CPU, where its candidates share one process.
    memory = f", in {_peak(ours) / _peak(tried[best]):.2f} of its memory" if _peak(tried[best]) else ""
    yield f"tunefork has **{speed:.2f}x** the speed of TRL's best{memory}."


def _peak(trial: Trial) -> int:
    return max(step.get("peak_memory_bytes") or 0 for step in trial.steps)


def main(words: list[str]) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.device_report", description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("device-report.md"), help="default: %(default)s")
    parser.add_argument("--device", default="auto", help="default: %(default)s")
    parser.add_argument("--minutes", type=float, default=8, help="it ends within these (default: %(default)s)")
    parser.add_argument("--kernels", help="as in tunefork (default: auto on a CPU, and fastest elsewhere)")
    parser.add_argument("--length", type=int, default=512, help="tokens in a sequence (default: %(default)s)")
    parser.add_argument(
        "--methods", choices=FOR_A_RANDOM_MODEL, nargs="+", default=FOR_A_RANDOM_MODEL, help="default: all"
    )
    args = parser.parse_args(words)
    process.deadline = time.monotonic() + 60 * args.minutes - _SECONDS_TO_CLEAN_UP
    problems: list[str] = []
    with args.out.open("w") as file, tempfile.TemporaryDirectory() as folder:
        file.write("# Device report\n")
        try:
            for section in _sections(args, Path(folder), problems):
                print(f"\n{section}", file=file, flush=True)
                print(f"{section}\n", file=sys.stderr)
        except BenchmarkError as error:
            problems.append(f"The report ends here: {error}")
            print(f"\n{problems[-1]}", file=file)
    print(args.out)
    if problems:
        sys.exit(" ".join(problems))


if __name__ == "__main__":
    main(sys.argv[1:])
