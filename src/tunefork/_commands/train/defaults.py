"""Filling in the settings that were left open."""

from tunefork._commands.common.hardware import Choices
from tunefork._commands.common.inputs import Inputs
from tunefork._commands.common.provenance import check_moved_base
from tunefork._config import TrainSettings
from tunefork._core.choices import Choice
from tunefork._core.terminal import warn
from tunefork._models.adapters.building import refuse_unfit_data
from tunefork._models.adapters.saved import inherited_settings
from tunefork._objectives.methods import refuse_incompatible
from tunefork._training.schedule import Schedule


def fill_in_defaults(method: str, settings: TrainSettings, inputs: Inputs) -> tuple[TrainSettings, Choices]:
    """config.yaml gets the values that decide the result, so that it outlives a change of defaults."""
    check_moved_base(settings, inputs.source)
    schedule = Schedule(settings, len(inputs.dataset))
    defaults: Choices = {
        "lr": Choice(schedule.peak_lr, f"the method's default for --adapter {settings.adapter}"),
        "warmup": Choice(schedule.warmup, f"3% of {schedule.steps:,} steps"),
        "max_length": Choice(inputs.source.context_length, "the model's context length"),
    }
    if settings.patience:
        every = max(1, min(schedule.steps_per_epoch, schedule.steps // 10))
        defaults["eval_every"] = Choice(every, "--patience needs it: a tenth of the run, or an epoch if that is less")
    choices = {name: choice for name, choice in defaults.items() if getattr(settings, name) is None}
    if inputs.source.commit and settings.revision != inputs.source.commit:
        choices["revision"] = Choice(inputs.source.commit, f"the commit of {settings.revision or 'main'} at the start")
    if inputs.teacher and (commit := inputs.teacher.commit) and getattr(settings, "teacher_revision", None) != commit:
        choices["teacher_revision"] = Choice(commit, "the teacher's commit at the start")
    for name, value in inherited_settings(inputs.source, settings).items():
        choices[name] = Choice(value, "that of the adapter which goes on training")
    if settings.adapter != "none" and (new := sorted(set(inputs.dataset.stop_ids) - inputs.source.stop_ids)):
        tokens = ", ".join(inputs.source.tokenizer.convert_ids_to_tokens(new))
        warn(
            f"Replies end with {tokens}. peft loads the base model's stop tokens, so give generate() "
            f"eos_token_id={new}, or the saved generation_config.json."
        )
    refuse_unfit_data(inputs.source, settings, inputs.dataset, inputs.eval_dataset)
    if schedule.warmup >= schedule.steps:
        warn(f"The warm-up of {schedule.warmup:,} steps outlasts the run's {schedule.steps:,}: --lr is never reached.")
    settings = settings.model_copy(update={name: choice.value for name, choice in choices.items()})
    refuse_incompatible(method, settings)  # Again, with what was inherited.
    return settings, choices
