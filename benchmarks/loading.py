"""Private memory of runs on a CPU, beside the model's size: QLoRA, a full fine-tune under FSDP, and exports.

python -m benchmarks.loading [qlora] [fsdp] [export] [export-experts] [gguf] [--shape NAME]

Private memory is Linux's RssAnon, read every few milliseconds. It leaves out mapped files, which the system can drop.
That of loading a model of under 1 MB is subtracted, which removes Python and the libraries.
"""

import argparse
import json
import re
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

from benchmarks.children.random_model import save_random_model
from benchmarks.records import generated_records

_SMALL = "smollm2-narrow"
# The model, the flags and the ranks.
_RUNS = {
    "qlora": ("llama-0.75b", "--quantize nf4 --precision bf16", 1),
    "fsdp": ("smollm2-135m", "--adapter none --precision fp32 --parallel fsdp --save-every 1", 4),
}
# The model whose LoRA is exported, and the flags.
_EXPORTS = {
    "export": ("llama-0.75b", "--dtype bf16"),
    "export-experts": ("qwen3-moe-150m", "--dtype bf16"),
    "gguf": ("llama-0.75b", "--format gguf --quantize f16"),
}
# What a run says when its model is in place, and after its first step. Saving follows.
_MARKS = {"loading": "adapter: ", "the first step": "step 1/"}


def _private_bytes(pid: int) -> int:
    found = re.search(r"RssAnon:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())
    return int(found[1]) * 1024 if found else 0


def _peaks(model: Path, data: Path, flags: str, ranks: int) -> dict[str, list[int]]:
    """Each rank's, in the order of their starts, up to the end of each phase."""
    log, peaks, by_phase = model / "log", dict[int, int](), {}
    words = f"sft --device cpu --steps 2 --batch-size 4 --train-tokens none --overwrite --nproc {ranks} {flags}".split()
    with log.open("w") as output:
        command = [sys.executable, "-m", "tunefork", *words, "--model", model, "--data", data, "--out", f"{model}-run"]
        run = psutil.Popen(command, stdout=output, stderr=output)
    while run.poll() is None:
        with suppress(psutil.NoSuchProcess, FileNotFoundError, ProcessLookupError):  # It has just ended.
            for process in (run, *run.children(recursive=True)):
                peaks[process.pid] = max(peaks.get(process.pid, 0), _private_bytes(process.pid))
        said = log.read_text()
        by_phase |= {phase: peaks.copy() for phase, mark in _MARKS.items() if mark not in said}
        time.sleep(0.005)
    if run.returncode:
        sys.exit(log.read_text())
    pids = sorted(sorted(peaks, key=peaks.__getitem__)[-ranks:])
    return {phase: [each[pid] for pid in pids] for phase, each in (by_phase | {"the run, with saving": peaks}).items()}


def _export_peak(model: Path, flags: str) -> int:
    """Of tunefork's own process, with its checks. llama.cpp's server is another."""
    words = f"export --device cpu --overwrite {flags}".split()
    log, peak = model / "log", 0
    with log.open("w") as output:
        command = [sys.executable, "-m", "tunefork", *words, f"{model}-run", "--out", f"{model}-export"]
        run = psutil.Popen(command, stdout=output, stderr=output)
    while run.poll() is None:
        peak = max(peak, _private_bytes(run.pid))
        time.sleep(0.005)
    if run.returncode:
        sys.exit(log.read_text())
    return peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=[*_RUNS, *_EXPORTS])
    parser.add_argument("--shape", help="in place of each one's own model")
    asked = parser.parse_args()
    shapes = {name: asked.shape or (_RUNS | _EXPORTS)[name][0] for name in asked.names}
    with tempfile.TemporaryDirectory() as folder:
        data = Path(folder, "records.jsonl")
        data.write_text("\n".join(map(json.dumps, generated_records({"prompt": 4, "completion": 4}, 8))))
        for shape in {_SMALL, *shapes.values()}:
            save_random_model(shape, data, Path(folder, shape))
        [floor] = _peaks(Path(folder, _SMALL), data, "", 1)["loading"]
        for name, shape in shapes.items():
            model = Path(folder, shape)
            size = sum(file.stat().st_size for file in model.glob("*.safetensors"))
            print(f"{name}, on {size / 1e9:.2f} GB in bf16. GB above {floor / 1e9:.2f}, for each rank:")
            if name in _EXPORTS:
                _peaks(model, data, "--precision bf16", 1)
                peaks = {"the export": [_export_peak(model, _EXPORTS[name][1])]}
            else:
                peaks = _peaks(model, data, *_RUNS[name][1:])
            for phase, by_rank in peaks.items():
                print(f"  to the end of {phase}:", *(f"{(each - floor) / 1e9:.2f}" for each in by_rank), flush=True)


if __name__ == "__main__":
    main()
