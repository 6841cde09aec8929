"""The keys that the table cannot translate one by one, because several make one setting or a value changes form."""

import re
from math import isqrt
from pathlib import Path

from tunefork._peers.differences import reject_meaningful_nulls, reject_targets_on_experts
from tunefork._peers.ledger import Ledger, words
from tunefork._peers.translation import DPO_VARIANTS

_TRACKERS = ("wandb", "tensorboard", "mlflow")
_BUILT_IN_REWARDS = {"accuracy_reward": "math"}
_FUSING_PLUGINS = ("LigerPlugin", "CutCrossEntropyPlugin")
_OF_AN_MLP = re.compile(r"gate|up|down|mlp|expert|\bw[123]\b")
_ADAPTERS = {"lora": "lora", "qlora": "lora", "full": "none", "none": "none", "": "none"}


def apply_rules(ledger: Ledger, trainer: str, world_size: int) -> None:
    _batch_size(ledger, world_size)
    for rule in (_adapter, _schedule, _precision, _sharding, _trackers, _template, _thinking, _plugins, _images):
        rule(ledger)
    if ledger.method == "sft":
        _trained_turns(ledger)
    elif ledger.method == "dpo":
        _preference_loss(ledger, trainer)
    elif ledger.method in ("grpo", "ppo"):
        _rewards(ledger)
    reject_meaningful_nulls(ledger)


def _batch_size(ledger: Ledger, world_size: int) -> None:
    names = ("per_device_train_batch_size", "micro_batch_size", "gradient_accumulation_steps", "num_processes")
    per_device = ledger.count(*names[:2], default=1 if ledger.peer == "axolotl" else 8)
    size = per_device * ledger.count("gradient_accumulation_steps", default=1)
    if ledger.peer == "axolotl" and ledger.keys("batch_size"):
        size = ledger.count("batch_size", default=size)
        ledger.credit("batch_size", "batch_size")
    if world_size > 1:
        ledger.waive("--world-size takes its place", "num_processes")
    elif not ledger.keys("num_processes"):
        ledger.notes.append("batch_size is that of one device. If the run had more, migrate again with --world-size.")
    ranks = world_size if world_size > 1 else ledger.count("num_processes", default=1)
    # The ranks that split a sequence or a layer between them read the same records.
    sharing = ledger.count("context_parallel_size", "sequence_parallel_degree", default=1)
    size *= max(1, ranks // (sharing * ledger.count("tensor_parallel_size", default=1)))
    if ledger.method == "grpo":
        # There a batch counts completions, and here prompts.
        group = ledger.count("num_generations", default=8)
        if size % group:
            ledger.notes.append(f"A step's {size} completions are not whole groups of {group}, so it is rounded up.")
        size = -(-size // group)
    ledger.translate("batch_size", size, *names)


def _adapter(ledger: Ledger) -> None:
    name, default = {
        "trl": ("use_peft", False),
        "axolotl": ("adapter", "none"),
        "llama-factory": ("finetuning_type", "lora"),
    }[ledger.peer]
    given = ledger.get(name, default=default)
    kind = str(given).lower()
    kind = {"true": "lora", "false": "none"}.get(kind, kind)
    if kind not in _ADAPTERS:
        ledger.reject(f"there is no {given!r}; LoRA stands in for it", name)
    ledger.translate("adapter", _ADAPTERS.get(kind, "lora"), name)
    if kind == "qlora":
        ledger.translate("quantize", "nf4", name)
    dora = ("use_dora", "peft_use_dora")
    if ledger.settings["adapter"] == "none":
        ledger.waive("the run has no adapter", *dora)
        return
    ledger.translate("adapter", "dora" if ledger.get(*dora) else "lora", *dora)
    _targets(ledger)
    if ledger.peer == "llama-factory" and not ledger.keys("lora_alpha"):
        ledger.settings["alpha"] = 2 * ledger.count("lora_rank", default=8)


def _targets(ledger: Ledger) -> None:
    names = ("lora_target_modules", "lora_target", "target_modules")
    given = ledger.get(*names, default="all" if ledger.peer == "llama-factory" else None)
    if ledger.get("lora_target_linear") or words(given) in (["all"], ["all-linear"]):
        ledger.translate("targets", None, "lora_target_linear", *names)
        reject_targets_on_experts(ledger, "lora_target_linear", *names)
        return
    ledger.waive("it is switched off", "lora_target_linear")
    # peft takes one string as a pattern for the whole name, and TRL makes one string of a list of one.
    one = given[0] if isinstance(given, list) and len(given) == 1 else given
    if isinstance(one, str) and any(sign in one for sign in "*|\\(["):
        ledger.translate("targets", [f"re:{one}"], *names)
    elif given:
        ledger.translate("targets", words(given), *names)
    if _OF_AN_MLP.search(str(given)):
        reject_targets_on_experts(ledger, *names)


def _schedule(ledger: Ledger) -> None:
    names = ("warmup_steps", "warmup_ratio")
    if ledger.get("lr_scheduler_type", "lr_scheduler") == "constant":
        ledger.waive("the constant schedule has no warm-up there", *names)
        ledger.settings["warmup"] = 0
    elif ledger.keys(*names):
        if ledger.get("warmup_steps"):
            ledger.waive("warmup_steps takes its place", "warmup_ratio")
        elif ledger.get("warmup_ratio") == 1:
            ledger.reject("a warm-up's share is below 1", "warmup_ratio")
            return
        ledger.translate("warmup", ledger.get("warmup_steps") or ledger.get("warmup_ratio", default=0), *names)
    floor, lr = ledger.get("lr_scheduler_kwargs.min_lr"), ledger.get("learning_rate")
    if isinstance(floor, int | float) and isinstance(lr, int | float) and lr:
        ledger.translate("lr_floor", round(floor / lr, 12), "lr_scheduler_kwargs.min_lr")


def _precision(ledger: Ledger) -> None:
    names = ("bf16", "pure_bf16", "fp16")
    if ledger.get("bf16") == "auto":
        ledger.translate("precision", "auto", *names)
    elif ledger.get("bf16") or ledger.get("pure_bf16"):
        ledger.translate("precision", "bf16", *names)
    elif ledger.get("fp16"):
        ledger.translate("precision", "fp16", *names)
    elif ledger.keys("bf16"):
        ledger.translate("precision", "fp32", *names)


def _sharding(ledger: Ledger) -> None:
    options = ledger.open_keys("fsdp_config.")
    if not (ledger.get("fsdp") or ledger.get("fsdp_version") or (options and ledger.peer == "axolotl")):
        ledger.waive("FSDP is off", *options)
        return
    ledger.translate("parallel", "fsdp", "fsdp", "fsdp_version")
    offloading = [key for key in options if key.endswith(("offload_params", "cpu_offload")) and ledger.get(key)]
    if offloading or "offload" in str(ledger.get("fsdp")):
        ledger.translate("offload", True, *offloading)
    if "hybrid" in str([ledger.get(key) for key in ("fsdp", *options)]).lower():
        ledger.notes.append("The model is sharded over all ranks. For hybrid sharding, set shard_size.")
    ledger.waive("tunefork wraps, loads and saves the shards itself", *ledger.open_keys("fsdp_config."))


def _trackers(ledger: Ledger) -> None:
    asked = [word for word in words(ledger.get("report_to")) if word.lower() not in ("none", "false")]
    switches = [f"use_{tracker}" for tracker in _TRACKERS]
    asked += [tracker for tracker in _TRACKERS if ledger.get(f"use_{tracker}")]
    if ledger.get("wandb_project"):
        asked.append("wandb")
        ledger.reject("the run is tracked, but set WANDB_PROJECT to name the project", "wandb_project")
    if lacking := [word for word in asked if word not in _TRACKERS]:
        ledger.reject(f"the trackers are {', '.join(_TRACKERS)}, not {', '.join(lacking)}", "report_to")
    if trackers := [tracker for tracker in _TRACKERS if tracker in asked]:
        ledger.translate("track", trackers, "report_to", "wandb_project", *switches)
    else:
        ledger.waive("no tracker is used unless `track` names one", "report_to", *switches)


def _template(ledger: Ledger) -> None:
    path = str(ledger.get("chat_template_path", default=""))
    if Path(path).suffix in (".jinja", ".j2"):
        ledger.translate("chat_template", path, "chat_template_path")
    else:
        ledger.reject("save that model's template as a Jinja file, and give it as chat_template", "chat_template_path")


def _thinking(ledger: Ledger) -> None:
    if ledger.peer != "llama-factory" or not isinstance(thinks := ledger.get("enable_thinking"), bool):
        return
    ledger.translate("template_args", {"enable_thinking": thinks}, "enable_thinking")
    if not thinks:
        ledger.notes.append("LLaMA-Factory then removes each reply's reasoning. Here such a record is refused.")


def _plugins(ledger: Ledger) -> None:
    if all(plugin.endswith(_FUSING_PLUGINS) for plugin in words(ledger.get("plugins"))):
        ledger.waive("layers and the loss are fused already", "plugins")


def _images(ledger: Ledger) -> None:
    if ledger.keys("image_max_pixels"):
        ledger.translate("image_size", isqrt(ledger.count("image_max_pixels", default=768**2)), "image_max_pixels")
    for name, part in (("freeze_vision_tower", "tower"), ("freeze_multi_modal_projector", "projector")):
        if ledger.get(name) is not False:
            ledger.waive(f"the {part} is frozen by default", name)
        elif ledger.settings["adapter"] == "none":
            ledger.reject(f"the {part} trains only beside an adapter", name)
        else:
            ledger.translate("targets", [*(ledger.settings.get("targets") or ["text"]), part], name)


def _trained_turns(ledger: Ledger) -> None:
    if ledger.get("completion_only_loss") is False:
        ledger.reject("a prompt is never trained", "completion_only_loss")
    if ledger.peer == "trl" and not ledger.get("assistant_only_loss"):
        ledger.notes.append("On conversations TRL trains the user's turns too. tunefork trains only the replies.")
    if ledger.get("stage") == "pt" and not ledger.keys("packing"):
        ledger.notes.append("There pre-training packs documents into the rows of a batch. Here a batch counts windows.")


def _preference_loss(ledger: Ledger, trainer: str) -> None:
    names = words(ledger.get("loss_type", "pref_loss")) or [trainer if trainer in DPO_VARIANTS else "sigmoid"]
    if trainer == "cpo" and names == ["sigmoid"]:
        names = ["cpo"]
    weights = words(ledger.get("loss_weights")) or ["1"] * len(names)
    if len(weights) != len(names):
        ledger.reject("it needs one weight for each loss", "loss_weights")
        weights = ["1"] * len(names)
    terms = [
        name if weight in ("1", "1.0") else f"{name}={weight}" for name, weight in zip(names, weights, strict=True)
    ]
    nll = ledger.get("pref_ftx", "rpo_alpha")
    if trainer in ("cpo", "simpo"):
        # TRL's CPO trainer adds this much NLL to any loss. Our cpo has it built in, with weight 1.
        nll = ledger.get("cpo_alpha", default=1)
        if names == ["cpo"]:
            if nll != 1:
                ledger.reject("cpo adds the NLL with weight 1", "cpo_alpha")
            nll = 0
        ledger.credit("loss", "cpo_alpha")
    terms += [f"sft={nll}"] if nll else []
    ledger.translate("loss", ",".join(terms), "loss_type", "pref_loss", "loss_weights", "pref_ftx", "rpo_alpha")
    if "robust" in names and not ledger.keys("label_smoothing"):
        ledger.settings["label_smoothing"] = 0
    if "simpo" not in names:
        ledger.waive("the loss is not simpo", "simpo_gamma")


def _rewards(ledger: Ledger) -> None:
    models = ("reward_model_name_or_path", "reward_model")
    functions = words(ledger.get("reward_funcs"))
    rewards = [*words(ledger.get(*models)), *map(_reward, functions)]
    if lacking := [name for name in functions if not _reward(name)]:
        ledger.reject(f"{', '.join(lacking)} is not built in: give it as FILE.py:FUNCTION", "reward_funcs")
    if any(rewards):
        ledger.translate("reward", [reward for reward in rewards if reward], "reward_funcs", *models)
    weights = ledger.get("reward_weights")
    if isinstance(weights, list) and len(weights) == len(rewards) and any(rewards):
        kept = [weight for weight, reward in zip(weights, rewards, strict=True) if reward]
        ledger.translate("reward_weights", kept, "reward_weights")
    else:
        ledger.reject("it needs one weight for each reward that carries over", "reward_weights")
    if ledger.method == "ppo":
        ledger.notes.append("PPO's KL weight is fixed, and its reward model must be one that transformers loads.")


def _reward(name: str) -> str:
    """Our name for a reward function; empty if there is none."""
    if name in _BUILT_IN_REWARDS:
        return _BUILT_IN_REWARDS[name]
    module, _, function = name.rpartition(".")
    return name if "/" in name else f"{module.replace('.', '/')}.py:{function}" if module else ""
