# Written by `make docs` from the settings in the code. Edit those, not this file.
# ruff: noqa: E501, I001

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal, Protocol, overload

import torch

from tunefork._sweep.points import Grid
from tunefork._core.errors import RefusedError as RefusedError
from tunefork._job.run_object import Run as Run
from tunefork._core.errors import RunFailedError as RunFailedError
from tunefork._core.errors import RunStoppedError as RunStoppedError
from tunefork._training.tracer import Tracer as Tracer
from tunefork._core.errors import TuneforkError as TuneforkError
from tunefork._commands.audit import audit as audit
from tunefork._commands.compare import compare as compare
from tunefork._commands.devices import devices as devices
from tunefork._commands.migrate import migrate as migrate
from tunefork._commands.report import report as report
from tunefork._distributed.launch.reservations import reserve_devices as reserve_devices
from tunefork import rewards as rewards
from tunefork._distributed.launch.reservations import visibility_mask as visibility_mask

__all__ = [
    "RefusedError",
    "Run",
    "RunFailedError",
    "RunStoppedError",
    "Tracer",
    "TuneforkError",
    "audit",
    "chat",
    "classify",
    "compare",
    "devices",
    "distill",
    "doctor",
    "dpo",
    "embed",
    "eval",
    "export",
    "grpo",
    "kto",
    "migrate",
    "ppo",
    "predict",
    "preview",
    "report",
    "rerank",
    "reserve_devices",
    "resume",
    "reward",
    "rewards",
    "sft",
    "split",
    "sweep",
    "visibility_mask",
]

class SavesItself(Protocol):
    """As transformers' tokenizers and peft's configs do."""

    @property
    def save_pretrained(self) -> Any: ...

class HasRows(Protocol):
    """As a `datasets.Dataset` and an Arrow table do."""

    def __len__(self) -> int: ...

def chat(
    model: str | os.PathLike[str] | torch.nn.Module,
    prompt: str | Sequence[dict[str, Any]],
    *,
    revision: str | None = None,
    base: str | os.PathLike[str] | None = None,
    tokenizer: str | os.PathLike[str] | SavesItself | None = None,
    chat_template: str | os.PathLike[str] | None = None,
    template_args: str | Sequence[str] | Mapping[str, Any] | None = None,
    context_length: int | None = None,
    image_size: int | None = None,
    fetch_images: bool = False,
    trust_remote_code: bool = False,
    tools: str
    | os.PathLike[str]
    | Callable[..., Any]
    | Sequence[str | os.PathLike[str] | Callable[..., Any]]
    | None = None,
    max_turns: int = 8,
    tool_timeout: float = 30,
    system: str | None = None,
    checkpoint: int | str | None = None,
    max_new_tokens: int | None = None,
    temperature: float = 0,
    seed: int = 0,
    device: str = "auto",
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto",
    plain: bool = False,
    prompt_template: str | None = None,
    image: str | Sequence[str | None] | None = None,
) -> str:
    """A model's or a run's reply to a text or to a list of messages. Takes the options of `tunefork chat`."""

@overload
def classify(
    *,
    config: str | os.PathLike[str] | None = None,
    model: str | os.PathLike[str] | torch.nn.Module | None = None,
    revision: str | None = None,
    base: str | os.PathLike[str] | None = None,
    tokenizer: str | os.PathLike[str] | SavesItself | None = None,
    chat_template: str | os.PathLike[str] | None = None,
    template_args: str | Sequence[str] | Mapping[str, Any] | None = None,
    context_length: int | None = None,
    image_size: int | None = None,
    fetch_images: bool = False,
    trust_remote_code: bool = False,
    tools: str
    | os.PathLike[str]
    | Callable[..., Any]
    | Sequence[str | os.PathLike[str] | Callable[..., Any]]
    | None = None,
    max_turns: int = 8,
    tool_timeout: float = 30,
    system: str | None = None,
    data: str | os.PathLike[str] | Iterable[Any] | HasRows | None = None,
    columns: str | Mapping[str, str] | Sequence[str | Mapping[str, str] | None] | None = None,
    prompt_template: str | str | Sequence[str | None] | None = None,
    encoding: str | str | Sequence[str | None] | None = None,
    skip_bad_rows: bool = False,
    weights: str | float | Sequence[float | None] | None = None,
    eval_data: str | os.PathLike[str] | Iterable[Any] | HasRows | None = None,
    eval_share: float | None = None,
    max_length: int | None = None,
    window: int | None = None,
    batch_size: int = 32,
    seed: int = 0,
    shuffle: bool = True,
    epochs: float = 1,
    steps: int | None = None,
    lr: float | None = None,
    schedule: Literal["cosine", "linear", "constant"] = "cosine",
    warmup: int | float | None = None,
    lr_floor: float = 0,
    optimizer: str | Callable[[list[torch.nn.Parameter], float], torch.optim.Optimizer] = "adamw",
    adam_beta1: float = 0.9,
    adam_beta2: float = 0.999,
    adam_epsilon: float = 1e-08,
    weight_decay: float = 0,
    max_grad_norm: float = 1,
    router_loss: float | None = None,
    adapter: Literal["lora", "dora", "eva", "cpt", "none"] | SavesItself = "lora",
    rank: int = 16,
    alpha: float = 32,
    rslora: bool = False,
    targets: str | Sequence[str | None] | None = None,
    lora_dropout: float = 0,
    rank_pattern: str | Sequence[str] | Mapping[str, int] | None = None,
    alpha_pattern: str | Sequence[str] | Mapping[str, float] | None = None,
    modules_to_save: str | Sequence[str | None] | None = None,
    train_tokens: str | Sequence[str | None] | None = None,
    quantize: Literal["none", "nf4"] = "none",
    eva_batches: int = 16,
    shots: int = 4,
    device: str = "auto",
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto",
    micro_tokens: int | None = None,
    recompute: bool | None = None,
    tile_mlps: bool | None = None,
    offload_activations: bool | None = None,
    kernels: str | Mapping[str, str] = "auto",
    plain: bool = False,
    nproc: int | None = None,
    devices: str | int | Sequence[int | None] | None = None,
    nodes: int = 1,
    node_rank: int | None = None,
    rendezvous: str | None = None,
    parallel: Literal["auto", "ddp", "fsdp"] = "auto",
    context_parallel: int | None = None,
    expert_parallel: int | None = None,
    shard_size: int | None = None,
    offload: bool = False,
    reduce_precision: Literal["fp32", "bf16"] = "fp32",
    max_restarts: int = 3,
    eval_every: int | None = None,
    eval_metric: str
    | os.PathLike[str]
    | Callable[..., Any]
    | Sequence[str | os.PathLike[str] | Callable[..., Any]]
    | None = None,
    eval_max_new_tokens: int | None = None,
    patience: int | None = None,
    out: str | os.PathLike[str] | None = None,
    save_every: int | None = None,
    save_minutes: float = 15,
    keep_last: int = 2,
    track: str
    | Literal["wandb", "tensorboard", "mlflow"]
    | Sequence[Literal["wandb", "tensorboard", "mlflow"] | None] = [],
    callbacks: str
    | Callable[[dict[str, Any]], object]
    | Sequence[str | Callable[[dict[str, Any]], object]]
    | None = None,
    dry_run: Literal[False] = False,
    memory: int | str | None = None,
    profile: bool = False,
    overwrite: bool = False,
    judge_endpoint: str | None = None,
    judge: str | None = None,
    problem: Literal["auto", "label", "labels", "number"] = "auto",
) -> Run:
    """Train a model to label texts, or to give them a number. Returns the finished `Run`, or with `dry_run` the plan."""

@overload
def classify(*, dry_run: Literal[True], **settings: Any) -> dict[str, Any]: ...
@overload
def distill(
    *,
    config: str | os.PathLike[str] | None = None,
    model: str | os.PathLike[str] | torch.nn.Module | None = None,
    revision: str | None = None,
    base: str | os.PathLike[str] | None = None,
    tokenizer: str | os.PathLike[str] | SavesItself | None = None,
    chat_template: str | os.PathLike[str] | None = None,
    template_args: str | Sequence[str] | Mapping[str, Any] | None = None,
    context_length: int | None = None,
    image_size: int | None = None,
    fetch_images: bool = False,
    trust_remote_code: bool = False,
    tools: str
    | os.PathLike[str]
    | Callable[..., Any]
    | Sequence[str | os.PathLike[str] | Callable[..., Any]]
    | None = None,
    max_turns: int = 8,
    tool_timeout: float = 30,
    system: str | None = None,
    data: str | os.PathLike[str] | Iterable[Any] | HasRows | None = None,
    columns: str | Mapping[str, str] | Sequence[str | Mapping[str, str] | None] | None = None,
    prompt_template: str | str | Sequence[str | None] | None = None,
    encoding: str | str | Sequence[str | None] | None = None,
    skip_bad_rows: bool = False,
    weights: str | float | Sequence[float | None] | None = None,
    eval_data: str | os.PathLike[str] | Iterable[Any] | HasRows | None = None,
    eval_share: float | None = None,
    max_length: int | None = None,
    window: int | None = None,
    batch_size: int = 8,
    seed: int = 0,
    shuffle: bool = True,
    epochs: float = 1,
    steps: int | None = None,
    lr: float | None = None,
    schedule: Literal["cosine", "linear", "constant"] = "cosine",
    warmup: int | float | None = None,
    lr_floor: float = 0,
    optimizer: str | Callable[[list[torch.nn.Parameter], float], torch.optim.Optimizer] = "adamw",
    adam_beta1: float = 0.9,
    adam_beta2: float = 0.999,
    adam_epsilon: float = 1e-08,
    weight_decay: float = 0,
    max_grad_norm: float = 1,
    router_loss: float | None = None,
    adapter: Literal["lora", "dora", "eva", "cpt", "none"] | SavesItself = "lora",
    rank: int = 16,
    alpha: float = 32,
    rslora: bool = False,
    targets: str | Sequence[str | None] | None = None,
    lora_dropout: float = 0,
    rank_pattern: str | Sequence[str] | Mapping[str, int] | None = None,
    alpha_pattern: str | Sequence[str] | Mapping[str, float] | None = None,
    modules_to_save: str | Sequence[str | None] | None = None,
    train_tokens: str | Sequence[str | None] | None = None,
    quantize: Literal["none", "nf4"] = "none",
    eva_batches: int = 16,
    shots: int = 4,
    device: str = "auto",
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto",
    micro_tokens: int | None = None,
    recompute: bool | None = None,
    tile_mlps: bool | None = None,
    offload_activations: bool | None = None,
    kernels: str | Mapping[str, str] = "auto",
    plain: bool = False,
    nproc: int | None = None,
    devices: str | int | Sequence[int | None] | None = None,
    nodes: int = 1,
    node_rank: int | None = None,
    rendezvous: str | None = None,
    parallel: Literal["auto", "ddp", "fsdp"] = "auto",
    context_parallel: int | None = None,
    expert_parallel: int | None = None,
    shard_size: int | None = None,
    offload: bool = False,
    reduce_precision: Literal["fp32", "bf16"] = "fp32",
    max_restarts: int = 3,
    eval_every: int | None = None,
    eval_metric: str
    | os.PathLike[str]
    | Callable[..., Any]
    | Sequence[str | os.PathLike[str] | Callable[..., Any]]
    | None = None,
    eval_max_new_tokens: int | None = None,
    patience: int | None = None,
    out: str | os.PathLike[str] | None = None,
    save_every: int | None = None,
    save_minutes: float = 15,
    keep_last: int = 2,
    track: str
    | Literal["wandb", "tensorboard", "mlflow"]
    | Sequence[Literal["wandb", "tensorboard", "mlflow"] | None] = [],
    callbacks: str
    | Callable[[dict[str, Any]], object]
    | Sequence[str | Callable[[dict[str, Any]], object]]
    | None = None,
    dry_run: Literal[False] = False,
    memory: int | str | None = None,
    profile: bool = False,
    overwrite: bool = False,
    judge_endpoint: str | None = None,
    judge: str | None = None,
    sampler: str | None = None,
    sampler_folder: str | os.PathLike[str] | None = None,
    sampler_timeout: float = 600,
    teacher: str | os.PathLike[str] | None = None,
    teacher_revision: str | None = None,
    teacher_quantize: Literal["none", "nf4"] = "none",
    on_policy: bool = False,
    loss: Literal["forward_kl", "reverse_kl", "jsd"] | None = None,
    jsd_beta: float = 0.5,
    temperature: float = 1,
    ce_share: float = 0,
    group_size: int = 1,
    max_new_tokens: int = 256,
) -> Run:
    """Teach a model the distribution of another. Returns the finished `Run`, or with `dry_run` the plan."""

@overload
def distill(*, dry_run: Literal[True], **settings: Any) -> dict[str, Any]: ...
def doctor(
    *,
    config: str | os.PathLike[str] | None = None,
    nproc: int | None = None,
    devices: str | int | Sequence[int | None] | None = None,
    nodes: int = 1,
    node_rank: int | None = None,
    rendezvous: str | None = None,
    device: str = "auto",
    model: str | os.PathLike[str] | torch.nn.Module | None = None,
    trust_remote_code: bool = False,
    time_limit: float | None = None,
    compile: bool = False,
) -> dict[str, Any]:
    """Test a device against the CPU. Returns what `--json` prints; `["ok"]` is the verdict."""

@overload
def dpo(
    *,
    config: str | os.PathLike[str] | None = None,
    model: str | os.PathLike[str] | torch.nn.Module | None = None,
    revision: str | None = None,
    base: str | os.PathLike[str] | None = None,
    tokenizer: str | os.PathLike[str] | SavesItself | None = None,
    chat_template: str | os.PathLike[str] | None = None,
    template_args: str | Sequence[str] | Mapping[str, Any] | None = None,
    context_length: int | None = None,
    image_size: int | None = None,
    fetch_images: bool = False,
    trust_remote_code: bool = False,
    tools: str
    | os.PathLike[str]
    | Callable[..., Any]
    | Sequence[str | os.PathLike[str] | Callable[..., Any]]
    | None = None,
    max_turns: int = 8,
    tool_timeout: float = 30,
    system: str | None = None,
    data: str | os.PathLike[str] | Iterable[Any] | HasRows | None = None,
    columns: str | Mapping[str, str] | Sequence[str | Mapping[str, str] | None] | None = None,
    prompt_template: str | str | Sequence[str | None] | None = None,
    encoding: str | str | Sequence[str | None] | None = None,
    skip_bad_rows: bool = False,
    weights: str | float | Sequence[float | None] | None = None,
    eval_data: str | os.PathLike[str] | Iterable[Any] | HasRows | None = None,
    eval_share: float | None = None,
    max_length: int | None = None,
    window: int | None = None,
    batch_size: int = 8,
    seed: int = 0,
    shuffle: bool = True,
    epochs: float = 1,
    steps: int | None = None,
    lr: float | None = None,
    schedule: Literal["cosine", "linear", "constant"] = "cosine",
    warmup: int | float | None = None,
    lr_floor: float = 0,
    optimizer: str | Callable[[list[torch.nn.Parameter], float], torch.optim.Optimizer] = "adamw",
    adam_beta1: float = 0.9,
    adam_beta2: float = 0.999,
    adam_epsilon: float = 1e-08,
    weight_decay: float = 0,
    max_grad_norm: float = 1,
    router_loss: float | None = None,
    adapter: Literal["lora", "dora", "eva", "cpt", "none"] | SavesItself = "lora",
    rank: int = 16,
    alpha: float = 32,
    rslora: bool = False,
    targets: str | Sequence[str | None] | None = None,
    lora_dropout: float = 0,
    rank_pattern: str | Sequence[str] | Mapping[str, int] | None = None,
    alpha_pattern: str | Sequence[str] | Mapping[str, float] | None = None,
    modules_to_save: str | Sequence[str | None] | None = None,
    train_tokens: str | Sequence[str | None] | None = None,
    quantize: Literal["none", "nf4"] = "none",
    eva_batches: int = 16,
    shots: int = 4,
    device: str = "auto",
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto",
    micro_tokens: int | None = None,
    recompute: bool | None = None,
    tile_mlps: bool | None = None,
    offload_activations: bool | None = None,
    kernels: str | Mapping[str, str] = "auto",
    plain: bool = False,
    nproc: int | None = None,
    devices: str | int | Sequence[int | None] | None = None,
    nodes: int = 1,
    node_rank: int | None = None,
    rendezvous: str | None = None,
    parallel: Literal["auto", "ddp", "fsdp"] = "auto",
    context_parallel: int | None = None,
    expert_parallel: int | None = None,
    shard_size: int | None = None,
    offload: bool = False,
    reduce_precision: Literal["fp32", "bf16"] = "fp32",
    max_restarts: int = 3,
    eval_every: int | None = None,
    eval_metric: str
    | os.PathLike[str]
    | Callable[..., Any]
    | Sequence[str | os.PathLike[str] | Callable[..., Any]]
    | None = None,
    eval_max_new_tokens: int | None = None,
    patience: int | None = None,
    out: str | os.PathLike[str] | None = None,
    save_every: int | None = None,
    save_minutes: float = 15,
    keep_last: int = 2,
    track: str
    | Literal["wandb", "tensorboard", "mlflow"]
    | Sequence[Literal["wandb", "tensorboard", "mlflow"] | None] = [],
    callbacks: str
    | Callable[[dict[str, Any]], object]
    | Sequence[str | Callable[[dict[str, Any]], object]]
    | None = None,
    dry_run: Literal[False] = False,
    memory: int | str | None = None,
    profile: bool = False,
    overwrite: bool = False,
    judge_endpoint: str | None = None,
    judge: str | None = None,
    loss: str | Sequence[str] | Mapping[str, float] = "sigmoid",
    beta: float | None = None,
    label_smoothing: float | None = None,
    simpo_margin: float | None = None,
) -> Run:
    """Tune a model on pairs of a chosen and a rejected reply. Returns the finished `Run`, or with `dry_run` the plan."""

@overload
def dpo(*, dry_run: Literal[True], **settings: Any) -> dict[str, Any]: ...
@overload
def embed(
    *,
    config: str | os.PathLike[str] | None = None,
    model: str | os.PathLike[str] | torch.nn.Module | None = None,
    revision: str | None = None,
    base: str | os.PathLike[str] | None = None,
    tokenizer: str | os.PathLike[str] | SavesItself | None = None,
    chat_template: str | os.PathLike[str] | None = None,
    template_args: str | Sequence[str] | Mapping[str, Any] | None = None,
    context_length: int | None = None,
    image_size: int | None = None,
    fetch_images: bool = False,
    trust_remote_code: bool = False,
    tools: str
    | os.PathLike[str]
    | Callable[..., Any]
    | Sequence[str | os.PathLike[str] | Callable[..., Any]]
    | None = None,
    max_turns: int = 8,
    tool_timeout: float = 30,
    system: str | None = None,
    data: str | os.PathLike[str] | Iterable[Any] | HasRows | None = None,
    columns: str | Mapping[str, str] | Sequence[str | Mapping[str, str] | None] | None = None,
    prompt_template: str | str | Sequence[str | None] | None = None,
    encoding: str | str | Sequence[str | None] | None = None,
    skip_bad_rows: bool = False,
    weights: str | float | Sequence[float | None] | None = None,
    eval_data: str | os.PathLike[str] | Iterable[Any] | HasRows | None = None,
    eval_share: float | None = None,
    max_length: int | None = None,
    window: int | None = None,
    batch_size: int = 64,
    seed: int = 0,
    shuffle: bool = True,
    epochs: float = 1,
    steps: int | None = None,
    lr: float | None = None,
    schedule: Literal["cosine", "linear", "constant"] = "cosine",
    warmup: int | float | None = None,
    lr_floor: float = 0,
    optimizer: str | Callable[[list[torch.nn.Parameter], float], torch.optim.Optimizer] = "adamw",
    adam_beta1: float = 0.9,
    adam_beta2: float = 0.999,
    adam_epsilon: float = 1e-08,
    weight_decay: float = 0,
    max_grad_norm: float = 1,
    router_loss: float | None = None,
    adapter: Literal["lora", "dora", "eva", "cpt", "none"] | SavesItself = "lora",
    rank: int = 16,
    alpha: float = 32,
    rslora: bool = False,
    targets: str | Sequence[str | None] | None = None,
    lora_dropout: float = 0,
    rank_pattern: str | Sequence[str] | Mapping[str, int] | None = None,
    alpha_pattern: str | Sequence[str] | Mapping[str, float] | None = None,
    modules_to_save: str | Sequence[str | None] | None = None,
    train_tokens: str | Sequence[str | None] | None = None,
    quantize: Literal["none", "nf4"] = "none",
    eva_batches: int = 16,
    shots: int = 4,
    device: str = "auto",
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto",
    micro_tokens: int | None = None,
    recompute: bool | None = None,
    tile_mlps: bool | None = None,
    offload_activations: bool | None = None,
    kernels: str | Mapping[str, str] = "auto",
    plain: bool = False,
    nproc: int | None = None,
    devices: str | int | Sequence[int | None] | None = None,
    nodes: int = 1,
    node_rank: int | None = None,
    rendezvous: str | None = None,
    parallel: Literal["auto", "ddp", "fsdp"] = "auto",
    context_parallel: int | None = None,
    expert_parallel: int | None = None,
    shard_size: int | None = None,
    offload: bool = False,
    reduce_precision: Literal["fp32", "bf16"] = "fp32",
    max_restarts: int = 3,
    eval_every: int | None = None,
    eval_metric: str
    | os.PathLike[str]
    | Callable[..., Any]
    | Sequence[str | os.PathLike[str] | Callable[..., Any]]
    | None = None,
    eval_max_new_tokens: int | None = None,
    patience: int | None = None,
    out: str | os.PathLike[str] | None = None,
    save_every: int | None = None,
    save_minutes: float = 15,
    keep_last: int = 2,
    track: str
    | Literal["wandb", "tensorboard", "mlflow"]
    | Sequence[Literal["wandb", "tensorboard", "mlflow"] | None] = [],
    callbacks: str
    | Callable[[dict[str, Any]], object]
    | Sequence[str | Callable[[dict[str, Any]], object]]
    | None = None,
    dry_run: Literal[False] = False,
    memory: int | str | None = None,
    profile: bool = False,
    overwrite: bool = False,
    judge_endpoint: str | None = None,
    judge: str | None = None,
    scale: float = 20,
    matryoshka: str | int | Sequence[int | None] | None = None,
    pooling: Literal["auto", "cls", "mean", "lasttoken"] = "auto",
    query_prompt: str | None = None,
    document_prompt: str | None = None,
) -> Run:
    """Train an embedding model, from queries and their documents. Returns the finished `Run`, or with `dry_run` the plan."""

@overload
def embed(*, dry_run: Literal[True], **settings: Any) -> dict[str, Any]: ...
def eval(
    model: str | os.PathLike[str] | torch.nn.Module,
    *,
    revision: str | None = None,
    base: str | os.PathLike[str] | None = None,
    tokenizer: str | os.PathLike[str] | SavesItself | None = None,
    chat_template: str | os.PathLike[str] | None = None,
    template_args: str | Sequence[str] | Mapping[str, Any] | None = None,
    context_length: int | None = None,
    image_size: int | None = None,
    fetch_images: bool = False,
    trust_remote_code: bool = False,
    tools: str
    | os.PathLike[str]
    | Callable[..., Any]
    | Sequence[str | os.PathLike[str] | Callable[..., Any]]
    | None = None,
    max_turns: int = 8,
    tool_timeout: float = 30,
    system: str | None = None,
    data: str | os.PathLike[str] | Iterable[Any] | HasRows = [],
    columns: str | Mapping[str, str] | Sequence[str | Mapping[str, str] | None] | None = None,
    prompt_template: str | str | Sequence[str | None] | None = None,
    encoding: str | str | Sequence[str | None] | None = None,
    skip_bad_rows: bool = False,
    checkpoint: int | str | None = None,
    judge_endpoint: str | None = None,
    judge: str | None = None,
    metric: str
    | os.PathLike[str]
    | Callable[..., Any]
    | Sequence[str | os.PathLike[str] | Callable[..., Any]]
    | None = None,
    choices: str | Sequence[str | None] | None = None,
    max_new_tokens: int | None = None,
    temperature: float = 0,
    seed: int = 0,
    benchmark: str | Sequence[str | None] | None = None,
    benchmark_shots: int | None = None,
    benchmark_limit: int | None = None,
    benchmark_length: int | None = None,
    benchmark_chat: bool = False,
    benchmark_runs_code: bool = False,
    device: str = "auto",
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto",
    plain: bool = False,
    against: str | Sequence[str | None] = [],
    report: str | os.PathLike[str] | None = None,
    max_length: int | None = None,
    window: int | None = None,
    micro_tokens: int | None = None,
    reward_weights: str | float | Sequence[float | None] | None = None,
    group_size: int = 1,
) -> dict[str, Any]:
    """Measure a model or a run on `data`, beside its base. Returns what `--json` prints."""

def export(
    run: str | os.PathLike[str],
    *,
    out: str | os.PathLike[str] | None = None,
    format: Literal["transformers", "gguf", "adapter"] = "transformers",
    quantize: str | None = None,
    push: str | None = None,
    public: bool = False,
    overwrite: bool = False,
    dtype: Literal["auto", "fp32", "bf16", "fp16"] = "auto",
    checkpoint: int | str | None = None,
    base: str | os.PathLike[str] | None = None,
    device: str = "auto",
    trust_remote_code: bool = False,
) -> dict[str, Any]:
    """Write a run into `out`, merged, as GGUF or as its adapter, and check it. Returns what `--json` prints."""

@overload
def grpo(
    *,
    config: str | os.PathLike[str] | None = None,
    model: str | os.PathLike[str] | torch.nn.Module | None = None,
    revision: str | None = None,
    base: str | os.PathLike[str] | None = None,
    tokenizer: str | os.PathLike[str] | SavesItself | None = None,
    chat_template: str | os.PathLike[str] | None = None,
    template_args: str | Sequence[str] | Mapping[str, Any] | None = None,
    context_length: int | None = None,
    image_size: int | None = None,
    fetch_images: bool = False,
    trust_remote_code: bool = False,
    tools: str
    | os.PathLike[str]
    | Callable[..., Any]
    | Sequence[str | os.PathLike[str] | Callable[..., Any]]
    | None = None,
    max_turns: int = 8,
    tool_timeout: float = 30,
    system: str | None = None,
    data: str | os.PathLike[str] | Iterable[Any] | HasRows | None = None,
    columns: str | Mapping[str, str] | Sequence[str | Mapping[str, str] | None] | None = None,
    prompt_template: str | str | Sequence[str | None] | None = None,
    encoding: str | str | Sequence[str | None] | None = None,
    skip_bad_rows: bool = False,
    weights: str | float | Sequence[float | None] | None = None,
    eval_data: str | os.PathLike[str] | Iterable[Any] | HasRows | None = None,
    eval_share: float | None = None,
    max_length: int | None = None,
    window: int | None = None,
    batch_size: int = 8,
    seed: int = 0,
    shuffle: bool = True,
    epochs: float = 1,
    steps: int | None = None,
    lr: float | None = None,
    schedule: Literal["cosine", "linear", "constant"] = "cosine",
    warmup: int | float | None = None,
    lr_floor: float = 0,
    optimizer: str | Callable[[list[torch.nn.Parameter], float], torch.optim.Optimizer] = "adamw",
    adam_beta1: float = 0.9,
    adam_beta2: float = 0.999,
    adam_epsilon: float = 1e-08,
    weight_decay: float = 0,
    max_grad_norm: float = 1,
    router_loss: float | None = None,
    adapter: Literal["lora", "dora", "eva", "cpt", "none"] | SavesItself = "lora",
    rank: int = 16,
    alpha: float = 32,
    rslora: bool = False,
    targets: str | Sequence[str | None] | None = None,
    lora_dropout: float = 0,
    rank_pattern: str | Sequence[str] | Mapping[str, int] | None = None,
    alpha_pattern: str | Sequence[str] | Mapping[str, float] | None = None,
    modules_to_save: str | Sequence[str | None] | None = None,
    train_tokens: str | Sequence[str | None] | None = None,
    quantize: Literal["none", "nf4"] = "none",
    eva_batches: int = 16,
    shots: int = 4,
    device: str = "auto",
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto",
    micro_tokens: int | None = None,
    recompute: bool | None = None,
    tile_mlps: bool | None = None,
    offload_activations: bool | None = None,
    kernels: str | Mapping[str, str] = "auto",
    plain: bool = False,
    nproc: int | None = None,
    devices: str | int | Sequence[int | None] | None = None,
    nodes: int = 1,
    node_rank: int | None = None,
    rendezvous: str | None = None,
    parallel: Literal["auto", "ddp", "fsdp"] = "auto",
    context_parallel: int | None = None,
    expert_parallel: int | None = None,
    shard_size: int | None = None,
    offload: bool = False,
    reduce_precision: Literal["fp32", "bf16"] = "fp32",
    max_restarts: int = 3,
    eval_every: int | None = None,
    eval_metric: str
    | os.PathLike[str]
    | Callable[..., Any]
    | Sequence[str | os.PathLike[str] | Callable[..., Any]]
    | None = None,
    eval_max_new_tokens: int | None = None,
    patience: int | None = None,
    out: str | os.PathLike[str] | None = None,
    save_every: int | None = None,
    save_minutes: float = 15,
    keep_last: int = 2,
    track: str
    | Literal["wandb", "tensorboard", "mlflow"]
    | Sequence[Literal["wandb", "tensorboard", "mlflow"] | None] = [],
    callbacks: str
    | Callable[[dict[str, Any]], object]
    | Sequence[str | Callable[[dict[str, Any]], object]]
    | None = None,
    dry_run: Literal[False] = False,
    memory: int | str | None = None,
    profile: bool = False,
    overwrite: bool = False,
    judge_endpoint: str | None = None,
    judge: str | None = None,
    reward: str
    | os.PathLike[str]
    | Callable[..., Any]
    | Sequence[str | os.PathLike[str] | Callable[..., Any]]
    | None = None,
    reward_weights: str | float | Sequence[float | None] | None = None,
    group_size: int = 8,
    max_new_tokens: int = 256,
    temperature: float = 1,
    updates_per_rollout: int = 1,
    clip: float = 0.2,
    sampler: str | None = None,
    sampler_folder: str | os.PathLike[str] | None = None,
    sampler_timeout: float = 600,
    loss: Literal["grpo", "dr_grpo", "dapo"] = "dapo",
    advantage: Literal["normalised", "centred", "leave_one_out"] = "normalised",
    ratio: Literal["token", "sequence"] = "token",
    clip_high: float | None = None,
    beta: float = 0,
) -> Run:
    """Reinforce the better rewarded of a model's own replies to each prompt. Returns the finished `Run`, or with `dry_run` the plan."""

@overload
def grpo(*, dry_run: Literal[True], **settings: Any) -> dict[str, Any]: ...
@overload
def kto(
    *,
    config: str | os.PathLike[str] | None = None,
    model: str | os.PathLike[str] | torch.nn.Module | None = None,
    revision: str | None = None,
    base: str | os.PathLike[str] | None = None,
    tokenizer: str | os.PathLike[str] | SavesItself | None = None,
    chat_template: str | os.PathLike[str] | None = None,
    template_args: str | Sequence[str] | Mapping[str, Any] | None = None,
    context_length: int | None = None,
    image_size: int | None = None,
    fetch_images: bool = False,
    trust_remote_code: bool = False,
    tools: str
    | os.PathLike[str]
    | Callable[..., Any]
    | Sequence[str | os.PathLike[str] | Callable[..., Any]]
    | None = None,
    max_turns: int = 8,
    tool_timeout: float = 30,
    system: str | None = None,
    data: str | os.PathLike[str] | Iterable[Any] | HasRows | None = None,
    columns: str | Mapping[str, str] | Sequence[str | Mapping[str, str] | None] | None = None,
    prompt_template: str | str | Sequence[str | None] | None = None,
    encoding: str | str | Sequence[str | None] | None = None,
    skip_bad_rows: bool = False,
    weights: str | float | Sequence[float | None] | None = None,
    eval_data: str | os.PathLike[str] | Iterable[Any] | HasRows | None = None,
    eval_share: float | None = None,
    max_length: int | None = None,
    window: int | None = None,
    batch_size: int = 8,
    seed: int = 0,
    shuffle: bool = True,
    epochs: float = 1,
    steps: int | None = None,
    lr: float | None = None,
    schedule: Literal["cosine", "linear", "constant"] = "cosine",
    warmup: int | float | None = None,
    lr_floor: float = 0,
    optimizer: str | Callable[[list[torch.nn.Parameter], float], torch.optim.Optimizer] = "adamw",
    adam_beta1: float = 0.9,
    adam_beta2: float = 0.999,
    adam_epsilon: float = 1e-08,
    weight_decay: float = 0,
    max_grad_norm: float = 1,
    router_loss: float | None = None,
    adapter: Literal["lora", "dora", "eva", "cpt", "none"] | SavesItself = "lora",
    rank: int = 16,
    alpha: float = 32,
    rslora: bool = False,
    targets: str | Sequence[str | None] | None = None,
    lora_dropout: float = 0,
    rank_pattern: str | Sequence[str] | Mapping[str, int] | None = None,
    alpha_pattern: str | Sequence[str] | Mapping[str, float] | None = None,
    modules_to_save: str | Sequence[str | None] | None = None,
    train_tokens: str | Sequence[str | None] | None = None,
    quantize: Literal["none", "nf4"] = "none",
    eva_batches: int = 16,
    shots: int = 4,
    device: str = "auto",
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto",
    micro_tokens: int | None = None,
    recompute: bool | None = None,
    tile_mlps: bool | None = None,
    offload_activations: bool | None = None,
    kernels: str | Mapping[str, str] = "auto",
    plain: bool = False,
    nproc: int | None = None,
    devices: str | int | Sequence[int | None] | None = None,
    nodes: int = 1,
    node_rank: int | None = None,
    rendezvous: str | None = None,
    parallel: Literal["auto", "ddp", "fsdp"] = "auto",
    context_parallel: int | None = None,
    expert_parallel: int | None = None,
    shard_size: int | None = None,
    offload: bool = False,
    reduce_precision: Literal["fp32", "bf16"] = "fp32",
    max_restarts: int = 3,
    eval_every: int | None = None,
    eval_metric: str
    | os.PathLike[str]
    | Callable[..., Any]
    | Sequence[str | os.PathLike[str] | Callable[..., Any]]
    | None = None,
    eval_max_new_tokens: int | None = None,
    patience: int | None = None,
    out: str | os.PathLike[str] | None = None,
    save_every: int | None = None,
    save_minutes: float = 15,
    keep_last: int = 2,
    track: str
    | Literal["wandb", "tensorboard", "mlflow"]
    | Sequence[Literal["wandb", "tensorboard", "mlflow"] | None] = [],
    callbacks: str
    | Callable[[dict[str, Any]], object]
    | Sequence[str | Callable[[dict[str, Any]], object]]
    | None = None,
    dry_run: Literal[False] = False,
    memory: int | str | None = None,
    profile: bool = False,
    overwrite: bool = False,
    judge_endpoint: str | None = None,
    judge: str | None = None,
    beta: float = 0.1,
    good_weight: float = 1,
    bad_weight: float = 1,
) -> Run:
    """Tune a model on replies labelled good or bad. Returns the finished `Run`, or with `dry_run` the plan."""

@overload
def kto(*, dry_run: Literal[True], **settings: Any) -> dict[str, Any]: ...
@overload
def ppo(
    *,
    config: str | os.PathLike[str] | None = None,
    model: str | os.PathLike[str] | torch.nn.Module | None = None,
    revision: str | None = None,
    base: str | os.PathLike[str] | None = None,
    tokenizer: str | os.PathLike[str] | SavesItself | None = None,
    chat_template: str | os.PathLike[str] | None = None,
    template_args: str | Sequence[str] | Mapping[str, Any] | None = None,
    context_length: int | None = None,
    image_size: int | None = None,
    fetch_images: bool = False,
    trust_remote_code: bool = False,
    tools: str
    | os.PathLike[str]
    | Callable[..., Any]
    | Sequence[str | os.PathLike[str] | Callable[..., Any]]
    | None = None,
    max_turns: int = 8,
    tool_timeout: float = 30,
    system: str | None = None,
    data: str | os.PathLike[str] | Iterable[Any] | HasRows | None = None,
    columns: str | Mapping[str, str] | Sequence[str | Mapping[str, str] | None] | None = None,
    prompt_template: str | str | Sequence[str | None] | None = None,
    encoding: str | str | Sequence[str | None] | None = None,
    skip_bad_rows: bool = False,
    weights: str | float | Sequence[float | None] | None = None,
    eval_data: str | os.PathLike[str] | Iterable[Any] | HasRows | None = None,
    eval_share: float | None = None,
    max_length: int | None = None,
    window: int | None = None,
    batch_size: int = 8,
    seed: int = 0,
    shuffle: bool = True,
    epochs: float = 1,
    steps: int | None = None,
    lr: float | None = None,
    schedule: Literal["cosine", "linear", "constant"] = "cosine",
    warmup: int | float | None = None,
    lr_floor: float = 0,
    optimizer: str | Callable[[list[torch.nn.Parameter], float], torch.optim.Optimizer] = "adamw",
    adam_beta1: float = 0.9,
    adam_beta2: float = 0.999,
    adam_epsilon: float = 1e-08,
    weight_decay: float = 0,
    max_grad_norm: float = 1,
    router_loss: float | None = None,
    adapter: Literal["lora", "dora", "eva", "cpt", "none"] | SavesItself = "lora",
    rank: int = 16,
    alpha: float = 32,
    rslora: bool = False,
    targets: str | Sequence[str | None] | None = None,
    lora_dropout: float = 0,
    rank_pattern: str | Sequence[str] | Mapping[str, int] | None = None,
    alpha_pattern: str | Sequence[str] | Mapping[str, float] | None = None,
    modules_to_save: str | Sequence[str | None] | None = None,
    train_tokens: str | Sequence[str | None] | None = None,
    quantize: Literal["none", "nf4"] = "none",
    eva_batches: int = 16,
    shots: int = 4,
    device: str = "auto",
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto",
    micro_tokens: int | None = None,
    recompute: bool | None = None,
    tile_mlps: bool | None = None,
    offload_activations: bool | None = None,
    kernels: str | Mapping[str, str] = "auto",
    plain: bool = False,
    nproc: int | None = None,
    devices: str | int | Sequence[int | None] | None = None,
    nodes: int = 1,
    node_rank: int | None = None,
    rendezvous: str | None = None,
    parallel: Literal["auto", "ddp", "fsdp"] = "auto",
    context_parallel: int | None = None,
    expert_parallel: int | None = None,
    shard_size: int | None = None,
    offload: bool = False,
    reduce_precision: Literal["fp32", "bf16"] = "fp32",
    max_restarts: int = 3,
    eval_every: int | None = None,
    eval_metric: str
    | os.PathLike[str]
    | Callable[..., Any]
    | Sequence[str | os.PathLike[str] | Callable[..., Any]]
    | None = None,
    eval_max_new_tokens: int | None = None,
    patience: int | None = None,
    out: str | os.PathLike[str] | None = None,
    save_every: int | None = None,
    save_minutes: float = 15,
    keep_last: int = 2,
    track: str
    | Literal["wandb", "tensorboard", "mlflow"]
    | Sequence[Literal["wandb", "tensorboard", "mlflow"] | None] = [],
    callbacks: str
    | Callable[[dict[str, Any]], object]
    | Sequence[str | Callable[[dict[str, Any]], object]]
    | None = None,
    dry_run: Literal[False] = False,
    memory: int | str | None = None,
    profile: bool = False,
    overwrite: bool = False,
    judge_endpoint: str | None = None,
    judge: str | None = None,
    reward: str
    | os.PathLike[str]
    | Callable[..., Any]
    | Sequence[str | os.PathLike[str] | Callable[..., Any]]
    | None = None,
    reward_weights: str | float | Sequence[float | None] | None = None,
    group_size: int = 1,
    max_new_tokens: int = 256,
    temperature: float = 1,
    updates_per_rollout: int = 4,
    clip: float = 0.2,
    beta: float = 0.05,
    value_clip: float = 0.2,
    value_weight: float = 0.1,
    gamma: float = 1,
    gae_lambda: float = 0.95,
) -> Run:
    """Reinforce a model's own replies against a value head. Returns the finished `Run`, or with `dry_run` the plan."""

@overload
def ppo(*, dry_run: Literal[True], **settings: Any) -> dict[str, Any]: ...
def predict(
    model: str | os.PathLike[str] | torch.nn.Module,
    *,
    revision: str | None = None,
    base: str | os.PathLike[str] | None = None,
    tokenizer: str | os.PathLike[str] | SavesItself | None = None,
    chat_template: str | os.PathLike[str] | None = None,
    template_args: str | Sequence[str] | Mapping[str, Any] | None = None,
    context_length: int | None = None,
    image_size: int | None = None,
    fetch_images: bool = False,
    trust_remote_code: bool = False,
    tools: str
    | os.PathLike[str]
    | Callable[..., Any]
    | Sequence[str | os.PathLike[str] | Callable[..., Any]]
    | None = None,
    max_turns: int = 8,
    tool_timeout: float = 30,
    system: str | None = None,
    data: str | os.PathLike[str] | Iterable[Any] | HasRows | None = None,
    columns: str | Mapping[str, str] | Sequence[str | Mapping[str, str] | None] | None = None,
    prompt_template: str | str | Sequence[str | None] | None = None,
    encoding: str | str | Sequence[str | None] | None = None,
    skip_bad_rows: bool = False,
    checkpoint: int | str | None = None,
    judge_endpoint: str | None = None,
    judge: str | None = None,
    metric: str
    | os.PathLike[str]
    | Callable[..., Any]
    | Sequence[str | os.PathLike[str] | Callable[..., Any]]
    | None = None,
    choices: str | Sequence[str | None] | None = None,
    max_new_tokens: int | None = None,
    temperature: float = 0,
    seed: int = 0,
    device: str = "auto",
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto",
    plain: bool = False,
    nproc: int | None = None,
    devices: str | int | Sequence[int | None] | None = None,
    nodes: int = 1,
    node_rank: int | None = None,
    rendezvous: str | None = None,
    endpoint: str | None = None,
    concurrency: int = 8,
    request_timeout: float = 600,
    out: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    max_length: int | None = None,
    samples: int = 1,
    top_p: float = 1,
    keep: Literal["best", "passing", "pairs"] | None = None,
    hard_negatives: int | None = None,
    min_score: float | None = None,
) -> dict[str, Any]:
    """Write a model's or a run's reply to each record of `data` into the file `out`. Returns what `--json` prints."""

def preview(
    *,
    method: str | None = None,
    config: str | os.PathLike[str] | None = None,
    model: str | os.PathLike[str] | torch.nn.Module | None = None,
    revision: str | None = None,
    base: str | os.PathLike[str] | None = None,
    tokenizer: str | os.PathLike[str] | SavesItself | None = None,
    chat_template: str | os.PathLike[str] | None = None,
    template_args: str | Sequence[str] | Mapping[str, Any] | None = None,
    context_length: int | None = None,
    image_size: int | None = None,
    fetch_images: bool = False,
    trust_remote_code: bool = False,
    tools: str
    | os.PathLike[str]
    | Callable[..., Any]
    | Sequence[str | os.PathLike[str] | Callable[..., Any]]
    | None = None,
    max_turns: int = 8,
    tool_timeout: float = 30,
    system: str | None = None,
    data: str | os.PathLike[str] | Iterable[Any] | HasRows | None = None,
    columns: str | Mapping[str, str] | Sequence[str | Mapping[str, str] | None] | None = None,
    prompt_template: str | str | Sequence[str | None] | None = None,
    encoding: str | str | Sequence[str | None] | None = None,
    skip_bad_rows: bool = False,
    weights: str | float | Sequence[float | None] | None = None,
    eval_data: str | os.PathLike[str] | Iterable[Any] | HasRows | None = None,
    eval_share: float | None = None,
    max_length: int | None = None,
    window: int | None = None,
    batch_size: int = 8,
    seed: int = 0,
    shuffle: bool = True,
    max_new_tokens: int = 256,
) -> list[dict[str, Any]]:
    """Show what would be trained, by `method` if one is named."""

@overload
def rerank(
    *,
    config: str | os.PathLike[str] | None = None,
    model: str | os.PathLike[str] | torch.nn.Module | None = None,
    revision: str | None = None,
    base: str | os.PathLike[str] | None = None,
    tokenizer: str | os.PathLike[str] | SavesItself | None = None,
    chat_template: str | os.PathLike[str] | None = None,
    template_args: str | Sequence[str] | Mapping[str, Any] | None = None,
    context_length: int | None = None,
    image_size: int | None = None,
    fetch_images: bool = False,
    trust_remote_code: bool = False,
    tools: str
    | os.PathLike[str]
    | Callable[..., Any]
    | Sequence[str | os.PathLike[str] | Callable[..., Any]]
    | None = None,
    max_turns: int = 8,
    tool_timeout: float = 30,
    system: str | None = None,
    data: str | os.PathLike[str] | Iterable[Any] | HasRows | None = None,
    columns: str | Mapping[str, str] | Sequence[str | Mapping[str, str] | None] | None = None,
    prompt_template: str | str | Sequence[str | None] | None = None,
    encoding: str | str | Sequence[str | None] | None = None,
    skip_bad_rows: bool = False,
    weights: str | float | Sequence[float | None] | None = None,
    eval_data: str | os.PathLike[str] | Iterable[Any] | HasRows | None = None,
    eval_share: float | None = None,
    max_length: int | None = None,
    window: int | None = None,
    batch_size: int = 32,
    seed: int = 0,
    shuffle: bool = True,
    epochs: float = 1,
    steps: int | None = None,
    lr: float | None = None,
    schedule: Literal["cosine", "linear", "constant"] = "cosine",
    warmup: int | float | None = None,
    lr_floor: float = 0,
    optimizer: str | Callable[[list[torch.nn.Parameter], float], torch.optim.Optimizer] = "adamw",
    adam_beta1: float = 0.9,
    adam_beta2: float = 0.999,
    adam_epsilon: float = 1e-08,
    weight_decay: float = 0,
    max_grad_norm: float = 1,
    router_loss: float | None = None,
    adapter: Literal["lora", "dora", "eva", "cpt", "none"] | SavesItself = "lora",
    rank: int = 16,
    alpha: float = 32,
    rslora: bool = False,
    targets: str | Sequence[str | None] | None = None,
    lora_dropout: float = 0,
    rank_pattern: str | Sequence[str] | Mapping[str, int] | None = None,
    alpha_pattern: str | Sequence[str] | Mapping[str, float] | None = None,
    modules_to_save: str | Sequence[str | None] | None = None,
    train_tokens: str | Sequence[str | None] | None = None,
    quantize: Literal["none", "nf4"] = "none",
    eva_batches: int = 16,
    shots: int = 4,
    device: str = "auto",
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto",
    micro_tokens: int | None = None,
    recompute: bool | None = None,
    tile_mlps: bool | None = None,
    offload_activations: bool | None = None,
    kernels: str | Mapping[str, str] = "auto",
    plain: bool = False,
    nproc: int | None = None,
    devices: str | int | Sequence[int | None] | None = None,
    nodes: int = 1,
    node_rank: int | None = None,
    rendezvous: str | None = None,
    parallel: Literal["auto", "ddp", "fsdp"] = "auto",
    context_parallel: int | None = None,
    expert_parallel: int | None = None,
    shard_size: int | None = None,
    offload: bool = False,
    reduce_precision: Literal["fp32", "bf16"] = "fp32",
    max_restarts: int = 3,
    eval_every: int | None = None,
    eval_metric: str
    | os.PathLike[str]
    | Callable[..., Any]
    | Sequence[str | os.PathLike[str] | Callable[..., Any]]
    | None = None,
    eval_max_new_tokens: int | None = None,
    patience: int | None = None,
    out: str | os.PathLike[str] | None = None,
    save_every: int | None = None,
    save_minutes: float = 15,
    keep_last: int = 2,
    track: str
    | Literal["wandb", "tensorboard", "mlflow"]
    | Sequence[Literal["wandb", "tensorboard", "mlflow"] | None] = [],
    callbacks: str
    | Callable[[dict[str, Any]], object]
    | Sequence[str | Callable[[dict[str, Any]], object]]
    | None = None,
    dry_run: Literal[False] = False,
    memory: int | str | None = None,
    profile: bool = False,
    overwrite: bool = False,
    judge_endpoint: str | None = None,
    judge: str | None = None,
    random_negatives: int = 4,
) -> Run:
    """Train a model to score a query with a document. Returns the finished `Run`, or with `dry_run` the plan."""

@overload
def rerank(*, dry_run: Literal[True], **settings: Any) -> dict[str, Any]: ...
def resume(
    run: str | os.PathLike[str],
    *,
    device: str = "auto",
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto",
    micro_tokens: int | None = None,
    recompute: bool | None = None,
    tile_mlps: bool | None = None,
    offload_activations: bool | None = None,
    kernels: str | Mapping[str, str] = "auto",
    plain: bool = False,
    nproc: int | None = None,
    devices: str | int | Sequence[int | None] | None = None,
    nodes: int = 1,
    node_rank: int | None = None,
    rendezvous: str | None = None,
    parallel: Literal["auto", "ddp", "fsdp"] = "auto",
    context_parallel: int | None = None,
    expert_parallel: int | None = None,
    shard_size: int | None = None,
    offload: bool = False,
    reduce_precision: Literal["fp32", "bf16"] = "fp32",
    max_restarts: int = 3,
    model: str | os.PathLike[str] | torch.nn.Module | None = None,
    base: str | os.PathLike[str] | None = None,
    data: str | os.PathLike[str] | Iterable[Any] | HasRows | None = None,
    eval_data: str | os.PathLike[str] | Iterable[Any] | HasRows | None = None,
    chat_template: str | os.PathLike[str] | None = None,
    reward: str
    | os.PathLike[str]
    | Callable[..., Any]
    | Sequence[str | os.PathLike[str] | Callable[..., Any]]
    | None = None,
    tokenizer: str | os.PathLike[str] | SavesItself | None = None,
    callbacks: str
    | Callable[[dict[str, Any]], object]
    | Sequence[str | Callable[[dict[str, Any]], object]]
    | None = None,
    loss: str | Callable[[torch.Tensor], torch.Tensor] | None = None,
    optimizer: str | Callable[[list[torch.nn.Parameter], float], torch.optim.Optimizer] | None = None,
    eval_metric: str
    | os.PathLike[str]
    | Callable[..., Any]
    | Sequence[str | os.PathLike[str] | Callable[..., Any]]
    | None = None,
    tools: str
    | os.PathLike[str]
    | Callable[..., Any]
    | Sequence[str | os.PathLike[str] | Callable[..., Any]]
    | None = None,
    teacher: str | os.PathLike[str] | None = None,
    judge: str | None = None,
    judge_endpoint: str | None = None,
    sampler: str | None = None,
    sampler_folder: str | os.PathLike[str] | None = None,
    sampler_timeout: float | None = None,
    epochs: float | None = None,
) -> Run:
    """Go on from a run's last whole checkpoint. Takes the hardware options, and `epochs` to train a finished run on."""

@overload
def reward(
    *,
    config: str | os.PathLike[str] | None = None,
    model: str | os.PathLike[str] | torch.nn.Module | None = None,
    revision: str | None = None,
    base: str | os.PathLike[str] | None = None,
    tokenizer: str | os.PathLike[str] | SavesItself | None = None,
    chat_template: str | os.PathLike[str] | None = None,
    template_args: str | Sequence[str] | Mapping[str, Any] | None = None,
    context_length: int | None = None,
    image_size: int | None = None,
    fetch_images: bool = False,
    trust_remote_code: bool = False,
    tools: str
    | os.PathLike[str]
    | Callable[..., Any]
    | Sequence[str | os.PathLike[str] | Callable[..., Any]]
    | None = None,
    max_turns: int = 8,
    tool_timeout: float = 30,
    system: str | None = None,
    data: str | os.PathLike[str] | Iterable[Any] | HasRows | None = None,
    columns: str | Mapping[str, str] | Sequence[str | Mapping[str, str] | None] | None = None,
    prompt_template: str | str | Sequence[str | None] | None = None,
    encoding: str | str | Sequence[str | None] | None = None,
    skip_bad_rows: bool = False,
    weights: str | float | Sequence[float | None] | None = None,
    eval_data: str | os.PathLike[str] | Iterable[Any] | HasRows | None = None,
    eval_share: float | None = None,
    max_length: int | None = None,
    window: int | None = None,
    batch_size: int = 8,
    seed: int = 0,
    shuffle: bool = True,
    epochs: float = 1,
    steps: int | None = None,
    lr: float | None = None,
    schedule: Literal["cosine", "linear", "constant"] = "cosine",
    warmup: int | float | None = None,
    lr_floor: float = 0,
    optimizer: str | Callable[[list[torch.nn.Parameter], float], torch.optim.Optimizer] = "adamw",
    adam_beta1: float = 0.9,
    adam_beta2: float = 0.999,
    adam_epsilon: float = 1e-08,
    weight_decay: float = 0,
    max_grad_norm: float = 1,
    router_loss: float | None = None,
    adapter: Literal["lora", "dora", "eva", "cpt", "none"] | SavesItself = "lora",
    rank: int = 16,
    alpha: float = 32,
    rslora: bool = False,
    targets: str | Sequence[str | None] | None = None,
    lora_dropout: float = 0,
    rank_pattern: str | Sequence[str] | Mapping[str, int] | None = None,
    alpha_pattern: str | Sequence[str] | Mapping[str, float] | None = None,
    modules_to_save: str | Sequence[str | None] | None = None,
    train_tokens: str | Sequence[str | None] | None = None,
    quantize: Literal["none", "nf4"] = "none",
    eva_batches: int = 16,
    shots: int = 4,
    device: str = "auto",
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto",
    micro_tokens: int | None = None,
    recompute: bool | None = None,
    tile_mlps: bool | None = None,
    offload_activations: bool | None = None,
    kernels: str | Mapping[str, str] = "auto",
    plain: bool = False,
    nproc: int | None = None,
    devices: str | int | Sequence[int | None] | None = None,
    nodes: int = 1,
    node_rank: int | None = None,
    rendezvous: str | None = None,
    parallel: Literal["auto", "ddp", "fsdp"] = "auto",
    context_parallel: int | None = None,
    expert_parallel: int | None = None,
    shard_size: int | None = None,
    offload: bool = False,
    reduce_precision: Literal["fp32", "bf16"] = "fp32",
    max_restarts: int = 3,
    eval_every: int | None = None,
    eval_metric: str
    | os.PathLike[str]
    | Callable[..., Any]
    | Sequence[str | os.PathLike[str] | Callable[..., Any]]
    | None = None,
    eval_max_new_tokens: int | None = None,
    patience: int | None = None,
    out: str | os.PathLike[str] | None = None,
    save_every: int | None = None,
    save_minutes: float = 15,
    keep_last: int = 2,
    track: str
    | Literal["wandb", "tensorboard", "mlflow"]
    | Sequence[Literal["wandb", "tensorboard", "mlflow"] | None] = [],
    callbacks: str
    | Callable[[dict[str, Any]], object]
    | Sequence[str | Callable[[dict[str, Any]], object]]
    | None = None,
    dry_run: Literal[False] = False,
    memory: int | str | None = None,
    profile: bool = False,
    overwrite: bool = False,
    judge_endpoint: str | None = None,
    judge: str | None = None,
    centering: float = 0,
) -> Run:
    """Train a model to score replies, from pairs. Returns the finished `Run`, or with `dry_run` the plan."""

@overload
def reward(*, dry_run: Literal[True], **settings: Any) -> dict[str, Any]: ...
@overload
def sft(
    *,
    config: str | os.PathLike[str] | None = None,
    model: str | os.PathLike[str] | torch.nn.Module | None = None,
    revision: str | None = None,
    base: str | os.PathLike[str] | None = None,
    tokenizer: str | os.PathLike[str] | SavesItself | None = None,
    chat_template: str | os.PathLike[str] | None = None,
    template_args: str | Sequence[str] | Mapping[str, Any] | None = None,
    context_length: int | None = None,
    image_size: int | None = None,
    fetch_images: bool = False,
    trust_remote_code: bool = False,
    tools: str
    | os.PathLike[str]
    | Callable[..., Any]
    | Sequence[str | os.PathLike[str] | Callable[..., Any]]
    | None = None,
    max_turns: int = 8,
    tool_timeout: float = 30,
    system: str | None = None,
    data: str | os.PathLike[str] | Iterable[Any] | HasRows | None = None,
    columns: str | Mapping[str, str] | Sequence[str | Mapping[str, str] | None] | None = None,
    prompt_template: str | str | Sequence[str | None] | None = None,
    encoding: str | str | Sequence[str | None] | None = None,
    skip_bad_rows: bool = False,
    weights: str | float | Sequence[float | None] | None = None,
    eval_data: str | os.PathLike[str] | Iterable[Any] | HasRows | None = None,
    eval_share: float | None = None,
    max_length: int | None = None,
    window: int | None = None,
    batch_size: int = 8,
    seed: int = 0,
    shuffle: bool = True,
    epochs: float = 1,
    steps: int | None = None,
    lr: float | None = None,
    schedule: Literal["cosine", "linear", "constant"] = "cosine",
    warmup: int | float | None = None,
    lr_floor: float = 0,
    optimizer: str | Callable[[list[torch.nn.Parameter], float], torch.optim.Optimizer] = "adamw",
    adam_beta1: float = 0.9,
    adam_beta2: float = 0.999,
    adam_epsilon: float = 1e-08,
    weight_decay: float = 0,
    max_grad_norm: float = 1,
    router_loss: float | None = None,
    adapter: Literal["lora", "dora", "eva", "cpt", "none"] | SavesItself = "lora",
    rank: int = 16,
    alpha: float = 32,
    rslora: bool = False,
    targets: str | Sequence[str | None] | None = None,
    lora_dropout: float = 0,
    rank_pattern: str | Sequence[str] | Mapping[str, int] | None = None,
    alpha_pattern: str | Sequence[str] | Mapping[str, float] | None = None,
    modules_to_save: str | Sequence[str | None] | None = None,
    train_tokens: str | Sequence[str | None] | None = None,
    quantize: Literal["none", "nf4"] = "none",
    eva_batches: int = 16,
    shots: int = 4,
    device: str = "auto",
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto",
    micro_tokens: int | None = None,
    recompute: bool | None = None,
    tile_mlps: bool | None = None,
    offload_activations: bool | None = None,
    kernels: str | Mapping[str, str] = "auto",
    plain: bool = False,
    nproc: int | None = None,
    devices: str | int | Sequence[int | None] | None = None,
    nodes: int = 1,
    node_rank: int | None = None,
    rendezvous: str | None = None,
    parallel: Literal["auto", "ddp", "fsdp"] = "auto",
    context_parallel: int | None = None,
    expert_parallel: int | None = None,
    shard_size: int | None = None,
    offload: bool = False,
    reduce_precision: Literal["fp32", "bf16"] = "fp32",
    max_restarts: int = 3,
    eval_every: int | None = None,
    eval_metric: str
    | os.PathLike[str]
    | Callable[..., Any]
    | Sequence[str | os.PathLike[str] | Callable[..., Any]]
    | None = None,
    eval_max_new_tokens: int | None = None,
    patience: int | None = None,
    out: str | os.PathLike[str] | None = None,
    save_every: int | None = None,
    save_minutes: float = 15,
    keep_last: int = 2,
    track: str
    | Literal["wandb", "tensorboard", "mlflow"]
    | Sequence[Literal["wandb", "tensorboard", "mlflow"] | None] = [],
    callbacks: str
    | Callable[[dict[str, Any]], object]
    | Sequence[str | Callable[[dict[str, Any]], object]]
    | None = None,
    dry_run: Literal[False] = False,
    memory: int | str | None = None,
    profile: bool = False,
    overwrite: bool = False,
    judge_endpoint: str | None = None,
    judge: str | None = None,
    loss: str | Callable[[torch.Tensor], torch.Tensor] = "nll",
) -> Run:
    """Fine-tune a model on example replies. Returns the finished `Run`, or with `dry_run` the plan."""

@overload
def sft(*, dry_run: Literal[True], **settings: Any) -> dict[str, Any]: ...
def split(
    *,
    data: str | os.PathLike[str] | Iterable[Any] | HasRows | None = None,
    out: str | os.PathLike[str] | None = None,
    test_share: float = 0.1,
    seed: int = 0,
    columns: str | Mapping[str, str] | Sequence[str | Mapping[str, str] | None] | None = None,
    prompt_template: str | str | Sequence[str | None] | None = None,
    encoding: str | str | Sequence[str | None] | None = None,
    skip_bad_rows: bool = False,
    overwrite: bool = False,
) -> dict[str, Any]:
    """Write `data` into the folder `out` as train.jsonl and test.jsonl. Returns what `--json` prints."""

def sweep(
    method: str,
    *,
    grid: Grid,
    config: str | os.PathLike[str] | None = None,
    model: str | os.PathLike[str] | torch.nn.Module | None = None,
    revision: str | None = None,
    base: str | os.PathLike[str] | None = None,
    tokenizer: str | os.PathLike[str] | SavesItself | None = None,
    chat_template: str | os.PathLike[str] | None = None,
    template_args: str | Sequence[str] | Mapping[str, Any] | None = None,
    context_length: int | None = None,
    image_size: int | None = None,
    fetch_images: bool = False,
    trust_remote_code: bool = False,
    tools: str
    | os.PathLike[str]
    | Callable[..., Any]
    | Sequence[str | os.PathLike[str] | Callable[..., Any]]
    | None = None,
    max_turns: int = 8,
    tool_timeout: float = 30,
    system: str | None = None,
    data: str | os.PathLike[str] | Iterable[Any] | HasRows | None = None,
    columns: str | Mapping[str, str] | Sequence[str | Mapping[str, str] | None] | None = None,
    prompt_template: str | str | Sequence[str | None] | None = None,
    encoding: str | str | Sequence[str | None] | None = None,
    skip_bad_rows: bool = False,
    weights: str | float | Sequence[float | None] | None = None,
    eval_data: str | os.PathLike[str] | Iterable[Any] | HasRows | None = None,
    eval_share: float | None = None,
    max_length: int | None = None,
    window: int | None = None,
    batch_size: int = 8,
    seed: int = 0,
    shuffle: bool = True,
    epochs: float = 1,
    steps: int | None = None,
    lr: float | None = None,
    schedule: Literal["cosine", "linear", "constant"] = "cosine",
    warmup: int | float | None = None,
    lr_floor: float = 0,
    optimizer: str | Callable[[list[torch.nn.Parameter], float], torch.optim.Optimizer] = "adamw",
    adam_beta1: float = 0.9,
    adam_beta2: float = 0.999,
    adam_epsilon: float = 1e-08,
    weight_decay: float = 0,
    max_grad_norm: float = 1,
    router_loss: float | None = None,
    adapter: Literal["lora", "dora", "eva", "cpt", "none"] | SavesItself = "lora",
    rank: int = 16,
    alpha: float = 32,
    rslora: bool = False,
    targets: str | Sequence[str | None] | None = None,
    lora_dropout: float = 0,
    rank_pattern: str | Sequence[str] | Mapping[str, int] | None = None,
    alpha_pattern: str | Sequence[str] | Mapping[str, float] | None = None,
    modules_to_save: str | Sequence[str | None] | None = None,
    train_tokens: str | Sequence[str | None] | None = None,
    quantize: Literal["none", "nf4"] = "none",
    eva_batches: int = 16,
    shots: int = 4,
    device: str = "auto",
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto",
    micro_tokens: int | None = None,
    recompute: bool | None = None,
    tile_mlps: bool | None = None,
    offload_activations: bool | None = None,
    kernels: str | Mapping[str, str] = "auto",
    plain: bool = False,
    nproc: int | None = None,
    devices: str | int | Sequence[int | None] | None = None,
    nodes: int = 1,
    node_rank: int | None = None,
    rendezvous: str | None = None,
    parallel: Literal["auto", "ddp", "fsdp"] = "auto",
    context_parallel: int | None = None,
    expert_parallel: int | None = None,
    shard_size: int | None = None,
    offload: bool = False,
    reduce_precision: Literal["fp32", "bf16"] = "fp32",
    max_restarts: int = 3,
    eval_every: int | None = None,
    eval_metric: str
    | os.PathLike[str]
    | Callable[..., Any]
    | Sequence[str | os.PathLike[str] | Callable[..., Any]]
    | None = None,
    eval_max_new_tokens: int | None = None,
    patience: int | None = None,
    out: str | os.PathLike[str] | None = None,
    save_every: int | None = None,
    save_minutes: float = 15,
    keep_last: int = 2,
    track: str
    | Literal["wandb", "tensorboard", "mlflow"]
    | Sequence[Literal["wandb", "tensorboard", "mlflow"] | None] = [],
    callbacks: str
    | Callable[[dict[str, Any]], object]
    | Sequence[str | Callable[[dict[str, Any]], object]]
    | None = None,
    dry_run: bool = False,
    memory: int | str | None = None,
    profile: bool = False,
    overwrite: bool = False,
    judge_endpoint: str | None = None,
    judge: str | None = None,
    **settings: Any,
) -> dict[str, Any]:
    """Train one run for each point of the `grid`, such as `{"lr": [1e-4, 3e-4]}`, in the folder `out`."""
