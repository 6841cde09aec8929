"""TRL's trainers, changed only to take tunefork's tokens and to count what they train on."""

import json
import sys
from runpy import run_path
from typing import Any, cast

import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM
from trl import DPOConfig, DPOTrainer, GRPOConfig, GRPOTrainer, SFTConfig, SFTTrainer
from trl.chat_template_utils import qwen3_template
from trl.experimental.gkd import GKDConfig, GKDTrainer
from trl.trainer.distillation_trainer import _chunked_divergence_loss
from trl.trainer.sft_trainer import DataCollatorForLanguageModeling

from benchmarks.children.trl_metrics import StepLog
from benchmarks.methods import DPO_BETA, EPISODE_TOKENS, GROUP_SIZE, GRPO_LOSS, MAX_TURNS, NEW_TOKENS, TOOLS
from benchmarks.reward import place_in_group
from benchmarks.trl_settings import TrlSettings
from benchmarks.workload import Row

_IGNORED = -100
_PAGE = 32
# Nothing is cut, and no record moves to another step.
_AS_GIVEN: dict[str, Any] = {"max_length": None, "train_sampling_strategy": "sequential"}


class Logged:
    """Each trainer also says how its config and its records are made."""

    items_per_row = 1

    def __init__(self, step_log: StepLog, **arguments: Any) -> None:
        self.step_log = step_log
        super().__init__(**arguments | {"callbacks": [step_log]})


class Sft(Logged, SFTTrainer):
    @staticmethod
    def configured(settings: TrlSettings, **common: Any) -> SFTConfig:
        return SFTConfig(**common, **_AS_GIVEN, padding_free=settings.padding_free)

    @staticmethod
    def record(row: Row) -> dict[str, Any]:
        ids, trained = row[0]["ids"], row[0]["trained"]
        labels = [token if is_target else _IGNORED for token, is_target in zip(ids, trained, strict=True)]
        return {"input_ids": ids, "labels": labels}

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> tuple[list, Any]:
        batches, trained_tokens = super().get_batch_samples(*args, **kwargs)
        self.step_log.counts["trained_tokens"] += trained_tokens
        return batches, trained_tokens


class Dpo(Logged, DPOTrainer):
    @staticmethod
    def configured(settings: TrlSettings, **common: Any) -> DPOConfig:
        return DPOConfig(
            **common, **_AS_GIVEN, loss_type=["sigmoid"], beta=DPO_BETA, precompute_ref_log_probs=settings.precompute
        )

    @staticmethod
    def record(row: Row) -> dict[str, Any]:
        (prompt, chosen), (other_prompt, rejected) = map(_prompt_and_reply, row)
        if prompt != other_prompt:
            sys.exit(f"TRL needs one prompt for both replies, and those of row {row[0]['row']} differ.")
        return {"prompt_ids": prompt, "chosen_ids": chosen, "rejected_ids": rejected}

    def _prepare_dataset(self, dataset: Dataset, *_: Any) -> Dataset:
        return dataset

    def _precompute_ref_logps(self, *args: Any) -> Dataset:
        with self.step_log.before_training():
            return super()._precompute_ref_logps(*args)

    def _compute_loss(self, model: Any, inputs: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        self.step_log.counts["trained_tokens"] += inputs["completion_mask"].sum()
        return super()._compute_loss(model, inputs, *args, **kwargs)


class Grpo(Logged, GRPOTrainer):
    items_per_row = GROUP_SIZE

    def __init__(self, step_log: StepLog, args: GRPOConfig, train_dataset: Dataset, **arguments: Any) -> None:
        # Left to itself, continuous batching fills half of the free memory with its cache.
        longest = max(map(len, self._tokenize_prompts(train_dataset["prompt"])[0])) + cast(
            int, args.max_completion_length
        )
        pages = cast(int, args.generation_batch_size) * (longest // _PAGE + 2)
        args.transformers_continuous_batching_config = {
            "page_size": _PAGE,
            "num_blocks": pages,
            "max_batch_tokens": 512,
        }
        super().__init__(step_log, args=args, train_dataset=train_dataset, reward_funcs=place_in_group, **arguments)

    @staticmethod
    def configured(settings: TrlSettings, **common: Any) -> GRPOConfig:
        return GRPOConfig(
            **common,
            shuffle_dataset=False,
            loss_type=GRPO_LOSS,
            beta=0.0,
            num_generations=GROUP_SIZE,
            max_completion_length=NEW_TOKENS,
            temperature=1.0,
            top_k=0,
            top_p=1.0,
            generation_batch_size=settings.generation_batch or None,
            cache_implementation="static" if settings.static_cache else None,
            use_transformers_continuous_batching=settings.continuous_batching,
        )

    @staticmethod
    def record(row: Row) -> dict[str, Any]:
        return {"prompt": json.dumps(row[0]["ids"])}

    def _tokenize_prompts(self, prompts: list[str]) -> tuple[list[list[int]], None, dict]:
        return [json.loads(prompt) for prompt in prompts], None, {}

    def _compute_loss(self, model: Any, inputs: dict[str, Any]) -> Any:
        trained = (inputs["completion_mask"] * inputs.get("tool_mask", 1)).sum()
        tokens = inputs["completion_mask"].sum() + inputs["prompt_mask"].sum()
        self.step_log.counts.update(trained_tokens=trained, tokens=tokens)
        return super()._compute_loss(model, inputs)


class GrpoWithTools(Grpo):
    def __init__(self, step_log: StepLog, processing_class: Any, **arguments: Any) -> None:
        processing_class.response_template = qwen3_template  # JSON between <tool_call> tags.
        super().__init__(
            step_log, processing_class=processing_class, tools=[run_path(str(TOOLS))["calculate"]], **arguments
        )

    @staticmethod
    def configured(settings: TrlSettings, **common: Any) -> GRPOConfig:
        config = Grpo.configured(settings, **common, max_tool_calling_iterations=MAX_TURNS - 1)
        config.max_completion_length = EPISODE_TOKENS
        return config

    @staticmethod
    def record(row: Row) -> dict[str, Any]:
        return {"prompt": [{"role": "user", "content": json.dumps(row[0]["ids"])}]}

    def _tokenize_prompts(self, prompts: list[Any]) -> tuple[list[list[int]], None, dict]:
        return super()._tokenize_prompts([messages[0]["content"] for messages in prompts])


class Distill(Logged, GKDTrainer):
    record = staticmethod(Sft.record)

    def __init__(
        self, step_log: StepLog, model: Any, args: Any, processing_class: Any, teacher: str, **arguments: Any
    ) -> None:
        arguments |= {"model": model, "args": args, "processing_class": processing_class}
        collator = DataCollatorForLanguageModeling(processing_class.pad_token_id)
        frozen = AutoModelForCausalLM.from_pretrained(teacher, dtype=model.dtype)
        super().__init__(step_log, teacher_model=frozen, data_collator=collator, **arguments)

    @staticmethod
    def configured(settings: TrlSettings, **common: Any) -> GKDConfig:
        config = GKDConfig(**common, **_AS_GIVEN, lmbda=0.0, beta=0.0, temperature=1.0)
        vars(config)["chunked_loss"] = settings.chunked_loss
        return config

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> tuple[list, Any]:
        batches, trained_tokens = super().get_batch_samples(*args, **kwargs)
        self.step_log.counts["trained_tokens"] += trained_tokens
        return batches, trained_tokens

    def compute_loss(
        self, model: Any, inputs: dict[str, Any], return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        if not vars(self.args)["chunked_loss"]:
            return super().compute_loss(model, inputs, return_outputs, num_items_in_batch)
        given, is_target = (
            {name: inputs[name] for name in ("input_ids", "attention_mask")},
            inputs["labels"][:, 1:] != _IGNORED,
        )
        models: list[Any] = [model, self.teacher_model]
        with torch.no_grad():
            theirs = models[1].get_decoder()(**given, use_cache=False).last_hidden_state[:, :-1][is_target]
        ours = model.get_decoder()(**given, use_cache=False).last_hidden_state[:, :-1][is_target]
        heads = [each.get_output_embeddings().weight for each in models]
        return _chunked_divergence_loss(
            ours, theirs, heads[0], heads[1], is_target[is_target], 0.0, num_items_in_batch
        )[0]


def _prompt_and_reply(sequence: dict[str, Any]) -> tuple[list[int], list[int]]:
    """What follows the last target changes no loss. A gap between targets shows in the count of trained tokens."""
    targets = [index for index, is_target in enumerate(sequence["trained"]) if is_target]
    return sequence["ids"][: targets[0]], sequence["ids"][targets[0] : targets[-1] + 1]


TRAINERS: dict[str, Any] = {"sft": Sft, "dpo": Dpo, "grpo": Grpo, "tools": GrpoWithTools, "distill": Distill}
