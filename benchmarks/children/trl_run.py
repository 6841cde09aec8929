"""Train with TRL on the tokens, and from the first weights, that tunefork uses."""

import json
import sys
from dataclasses import replace
from typing import Any

import torch
from datasets import Dataset
from peft import PeftConfig, load_peft_weights, set_peft_model_state_dict
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoProcessor, AutoTokenizer, Trainer
from trl.trainer.utils import disable_dropout_in_model

from benchmarks.children.trl_metrics import StepLog
from benchmarks.children.trl_trainers import TRAINERS
from benchmarks.trl_settings import TrlSettings
from benchmarks.workload import Row, Workload

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
DEFAULTS = TrlSettings(micro_batch=8, checkpointing=True)


def _rows(work: Workload, grouped: bool) -> list[Row]:
    def longest(row: Row) -> int:
        return max(len(sequence["ids"]) for sequence in row)

    return [row for step in work.steps() for row in (sorted(step, key=longest, reverse=True) if grouped else step)]


def _common_config(work: Workload, settings: TrlSettings, items_per_step: int) -> dict[str, Any]:
    """AdamW and clipping agree with tunefork's by default."""
    return {
        "output_dir": str(work.folder / "trl"),
        "use_cpu": work.device_type == "cpu",
        "bf16": work.precision == "bf16",
        "fp16": work.precision == "fp16",
        "per_device_train_batch_size": settings.micro_batch,
        "gradient_accumulation_steps": items_per_step // settings.micro_batch,
        "activation_checkpointing": settings.checkpointing,
        "use_liger_kernel": settings.liger,
        "router_aux_loss_coef": 0.0,
        "num_train_epochs": 1,
        "learning_rate": work.lr,
        "lr_scheduler_type": "constant",
        "logging_steps": 1,
        "logging_nan_inf_filter": False,
        "save_strategy": "no",
        "report_to": "none",
    }


def _trainer(work: Workload, settings: TrlSettings, log: StepLog) -> Trainer:
    kind, adapter = TRAINERS[work.method_name], work.first_adapter
    config = kind.configured(settings, **_common_config(work, settings, work.method.batch_size * kind.items_per_row))
    if config.device.type != work.device_type:
        sys.exit(f"TRL chose {config.device.type}, and tunefork runs on {work.device_type}.")
    # Trained weights are fp32 on both sides; frozen ones are kept in the precision of the products.
    dtype = _DTYPES[work.precision] if adapter else torch.float32
    attention = "flash_attention_2" if settings.flash_attention else None
    rows, has_images = _rows(work, settings.grouped), work.has_images
    config.remove_unused_columns &= not has_images
    trainer = kind(
        log,
        model=(AutoModelForImageTextToText if has_images else AutoModelForCausalLM).from_pretrained(
            work.model, dtype=dtype, attn_implementation=attention
        ),
        args=config,
        train_dataset=Dataset.from_list(
            [kind.record(row) | ({"row": n} if has_images else {}) for n, row in enumerate(rows)]
        ),
        processing_class=AutoProcessor.from_pretrained(work.first_run / "model")
        if has_images
        else AutoTokenizer.from_pretrained(work.model),
        # Given a model that has its adapter already, TRL would run a copy of the adapter in each reference pass.
        peft_config=adapter and replace(PeftConfig.from_pretrained(adapter), inference_mode=False),
        **{"teacher": work.teacher} if work.teacher else {},
    )
    if adapter:
        set_peft_model_state_dict(trainer.model, load_peft_weights(str(adapter), device="cpu"))
    if has_images:
        _add_pixels(trainer, rows)
    disable_dropout_in_model(trainer.model)
    return trainer


def _add_pixels(trainer: Any, rows: list[Row]) -> None:
    """They are made before the clock starts, which tunefork's are not. All images must have one size."""
    from PIL import Image

    collate, process = trainer.data_collator, trainer.processing_class.image_processor
    pixels = [process([[Image.open(each["file"]) for each in row[0]["images"]]], return_tensors="pt") for row in rows]

    def with_pixels(records: list[dict[str, Any]]) -> dict[str, Any]:
        own = [pixels[record["row"]] for record in records] * len(rows[0])
        return collate(records) | {name: torch.cat([each[name] for each in own]) for name in own[0]}

    trainer.data_collator = with_pixels


def train(work: Workload, settings: TrlSettings, log: StepLog) -> Trainer:
    try:
        trainer = _trainer(work, settings, log)
        trainer.train()
    finally:
        log.stop_alarm()
    return trainer


if __name__ == "__main__":
    work = Workload.from_json(sys.argv[1])
    settings = TrlSettings(**json.loads(sys.argv[2])) if sys.argv[2:] else DEFAULTS
    # tunefork saves too, and the whole process is also timed.
    train(work, settings, StepLog(work.trl_metrics)).save_model()
