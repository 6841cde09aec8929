"""One pass of supervised fine-tuning over some records, as tunefork and as TRL run it."""

import json
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Self

from benchmarks.flops import ModelShape, keys_in_sight, useful_flops
from benchmarks.process import BenchmarkError, Child, run_module
from benchmarks.search import BATCH_SIZE, TrlSettings
from benchmarks.trial import Trial


@dataclass(frozen=True)
class SftWorkload:
    folder: Path
    """Holds the records, their tokens, the first weights and the latest runs."""
    model: str
    data_flags: list[str]
    adapter: str
    lr: float
    precision: str
    device: str
    threads: int
    device_type: str = ""
    """torch's name for the device, known after `prepared`."""

    @property
    def first_run(self) -> Path:
        return self.folder / "first"

    @property
    def first_adapter(self) -> Path | None:
        return None if self.adapter == "none" else self.first_run / "model"

    def prepared(self, data: Path, rows: int) -> Self:
        """Have tunefork tokenise the first `rows` records, and write the weights that its runs start from."""
        records = _first_records(data, rows)
        (self.folder / "records.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
        (self.folder / "tokens.jsonl").write_text(self._tunefork("preview", "--json").stdout)
        if [sequence["row"] for step in self.steps() for sequence in step] != list(range(rows)):
            raise BenchmarkError("TRL can take the same steps only if each record gives exactly one sequence.")
        self._train(self.first_run, "--lr", 0, "--steps", 1, "--batch-size", 1)
        return replace(self, device_type=self.hardware()["type"])

    def hardware(self) -> dict[str, Any]:
        return json.loads((self.first_run / "run.json").read_text())["device"]

    def steps(self) -> list[list[dict[str, Any]]]:
        sequences = [json.loads(line) for line in (self.folder / "tokens.jsonl").read_text().splitlines()]
        return [sequences[start : start + BATCH_SIZE] for start in range(0, len(sequences), BATCH_SIZE)]

    def tokens(self) -> int:
        return sum(len(sequence["ids"]) for step in self.steps() for sequence in step)

    def run_tunefork(self) -> Trial:
        out = self.folder / "tunefork"
        child = self._train(out, "--lr", self.lr, "--epochs", 1, "--batch-size", BATCH_SIZE)
        return Trial.read(child, out / "metrics.jsonl", self.device_type)

    def run_trl(self, settings: TrlSettings | None, time_limit: float | None = None) -> Trial:
        metrics = self.folder / "trl.jsonl"
        job = {"work": self, "settings": settings, "metrics": metrics, "time_limit": time_limit}
        text = json.dumps(job, default=lambda value: str(value) if isinstance(value, Path) else asdict(value))
        child = run_module("benchmarks.children.trl_sft", text, threads=self.threads)
        return Trial.read(child, metrics, self.device_type)

    def useful_flops(self, trial: Trial) -> int:
        child = run_module("benchmarks.children.model_shape", *filter(None, [self.model, self.first_adapter]))
        shape = ModelShape(**json.loads(child.checked("Reading the model's shape").stdout))
        keys = [count for step in self.steps() for count in keys_in_sight(map(_before_last_target, step))]
        return useful_flops(shape, sum(trial.each("computed_tokens")), sum(trial.each("trained_tokens")), keys)

    def _train(self, out: Path, *flags: object) -> Child:
        hardware = ["--device", self.device, "--precision", self.precision]
        learning = ["--adapter", self.adapter, "--no-shuffle", "--schedule", "constant", "--warmup", 0]
        return self._tunefork("sft", "--out", out, "--overwrite", *hardware, *learning, *flags)

    def _tunefork(self, command: str, *flags: object) -> Child:
        data = ["--model", self.model, "--data", self.folder / "records.jsonl", *self.data_flags]
        return run_module("tunefork", command, *data, *flags, threads=self.threads).checked(f"tunefork {command}")


def _before_last_target(sequence: dict[str, Any]) -> list[int]:
    return sequence["ids"][: max(index for index, is_target in enumerate(sequence["trained"]) if is_target)]


def _first_records(data: Path, rows: int) -> list[Any]:
    try:
        text = data.read_text(encoding="utf-8-sig").strip()
        lines = [line for line in text.split("\n") if line.strip()][:rows]
        records = json.loads(text) if text.startswith("[") else [json.loads(line) for line in lines]
    except (OSError, ValueError) as error:
        raise BenchmarkError(f"Cannot read {data} as JSON or JSON Lines: {error}") from None
    if len(records) < rows:
        raise BenchmarkError(f"{data} has {len(records)} records; ask for no more with --rows.")
    return records[:rows]
