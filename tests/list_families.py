"""Takes every family from training to export, and prints docs/models.md from what it found.

`make test-families` runs it. It needs llama-server on the PATH, and fails if any family does.
"""

import sys
import tempfile
from pathlib import Path

import peft
import transformers
from families import FAMILIES
from family_checks import check_family
from gguf_checks import WRITTEN, gap_of_family

_OPENING = """\
<!-- Written by `make test-families` from what it ran. Edit tests/list_families.py, not this page. -->

# Models

tunefork takes any decoder that transformers can load, in the class that its maker published. The families below
have been checked, with transformers {transformers} and peft {peft}, in fp32 on a CPU.
**Each model was tiny and random**: two layers of width 32. No published weights were used.

| Model type | Published class | Training | Prefix sharing | Fusion | Experts | Export | GGUF |
|---|---|---|---|---|---|---|---|
"""
_CLOSING = """
- **Training** means that SFT's loss and gradient norm equal those of transformers and peft alone, DPO's equal those of
  `--plain`, and GRPO takes a step with prompts of different lengths in one decode batch.
- **Prefix sharing** is *flat* where the model runs on one packed row. It is *folded* where some layers, such as linear
  attention or Mamba, need each sequence in a row of its own: the MLPs, experts and linear layers still compute a shared
  prefix once.
- **Fusion** names what runs as fused layers. In a family that is not listed, only linear layers and experts do.
- **Experts** are adapted by LoRA, in peft's format.
- **Export** means that the adapter loads onto the published class with peft alone, and that the merged model gives the
  same logits and has the base's class and tensor names.
- **GGUF** is *Yes* where tunefork writes the file, and llama.cpp's log-probabilities from f16 are within 0.01 of
  transformers'. *Converter* leaves the family to [llama.cpp's converter](reference/export.md#gguf), if that knows it.

The reference has [the rules for multimodal models, experts and quantised checkpoints](reference/adapters.md#models).
"""


def row(family):
    print(f"Checking {family}", file=sys.stderr)
    with tempfile.TemporaryDirectory() as folder:
        found = check_family(family, Path(folder))
        if family in WRITTEN:
            assert gap_of_family(family, Path(folder) / "for-gguf") < 0.01
    cells = [
        f"`{family}`",
        f"`{FAMILIES[family][0]}`",
        "Yes",
        "Folded" if found["is_folded"] else "Flat",
        "Whole layers" if found["fused_whole"] else "In parts: " + found["fusion"].rpartition(": ")[2],
        "Adapted" if found["adapts_experts"] else "None",
        "Yes",
        "Yes" if family in WRITTEN else "Converter",
    ]
    return f"| {' | '.join(cells)} |\n"


if __name__ == "__main__":
    rows = "".join(map(row, FAMILIES))
    print(_OPENING.format(transformers=transformers.__version__, peft=peft.__version__) + rows + _CLOSING, end="")
