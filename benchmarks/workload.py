"""One pass of a training method over some records, as tunefork and as TRL run it."""

import json
from dataclasses import asdict, dataclass, replace
from itertools import groupby
from pathlib import Path
from typing import Any, Self

from benchmarks import shapes
from benchmarks.flops import ModelShape, keys_in_sight, useful_flops
from benchmarks.methods import METHODS, TOOLS, Method
from benchmarks.process import BenchmarkError, Child, run_module
from benchmarks.trial import Trial, loss_disagreement, rollout_disagreement
from benchmarks.trl_settings import TrlSettings

_LEARNING_RATES = {"lora": 2e-4, "none": 2e-5}
# On a CPU, tunefork tells glibc to keep freed memory, and oneDNN to keep few plans. These do so for another program.
AS_TUNEFORK_ON_A_CPU = {
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(2**62),
    "ONEDNN_PRIMITIVE_CACHE_CAPACITY": "128",
    "LRU_CACHE_CAPACITY": "128",
}
SIMULATOR = "sim"
# accelerate must be told of the simulator, and the `kernels` package knows no such device.
TRL_ON_THE_SIMULATOR = {"ACCELERATE_TORCH_DEVICE": f"{SIMULATOR}:0", "USE_HUB_KERNELS": "NO"}

# A record's sequences, as `tunefork preview --json` gives them.
Row = list[dict[str, Any]]


@dataclass(frozen=True)
class Workload:
    folder: Path
    """Holds the records, their tokens, the first weights and the latest runs."""
    method_name: str
    model: str
    data_flags: list[str]
    adapter: str
    precision: str
    device: str
    threads: int
    device_type: str = ""
    """torch's name for the device, known after `prepared`."""
    most_steps: int | None = None
    tunes_trl_allocator: bool = True
    kernels: str = "auto"
    teacher: str = ""

    @property
    def method(self) -> Method:
        return METHODS[self.method_name]

    @property
    def command(self) -> list[Any]:
        """tunefork's, with the flags that `preview` needs too."""
        return ["grpo", "--tools", TOOLS] if self.method.has_tools else [self.method_name]

    @property
    def lr(self) -> float:
        return _LEARNING_RATES[self.adapter]

    @property
    def first_run(self) -> Path:
        return self.folder / "first"

    @property
    def first_adapter(self) -> Path | None:
        return None if self.adapter == "none" else self.first_run / "model"

    @property
    def records(self) -> Path:
        return self.folder / "records.jsonl"

    @property
    def trl_metrics(self) -> Path:
        return self.folder / "trl.jsonl"

    @property
    def trl_variables(self) -> dict[str, str]:
        """What TRL's environment needs, to have each setting that tunefork gives itself."""
        if self.device_type == SIMULATOR:
            return TRL_ON_THE_SIMULATOR
        if self.device_type == "cuda":
            from tunefork._devices.detection import vendor_of
            from tunefork._devices.nvidia import Nvidia, allocator_settings

            return allocator_settings() if vendor_of("cuda") is Nvidia else {}
        return AS_TUNEFORK_ON_A_CPU if self.tunes_trl_allocator and self.device_type == "cpu" else {}

    def to_json(self) -> str:
        return json.dumps(asdict(self), default=str)

    @classmethod
    def from_json(cls, text: str) -> Self:
        fields = json.loads(text)
        return cls(**fields | {"folder": Path(fields["folder"])})

    def prepared(self, records: list[Any]) -> Self:
        """Have tunefork tokenise the records, and write the weights that its runs start from."""
        self._write(records)
        work = self._with_random_model() if self.model.startswith(shapes.PREFIX) else self
        work._tokenise(len(records))
        # The first weights come from the seed alone, so the least run will do.
        text = self.folder / "least.jsonl"
        text.write_text('{"text": "One short record."}\n')
        size = self.data_flags[self.data_flags.index("--image-size") :][:2] if "--image-size" in self.data_flags else []
        work._train("sft", self.first_run, *size, "--data", text, "--lr", 0, "--steps", 1, "--batch-size", 1)
        return replace(work, device_type=work.hardware()["type"])

    def with_method(self, name: str, data_flags: list[str], records: list[Any]) -> Self:
        """Other work for the model and the first weights that are already prepared."""
        work = replace(self, method_name=name, data_flags=data_flags)
        work._write(records)
        work._tokenise(len(records))
        return work

    def choices(self) -> dict[str, Any]:
        """What tunefork's latest run chose."""
        return json.loads((self.folder / "tunefork" / "run.json").read_text())["choices"]

    def hardware(self) -> dict[str, Any]:
        return json.loads((self.first_run / "run.json").read_text())["device"]

    def steps(self) -> list[list[Row]]:
        sequences = map(json.loads, (self.folder / "tokens.jsonl").read_text().splitlines())
        rows = [list(row) for _, row in groupby(sequences, key=lambda sequence: sequence["row"])]
        size = self.method.batch_size
        return [rows[start : start + size] for start in range(0, len(rows), size)][: self.most_steps]

    @property
    def has_images(self) -> bool:
        return any("images" in row[0] for step in self.steps() for row in step)

    def lengths(self) -> list[int]:
        return [len(sequence["ids"]) for step in self.steps() for row in step for sequence in row]

    def run_tunefork(self) -> Trial:
        out = self.folder / "tunefork"
        length = ["--steps", self.most_steps] if self.most_steps else ["--epochs", 1]
        learning = ["--lr", self.lr, "--batch-size", self.method.batch_size, *length, *self.method.flags]
        flags = "--data", self.records, *self.data_flags, *learning, "--kernels", self.kernels
        command, *own = self.command + (["--teacher", self.teacher] if self.teacher else [])
        child = self._train(command, out, *own, *flags)
        return Trial.read(child, out / "metrics.jsonl", self.device_type)

    def run_trl(self, settings: TrlSettings | None) -> Trial:
        """With no settings, TRL runs on its defaults."""
        tuned = [json.dumps(asdict(settings))] if settings else []
        child = run_module(
            "benchmarks.children.trl_run", self.to_json(), *tuned, threads=self.threads, variables=self.trl_variables
        )
        return Trial.read(child, self.trl_metrics, self.device_type)

    def checked(self, trial: Trial, reference: Trial) -> Trial:
        """TRL's trial, with how its work differs from tunefork's."""
        if trial.failure:
            return trial
        if self.method.samples:
            return replace(trial, disagreement=rollout_disagreement(trial, reference, self.method.has_tools))
        slack = self.method.loss_slack.get(self.precision, 0)
        return replace(trial, disagreement=loss_disagreement(trial, reference, self.precision, slack))

    def useful_flops(self, trial: Trial) -> int:
        """Of supervised fine-tuning."""
        child = run_module("benchmarks.children.model_shape", *filter(None, [self.model, self.first_adapter]))
        shape = ModelShape(**json.loads(child.checked("Reading the model's shape").stdout))
        keys = [count for step in self.steps() for count in keys_in_sight(_before_last_target(*row) for row in step)]
        return useful_flops(shape, sum(trial.each("computed_tokens")), sum(trial.each("trained_tokens")), keys)

    def _write(self, records: list[Any]) -> None:
        self.records.write_text("".join(json.dumps(record) + "\n" for record in records))

    def _with_random_model(self) -> Self:
        name, folder = self.model.removeprefix(shapes.PREFIX), self.folder / "model"
        run_module("benchmarks.children.random_model", name, self.records, folder).checked("Making the model")
        return replace(self, model=str(folder))

    def _tokenise(self, rows: int) -> None:
        preview = self._tunefork(
            "preview", "--method", *self.command, "--data", self.records, *self.data_flags, "--json"
        )
        (self.folder / "tokens.jsonl").write_text(preview.stdout)
        each = self.method.sequences_per_row
        if [len(row) for step in self.steps() for row in step] != [each] * rows:
            raise BenchmarkError(f"TRL can take the same steps only if each record gives exactly {each} sequence(s).")

    def _train(self, command: str, out: Path, *flags: object) -> Child:
        hardware = ["--device", self.device, "--precision", self.precision]
        learning = ["--adapter", self.adapter, "--no-shuffle", "--schedule", "constant", "--warmup", 0]
        # A random model's markers look untrained, and TRL cannot train their rows.
        learning += ["--train-tokens", "none"]
        return self._tunefork(command, "--out", out, "--overwrite", *hardware, *learning, *flags)

    def _tunefork(self, command: str, *flags: object) -> Child:
        child = run_module("tunefork", command, "--model", self.model, *flags, threads=self.threads)
        return child.checked(f"tunefork {command}")


def _before_last_target(sequence: dict[str, Any]) -> list[int]:
    return sequence["ids"][: max(index for index, is_target in enumerate(sequence["trained"]) if is_target)]
