"""The frozen model that `distill` learns from: whether it suits the student, and the student's divergence from it."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from tunefork._config import ModelSettings
from tunefork._config.settings import TeacherModel
from tunefork._core.errors import RefusedError
from tunefork._core.sequences import TokenSequence
from tunefork._data import Dataset
from tunefork._data.templates.markers import StopTokens
from tunefork._data.templates.template import ChatTemplate
from tunefork._devices import upload
from tunefork._kernels.divergences import Divergence, DivergenceHead
from tunefork._models.context_parallel import why_no_context_parallel
from tunefork._models.fast.patches import FastPath
from tunefork._models.policy import Policy, Readout
from tunefork._models.source import ModelSource, open_other_model

# Tokenizers of one vocabulary may still split digits, spaces or scripts in other ways.
_PROBE = "Wait: 1234567 isn't 3.50\u20ac!\n\n    def f(x):\treturn \u4f60\u597d, na\u00efve"
_RECORDS_COMPARED = 32


def open_teacher(named: TeacherModel, trust_remote_code: bool) -> ModelSource:
    settings = ModelSettings(model=named.name, revision=named.revision, trust_remote_code=trust_remote_code)
    teacher = open_other_model("--teacher", settings)
    if teacher.is_reward_model:
        raise RefusedError(f"--teacher {named.name} is a reward model, which has no distribution over tokens.")
    return teacher if named.quantize == "none" else replace(teacher, quantize=named.quantize)


def refuse_unfit_teacher(teacher: ModelSource, student: ModelSource, data: Dataset, new_tokens: int) -> None:
    if difference := _difference_in_ids(teacher, student, data, samples=bool(new_tokens)):
        raise RefusedError(
            f"The teacher's tokenizer gives other ids than the student's: {difference}. "
            "Use a teacher with the same tokenizer, or have it write replies with `predict`, and `sft` on those."
        )
    _refuse_other_stop_token(teacher, student, data)
    limit = teacher.context_length and teacher.context_length - (teacher.adapter_config.get("num_virtual_tokens") or 0)
    if limit and data.longest + new_tokens > limit:
        raise RefusedError(
            f"The teacher takes {limit:,} tokens, and a record can have {data.longest + new_tokens:,}. "
            f"Lower --max-length{' or --max-new-tokens' if new_tokens else ''}."
        )


def _refuse_other_stop_token(teacher: ModelSource, student: ModelSource, data: Dataset) -> None:
    """The student would learn to write the teacher's stop token in place of its own, and then never stop."""
    if data.form == "replies" and not data.column("longest_reply").any():  # Plain text has no replies to end.
        return
    stops, trained = StopTokens(teacher.tokenizer, teacher.stop_ids), teacher.record.get("prompt_format", {})
    if not (theirs := set(trained.get("stop_ids", ()))):
        has_template = bool(teacher.tokenizer.chat_template)
        theirs = {ChatTemplate(teacher.tokenizer, stops, None).usual_stop_id if has_template else stops.end_of_text()}
    if theirs.isdisjoint(ours := {*student.stop_ids, *data.stop_ids}):
        names = [", ".join(student.tokenizer.convert_ids_to_tokens(sorted(each))) for each in (theirs, ours)]
        raise RefusedError(
            f"The teacher ends its replies with {names[0]}, and the student with {names[1]}, so the student would "
            "unlearn stopping. Give the teacher's chat template as --chat-template."
        )


def _difference_in_ids(teacher: ModelSource, student: ModelSource, data: Dataset, samples: bool) -> str | None:
    """An added token does no harm until the data uses it, or the student, which writes what its template spells."""
    ours, theirs = (
        {number: token for token, number in each.tokenizer.get_vocab().items()} for each in (student, teacher)
    )
    used = {number for part in data.parts for number in part.store.account.added_ids}
    template = str(student.tokenizer.chat_template) if samples else ""
    used |= {number for number in student.tokenizer.added_tokens_decoder if ours[number] in template}
    spare = (student.tokenizer.added_tokens_decoder.keys() | teacher.tokenizer.added_tokens_decoder.keys()) - used
    for number in sorted((ours.keys() | theirs.keys()) - spare):
        if ours.get(number) != theirs.get(number):
            return f"{number} is {theirs.get(number)!r} for the teacher, and {ours.get(number)!r} for the student"
    texts = (student.tokenizer.decode(each.sequences[0].ids.tolist()) for each in islice(data, _RECORDS_COMPARED))
    for text in (_PROBE, *texts):
        if len({tuple(each.tokenizer.encode(text, add_special_tokens=False)) for each in (student, teacher)}) > 1:
            return f"they split {text!r:.80} in different ways"
    return None


class Teacher:
    """It reads a micro-batch just before the student, and keeps the targets' states.

    Under FSDP it follows the student's passes, fillers too, which keeps its ranks in step. Its head stays gathered.
    """

    def __init__(self, frozen: Policy, student: Policy) -> None:
        self.policy, self._student = frozen, student
        if not why_no_context_parallel(frozen.backbone, frozen.device, student.context.size, bool(frozen.vision)):
            frozen.context = student.context

    def readout(self, divergence: Divergence) -> Readout:
        """For the student's forward, which then gives the columns of `Divergence.reference`."""
        return partial(self._read, divergence)

    def _read(
        self, divergence: Divergence, sequences: Sequence[TokenSequence], run: Callable[[], Tensor], targets: Tensor
    ) -> Tensor:
        student, teacher_logits = self._student, self._logits_for(sequences)
        if FastPath.HEAD not in student.fast_paths:
            return divergence.reference(
                run(), teacher_logits(torch.arange(len(targets), device=targets.device)), targets
            )
        own = vars(student.chunked_head.at_temperature(divergence.temperature))
        head = DivergenceHead(**own, divergence=divergence, targets=targets, teacher_logits=teacher_logits)
        return head.columns(student.output_layer, run())

    @torch.no_grad()
    def _logits_for(self, sequences: Sequence[TokenSequence]) -> Callable[[Tensor], Tensor]:
        teacher, layer, dtype = self.policy, self.policy.output_layer, self.policy.precision.dtype
        # A student whose head is padded wider can draw an id that the teacher has no row for.
        known = [TokenSequence(np.where(each.ids < len(layer.weight), each.ids, 0), each.trained) for each in sequences]
        states = teacher(known, read=lambda _sequences, run, _targets: run())
        if (context := self._student.context).size > 1:
            states = states.index_select(0, upload(context.own_share(np.arange(len(states))), states.device))
        if FastPath.HEAD not in teacher.fast_paths:
            return partial(states.index_select, 0)
        head, weight, bias = teacher.chunked_head, layer.weight.to(dtype), layer.bias
        return lambda rows: head.logits(states.index_select(0, rows).to(dtype), weight, bias)
