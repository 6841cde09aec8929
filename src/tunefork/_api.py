"""The commands as Python functions. Each imports its job late, so that `--help` needs no torch."""

import os
from typing import Any

from tunefork._config import DataSettings, TrainSettings, read_settings
from tunefork._run_folder import Run, choose_folder

ConfigFile = str | os.PathLike[str] | None


def sft(*, config: ConfigFile = None, **settings: Any) -> Run:
    """Fine-tune a model on example replies.

    Takes the options of `tunefork sft` as keywords, such as `model`, `data`, `out` and `batch_size`.
    Raises `RefusedError` for a request that cannot be served, and `RunFailedError` for a run that fails.
    """
    from tunefork._jobs.inputs import read_inputs

    parsed = read_settings(TrainSettings, settings, config)
    choose_folder(parsed)  # Refuses a taken folder before anything slow.
    inputs = read_inputs(parsed, parsed.eval_data)

    from tunefork._jobs.train import train
    from tunefork._objectives.sft import Sft

    return train("sft", Sft(), parsed, inputs)


def preview(*, config: ConfigFile = None, **settings: Any) -> list[dict[str, Any]]:
    """Show what would be trained.

    Takes the data options as keywords, and returns `{"row", "ids", "trained"}` for each sequence.
    """
    from tunefork._jobs.preview import preview_sequences

    return preview_sequences(read_settings(DataSettings, settings, config))
