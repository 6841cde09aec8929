"""Train with TRL's SFTTrainer on the tokens, and from the first weights, that tunefork uses."""

import json
import sys
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import SFTConfig, SFTTrainer
from trl.trainer.utils import disable_dropout_in_model

from benchmarks.children.trl_metrics import StepLog
from benchmarks.search import BATCH_SIZE, TrlSettings
from benchmarks.sft_workload import SftWorkload

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_IGNORED = -100


class CountingTrainer(SFTTrainer):
    """Logs the number of tokens that TRL itself averages each step's loss over."""

    step_log: StepLog

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> tuple[list, torch.Tensor]:
        batches, trained_tokens = super().get_batch_samples(*args, **kwargs)
        self.step_log.extras["trained_tokens"] = trained_tokens.long()
        return batches, trained_tokens


def _model(work: SftWorkload) -> torch.nn.Module:
    # Trained weights are fp32 on both sides; frozen ones are kept in the precision of the products.
    dtype = _DTYPES[work.precision] if work.first_adapter else torch.float32
    model = AutoModelForCausalLM.from_pretrained(work.model, dtype=dtype)
    if work.first_adapter:
        model = PeftModel.from_pretrained(model, work.first_adapter, is_trainable=True)
    disable_dropout_in_model(model)
    return model


def _dataset(work: SftWorkload, grouped: bool) -> Dataset:
    rows = []
    for step in work.steps():
        for sequence in sorted(step, key=lambda sequence: -len(sequence["ids"])) if grouped else step:
            ids, trained = sequence["ids"], sequence["trained"]
            labels = [token if is_target else _IGNORED for token, is_target in zip(ids, trained, strict=True)]
            rows.append({"input_ids": ids, "labels": labels})
    return Dataset.from_list(rows)


def _config(work: SftWorkload, settings: TrlSettings | None) -> SFTConfig:
    tuned = settings and {
        "per_device_train_batch_size": settings.micro_batch,
        "gradient_accumulation_steps": BATCH_SIZE // settings.micro_batch,
        "activation_checkpointing": settings.checkpointing,
        "padding_free": settings.padding_free,
    }
    return SFTConfig(
        output_dir=str(work.folder / "trl"),
        use_cpu=work.device_type == "cpu",
        bf16=work.precision == "bf16",
        fp16=work.precision == "fp16",
        # The same work: nothing cut, no step reordered, no router loss. AdamW and clipping agree by default.
        max_length=None,
        train_sampling_strategy="sequential",
        router_aux_loss_coef=0.0,
        num_train_epochs=1,
        learning_rate=work.lr,
        lr_scheduler_type="constant",
        logging_steps=1,
        logging_nan_inf_filter=False,
        save_strategy="no",
        report_to="none",
        **(tuned or {"per_device_train_batch_size": BATCH_SIZE}),
    )


def train(work: SftWorkload, settings: TrlSettings | None, metrics: Path, time_limit: float | None) -> None:
    config = _config(work, settings)
    if config.device.type != work.device_type:
        sys.exit(f"TRL chose {config.device.type}, and tunefork runs on {work.device_type}.")
    trainer = CountingTrainer(
        _model(work),
        config,
        train_dataset=_dataset(work, grouped=bool(settings and settings.grouped)),
        processing_class=AutoTokenizer.from_pretrained(work.model),
    )
    trainer.step_log = StepLog(metrics, time_limit)
    trainer.add_callback(trainer.step_log)
    trainer.train()
    trainer.save_model()  # tunefork saves too, and the whole process is also timed.


if __name__ == "__main__":
    job = json.loads(sys.argv[1])
    work = SftWorkload(**job["work"] | {"folder": Path(job["work"]["folder"])})
    train(work, job["settings"] and TrlSettings(**job["settings"]), Path(job["metrics"]), job["time_limit"])
