"""Save a random model of a named shape, with a tokenizer trained on a file of records."""

import sys
from pathlib import Path

import torch
from tokenizers import ByteLevelBPETokenizer
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast
from transformers.initialization import no_init_weights

from benchmarks.shapes import SHAPES

_START, _END = "<|im_start|>", "<|im_end|>"
_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
# Matrices are cut from this many random numbers: drawing eight billion would take minutes.
_POOL = 2**22


def save_random_model(name: str, records: Path, folder: Path) -> None:
    config = AutoConfig.for_model(**SHAPES[name], bos_token_id=0, eos_token_id=1, pad_token_id=1)
    core = ByteLevelBPETokenizer()
    core.train(str(records), config.vocab_size, min_frequency=1, special_tokens=[_START, _END], show_progress=False)
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=core._tokenizer, eos_token=_END, pad_token=_END, chat_template=_TEMPLATE
    )
    tokenizer.save_pretrained(folder)
    torch.manual_seed(0)
    # Stored as the real ones are, since loading is part of the time to the first step and of the peak memory.
    with no_init_weights():
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.tie_weights()
    pool = torch.randn(_POOL).mul_(config.initializer_range).bfloat16()
    for weight in (each.detach() for each in model.parameters() if each.ndim > 1):
        for part in weight.view(-1).split(_POOL // 2):
            part.copy_(pool[int(torch.randint(_POOL // 2, ())) :][: len(part)])
    model.save_pretrained(folder)


if __name__ == "__main__":
    save_random_model(sys.argv[1], *map(Path, sys.argv[2:]))
