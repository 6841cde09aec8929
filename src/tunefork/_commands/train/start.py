"""Where a run starts: in a new folder, or in its old one at a checkpoint."""

from contextlib import ExitStack
from dataclasses import dataclass, field

from tunefork._commands.common import provenance
from tunefork._commands.common.hardware import Choices, Hardware
from tunefork._commands.common.inputs import Inputs
from tunefork._commands.common.provenance import Info
from tunefork._config import TrainSettings
from tunefork._core.terminal import say
from tunefork._runs.folder import CHECKPOINTS, FINAL_CHECKPOINT, Run, choose_folder, holding, model_step
from tunefork._runs.writer import RunWriter
from tunefork._training.checkpoints import Checkpoint, CheckpointStore


@dataclass(frozen=True)
class Start:
    # What run.json is to say. The adapter and the run's choices add to it.
    info: Info
    checkpoint: Checkpoint | None = None
    # The `micro_tokens` and `recompute` that a resumed run keeps.
    budget: Choices = field(default_factory=dict)
    # The kernels that it keeps, by operator.
    kernels: dict[str, str] | None = None
    # Whether its sampler read a joined copy of the weights.
    joined: bool | None = None

    @property
    def steps_done(self) -> int:
        return self.checkpoint.state["step"] if self.checkpoint else 0


def new_start(method: str, settings: TrainSettings, inputs: Inputs, hardware: Hardware) -> Start:
    described = provenance.describe_inputs(method, settings, inputs) if hardware.ranks.is_first else {}
    return Start(provenance.describe_hardware(hardware, settings) | described)


def resumed_start(new: Start, settings: TrainSettings, new_reward: bool, stack: ExitStack) -> Start:
    """On rank 0: hold the folder of the run to resume, and find where it got to."""
    assert settings.out is not None
    stack.enter_context(holding(settings.out))
    earlier, info = Run(settings.out).info, new.info
    provenance.refuse_changed_inputs(earlier, info, settings)
    if not new_reward:
        provenance.refuse_changed_reward_models(earlier, info)
    store, run = CheckpointStore(settings.out / CHECKPOINTS), Run(settings.out)
    store.take_over(settings.out / FINAL_CHECKPOINT)
    checkpoint = store.latest()
    if run.model_path.is_dir():  # The run had finished, and trains on.
        last = earlier.get("extended_from") or max(line["step"] for line in run.metrics)
        info = info | {"extended_from": last, "model_step": model_step(run)}
    step = checkpoint.state["step"] if checkpoint else 0
    say(f"Going on after step {step}." if step else "The run has no whole checkpoint, so it starts again.")
    return Start(
        provenance.describe_resumed(earlier, info, step) | {name: earlier[name] for name in ("id", "adapter")},
        checkpoint,
        provenance.recorded_budget(earlier, info, checkpoint, settings),
        provenance.recorded_kernels(earlier, info),
        provenance.recorded_join(earlier, info),
    )


def open_folder(settings: TrainSettings, hardware: Hardware, resume: bool, stack: ExitStack) -> RunWriter:
    folder = settings.out
    if hardware.ranks.is_first and not resume:
        folder = choose_folder(settings)
        stack.enter_context(holding(folder))
    folder = hardware.ranks.broadcast_object(folder)
    assert folder is not None
    return RunWriter(Run(folder), writes=hardware.ranks.is_first, replaces=not resume)
