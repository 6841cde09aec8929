"""The settings that all training methods share. A method's or a command's own are beside its code."""

import os
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self

from pydantic import (
    BeforeValidator,
    ByteSize,
    Field,
    ValidationInfo,
    ValidatorFunctionWrapHandler,
    field_validator,
    model_validator,
)

from tunefork._config.adapters import ADAPTERS, AdapterSettings
from tunefork._config.rewards import (
    NO_TOOLS,
    FunctionNames,
    RewardNames,
    ToolNames,
    function_or,
    is_schema_file,
    rubric_file,
)
from tunefork._config.types import (
    AbsolutePath,
    Columns,
    DeviceIndices,
    Encodings,
    EndpointUrl,
    Kernels,
    ModelName,
    PromptTemplates,
    Settings,
    Sources,
    TemplateArgs,
    Warmup,
    Weights,
    as_list,
    comma_separated,
    flag,
)

SOURCE_SETTINGS = ("data", "eval_data")
REWARD_SETTINGS = ("reward", "metric", "eval_metric")
# In Python these take functions too.
FUNCTION_SETTINGS = (*REWARD_SETTINGS, "callbacks", "loss", "optimizer", "tools")
PER_SOURCE_SETTINGS = ("columns", "prompt_template", "encoding")
PrecisionName = Literal["fp32", "bf16", "fp16"]
ScheduleName = Literal["cosine", "linear", "constant"]


def named_functions(settings: Settings) -> Iterator[tuple[str, str]]:
    """Each value of the settings that may name a user's function, after its setting."""
    for setting in FUNCTION_SETTINGS:
        names = as_list(getattr(settings, setting, None))
        yield from ((setting, name) for name in (names if isinstance(names, list) else ()))


class ModelSettings(Settings):
    """Model"""

    model: ModelName
    """A hub name, a model folder or an earlier run's folder."""
    revision: str | None = Field(default=None, coerce_numbers_to_str=True)
    """The branch, tag or commit of a model on the hub. A run records the commit, and keeps to it."""
    base: ModelName | None = None
    """Where the base model of a run or an adapter now is, if it has moved. Its contents must be the same."""
    tokenizer: ModelName | None = None
    """A hub name or folder whose tokenizer takes the place of the model's own."""
    chat_template: AbsolutePath | None = None
    """A Jinja file to use in place of the model's own chat template."""
    template_args: TemplateArgs = None
    """Passed to the chat template, as in enable_thinking=false. Default: those of the run that made the model."""
    context_length: int | None = Field(default=None, ge=2)
    """Extend the model's context to so many tokens, by YaRN. It is saved with the model. Default: the model's own."""
    image_size: int | None = Field(default=None, ge=16, le=8192)
    """The side in pixels that bounds an image. It is saved with the model. Default: the processor's own."""
    fetch_images: bool = False
    """Download the images that are given as http or https URLs."""
    trust_remote_code: bool = False
    """Let the model's repository run its own Python code."""


class ToolSettings(Settings):
    """Tools"""

    tools: ToolNames | None = None
    """FILE.py or FILE.py:NAME, whose public functions are listed in each prompt, and run when a reply calls them.
    FILE.json only lists its schemas. Default: a run's own schemas, of which nothing runs; none lists no tools."""
    max_turns: int = Field(8, ge=1)
    """The most replies in an episode with tools. The last one's calls are not run."""
    tool_timeout: float = Field(30, gt=0, le=86400)
    """Seconds after which a call is ended, and answered with an error."""
    workers: int | None = Field(None, ge=0, le=1024)
    """The most processes that run tools on a host. With 0, tools and reward functions run in tunefork's own process.
    Default: 64, fewer where the tools' file is costly to import, and 0 where its functions change a global variable."""

    @property
    def tool_functions(self) -> list[str]:
        """Those of `tools` that name code."""
        return [name for name in self.tools or () if name != NO_TOOLS and not is_schema_file(name)]

    @model_validator(mode="after")
    def _limits_have_tools(self) -> Self:
        if self.tool_functions and self.tool_functions != self.tools:
            raise ValueError("--tools takes either functions or files of schemas, so that every listed tool can run")
        for name in () if self.tool_functions else ("max_turns", "tool_timeout"):
            if getattr(self, name) != ToolSettings.model_fields[name].default:
                raise ValueError(f"{flag(name)} needs --tools FILE.py")
        return self


class PromptSettings(ToolSettings, ModelSettings):
    """Prompts"""

    system: str | None = None
    """A system message for the prompts that have none. Default: that of the model's training; '' gives none."""


class RecordSettings(PromptSettings):
    """Records; the defaults are those of the run that made the model, where they fit"""

    data: Sources
    """One or more files, folders, globs or hub data sets."""
    columns: Columns = None
    """Which column or dotted path plays which role, as in prompt=question,completion=answer. Or one for each source."""
    prompt_template: PromptTemplates = None
    """Makes the prompt from columns, as in 'Review: {text}'. Or one for each source."""
    encoding: Encodings = None
    """Of text files that are not in UTF-8, such as utf-16 or cp1252. Or one for each source."""
    skip_bad_rows: bool = False
    """Go on without the rows that cannot be used, and list them."""

    @property
    def sources(self) -> list[str]:
        return self.data

    @model_validator(mode="after")
    def _each_source_has_one(self) -> Self:
        for name in PER_SOURCE_SETTINGS:
            given, counts = getattr(self, name), {len(self.data), len(self.sources)}
            # With one source, a flag that is given again replaces the earlier one, as other flags do.
            if isinstance(given, list) and len(given) not in counts and not (given and counts == {1}):
                raise ValueError(
                    f"{flag(name)} takes one value for all the sources, or one for each: {len(self.sources)}, "
                    f"not {len(given)}"
                )
        return self


class SourceSettings(RecordSettings):
    """Data"""

    weights: Weights | None = None
    """How many times an epoch takes each source, as in 2,0.5. Default: once each."""
    eval_data: Sources | None = None
    """Held-out records, evaluated before the first step and after the last."""
    eval_share: float | None = Field(None, gt=0, lt=1)
    """Hold out this share of the data, as in 0.05, in place of --eval-data."""
    max_length: int | None = Field(None, ge=2)
    """Longer records are cut on the right, and counted. Default: the model's context length."""
    window: int | None = Field(None, ge=2)
    """Split plain text into windows of this many tokens. Default: --max-length if you set it, or at most 2,048."""

    @property
    def sources(self) -> list[str]:
        return [*self.data, *(self.eval_data or ())]

    @model_validator(mode="after")
    def _sources_agree(self) -> Self:
        if self.weights is not None and len(self.weights) != len(self.data):
            raise ValueError(
                f"--weights needs one number for each source in --data: {len(self.data)}, not {len(self.weights)}"
            )
        if self.eval_share and self.eval_data:
            raise ValueError("--eval-share and --eval-data both say what is held out: give one of them")
        return self


class OrderSettings(Settings):
    """The records of a step"""

    batch_size: int = Field(8, ge=1)
    """Records in one optimizer step, over all devices. Gradient accumulation is automatic."""
    seed: int = Field(0, ge=0, lt=2**32)
    """Decides the choice and the order of the records, and the adapter's first weights."""
    shuffle: bool = True
    """Take the records in a new random order in each epoch."""


class DataSettings(OrderSettings, SourceSettings):
    """All that decides which tokens a step holds."""


class LearningSettings(OrderSettings):
    """Learning"""

    epochs: float = Field(1, gt=0)
    """Passes over the data."""
    steps: int | None = Field(None, ge=1)
    """Optimizer steps to take, in place of --epochs."""
    lr: float | None = Field(None, ge=0)
    """Peak learning rate. Default: the method's own, which is lower without an adapter."""
    schedule: ScheduleName = "cosine"
    """How the learning rate falls after the warm-up."""
    warmup: Warmup = None
    """Steps over which the learning rate rises from 0, or below 1 a share of all steps. Default: 3 in every 100."""
    lr_floor: float = Field(0, ge=0, le=1)
    """The share of --lr that the schedule ends at."""
    optimizer: Annotated[str, function_or("adamw", "adamw8bit", "muon")] = "adamw"
    """adamw, adamw8bit, muon, or FILE.py:FUNCTION, which makes an optimizer of `parameters` and `lr`."""
    adam_beta1: float = Field(0.9, ge=0, lt=1)
    """AdamW's decay of the mean gradient."""
    adam_beta2: float = Field(0.999, ge=0, lt=1)
    """AdamW's decay of the mean squared gradient."""
    adam_epsilon: float = Field(1e-8, gt=0)
    """What AdamW adds to its divisor."""
    weight_decay: float = Field(0, ge=0)
    """Weight decay, on matrices only."""
    max_grad_norm: float = Field(1, ge=0)
    """Clip the gradient to this norm; 0 turns clipping off."""
    router_loss: float | None = Field(None, ge=0)
    """The weight of the load-balancing loss of a mixture of experts. Default: the model's own if its routers train."""


class LaunchSettings(Settings):
    """Several devices and hosts"""

    nproc: int | None = Field(None, ge=1)
    """Use this many GPUs or other devices of this host, with one rank on each. It takes none that another job holds."""
    devices: DeviceIndices = None
    """Start one rank on each of these devices, as in 2,3. They count within any mask that is already set."""
    nodes: int = Field(1, ge=1)
    """Hosts in the job. Give the same command on each."""
    node_rank: int | None = Field(None, ge=0)
    """This host's number, from 0. Host 0 writes the run's folder."""
    rendezvous: str | None = None
    """HOST:PORT where the hosts meet: host 0's address, and a free port."""

    @model_validator(mode="after")
    def _launch_is_whole(self) -> Self:
        if self.devices and self.nproc not in (None, len(self.devices)):
            raise ValueError(
                f"--devices names {len(self.devices)} devices and --nproc is {self.nproc}: give one of them"
            )
        if self.nodes > 1 and (self.node_rank is None or not self.rendezvous) and not getattr(self, "dry_run", False):
            raise ValueError("--nodes needs --node-rank and --rendezvous HOST:PORT")
        if (self.node_rank or 0) >= self.nodes:
            raise ValueError(f"--node-rank counts from 0, and must be under --nodes, which is {self.nodes}")
        return self


class ParallelSettings(LaunchSettings):
    """Sharing the work"""

    parallel: Literal["auto", "ddp", "fsdp"] = "auto"
    """ddp keeps the whole model on each device; fsdp shards it. auto is ddp where that fits."""
    context_parallel: int | None = Field(None, ge=1)
    """So many ranks share each micro-batch's tokens. It implies fsdp. Default: only where a record needs it."""
    expert_parallel: int | None = Field(None, ge=1)
    """So many ranks share each layer's experts. It implies fsdp. Default: only where a layer's experts need it."""
    shard_size: int | None = Field(None, ge=1)
    """With fsdp, shard over groups of this many ranks and replicate across the groups. Default: all ranks."""
    offload: bool = False
    """With fsdp, keep the shards and the optimizer in host memory."""
    reduce_precision: Literal["fp32", "bf16"] = "fp32"
    """The format in which ranks sum their gradients."""
    max_restarts: int = Field(3, ge=0)
    """How often the ranks start again from the last checkpoint, after one has died or run out of memory."""

    @property
    def uses_fsdp(self) -> bool:
        has_groups = max(self.context_parallel or 1, self.expert_parallel or 1) > 1
        return self.parallel == "fsdp" or has_groups or bool(self.shard_size) or self.offload

    @model_validator(mode="after")
    def _options_suit_the_parallelism(self) -> Self:
        if self.parallel == "ddp" and self.uses_fsdp:
            raise ValueError("--shard-size, --offload, --context-parallel and --expert-parallel need --parallel fsdp")
        return self


class HardwareSettings(Settings):
    """Hardware"""

    device: str = "auto"
    """auto, cpu, cuda, rocm, xpu, npu, mps or a plug-in's name; add an index as in cuda:1."""
    precision: Literal["auto", PrecisionName] = "auto"
    """auto is bf16 where it is native, else fp16 where loss scaling works, else fp32."""
    micro_tokens: int | None = Field(None, ge=1)
    """Tokens in one micro-batch; changes speed and memory only. Default: from the device and its free memory."""
    recompute: bool | None = None
    """Gradient checkpointing: recompute activations in the backward pass. Default: only when memory is short."""
    tile_mlps: bool | None = None
    """Run the MLPs and the norms on a part of the tokens at a time. Default: only when --recompute is not enough."""
    offload_activations: bool | None = None
    """Keep the recomputed layers' inputs in host memory. Default: only when a record would not fit otherwise."""
    kernels: Kernels = "auto"
    """auto takes the best known, and times others in a long run. Or fastest, reference, or pins like norm=eager."""
    plain: bool = False
    """Use the reference implementations: no packing, fused layers or chunked head."""

    @model_validator(mode="after")
    def _offloading_recomputes(self) -> Self:
        if self.offload_activations and self.recompute is False:
            raise ValueError("--offload-activations moves the inputs of recomputed layers: leave out --no-recompute")
        return self


class KeepingSettings(Settings):
    """Evaluation and keeping"""

    eval_every: int | None = Field(None, ge=1)
    """Also evaluate the held-out records every so many steps."""
    eval_metric: RewardNames | None = None
    """Also generate held-out replies, and score them by these. It takes all that --reward does."""
    eval_max_new_tokens: int | None = Field(None, ge=1)
    """Where --eval-metric cuts a reply off. Default: --max-new-tokens, or else room for the data's longest reply."""
    patience: int | None = Field(None, ge=1)
    """Stop after so many evaluations with no gain in the first --eval-metric, or else the loss. Keep the best model."""
    out: AbsolutePath | None = None
    """The run's folder. Default: a new one under runs/."""
    save_every: int | None = Field(None, ge=1)
    """Write a checkpoint every so many steps."""
    save_minutes: float = Field(15, gt=0)
    """Also write one when this long has passed since the last."""
    keep_last: int = Field(2, ge=1)
    """Checkpoints to keep, beside the one with the best evaluation."""
    track: Annotated[list[Literal["wandb", "tensorboard", "mlflow"]], BeforeValidator(comma_separated)] = Field([])
    """Also send the metrics to these trackers, as in wandb,tensorboard,mlflow."""
    callbacks: FunctionNames | None = None
    """Each FILE.py:FUNCTION gets every line of metrics.jsonl, and ends the run by returning "stop"."""
    dry_run: bool = Field(False, exclude=True)
    """Show the steps, tokens and memory that the run would take, and train nothing."""
    memory: Annotated[ByteSize, Field(ge=10**6)] | None = Field(None, exclude=True)
    """With --dry-run, plan for an accelerator with this much memory, as in 24GB, in place of the device here."""
    profile: bool = False
    """Write a torch profiler trace of a few steps into the run's folder."""
    # Never written to config.yaml: repeating a run must not delete it.
    overwrite: bool = Field(False, exclude=True)
    """Replace the run that --out holds."""


class JudgeSettings(Settings):
    """The judge of judge:RUBRIC.md"""

    judge_endpoint: EndpointUrl = None
    """The URL of an OpenAI-compatible server that runs --judge. Give any key in TUNEFORK_JUDGE_API_KEY."""
    judge: ModelName | None = None
    """The model that scores replies by a rubric: a hub name or a folder, or its name on --judge-endpoint."""

    @field_validator("judge", mode="wrap")
    @classmethod
    def _served_name_is_no_path(cls, name: Any, read: ValidatorFunctionWrapHandler, info: ValidationInfo) -> Any:
        as_local = read(name)
        return os.fspath(name) if as_local and info.data.get("judge_endpoint") else as_local

    @model_validator(mode="after")
    def _judge_has_a_rubric(self) -> Self:
        has_rubric = any(rubric_file(name) for _, name in named_functions(self))
        if (has_rubric or self.judge_endpoint) and not self.judge:
            raise ValueError(f"{'judge:RUBRIC.md' if has_rubric else '--judge-endpoint'} needs --judge MODEL")
        if self.judge and not has_rubric:
            raise ValueError("--judge needs a rubric: add judge:RUBRIC.md as a metric or a reward")
        return self


class TeacherModel(NamedTuple):
    name: str
    revision: str | None
    quantize: str


class TrainSettings(
    JudgeSettings, KeepingSettings, ParallelSettings, HardwareSettings, AdapterSettings, LearningSettings, DataSettings
):
    # With an adapter, and without.
    default_lrs: ClassVar[tuple[float, float]] = 2e-4, 2e-5

    @classmethod
    def defaults_under(cls, stored: Mapping[str, Any], choice: str) -> dict[str, Any]:
        """The defaults that follow from the `stored` value of the setting `choice`."""
        if choice != "adapter" or (adapter := stored.get("adapter")) not in ADAPTERS:
            return {}
        return {"lr": ADAPTERS[adapter].lr or cls.default_lrs[adapter == "none"]}

    @model_validator(mode="after")
    def _options_suit_the_optimizer(self) -> Self:
        if self.optimizer != "adamw" and self.uses_fsdp:
            raise ValueError(f"--optimizer {self.optimizer} needs whole weights, which FSDP shards: use --parallel ddp")
        for name in ("adam_beta1", "adam_beta2", "adam_epsilon", "weight_decay") if ":" in self.optimizer else ():
            if getattr(self, name) != TrainSettings.model_fields[name].default:
                raise ValueError(
                    f"{flag(name)} does not reach your own optimizer: set it in the function that makes it"
                )
        return self

    @property
    def teacher_model(self) -> TeacherModel | None:
        return None

    @property
    def lags_rollouts(self) -> bool:
        return False

    @property
    def steps_per_batch(self) -> int:
        """Steps in a row that take the same records, prepared once."""
        return 1

    @property
    def new_tokens(self) -> int:
        """The most that the method adds to a record."""
        return 0

    @property
    def completions_per_prompt(self) -> int:
        return 1

    @model_validator(mode="after")
    def _memory_is_for_a_plan(self) -> Self:
        if self.memory and not self.dry_run:
            raise ValueError("--memory plans for a card that is not here, so it needs --dry-run")
        return self

    @model_validator(mode="after")
    def _evaluation_has_data(self) -> Self:
        for name in ("eval_every", "eval_metric", "patience"):
            if getattr(self, name) and not (self.eval_data or self.eval_share):
                raise ValueError(f"{flag(name)} needs records to evaluate: add --eval-data FILE or --eval-share 0.05")
        if self.eval_max_new_tokens and not self.eval_metric:
            raise ValueError("--eval-max-new-tokens is for the replies that an --eval-metric scores: add one")
        return self

    @property
    def metric_tokens(self) -> int:
        return self.eval_max_new_tokens or self.new_tokens or 256
