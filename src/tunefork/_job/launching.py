"""From a training command's settings to its ranks, and from each rank to the trainer.

A rank first reads and checks all that it can without weights. torch loads only once the data has been opened.
"""

from contextlib import ExitStack
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import Any

from tunefork._config import TrainSettings
from tunefork._core.choices import Choice
from tunefork._core.cleanup import cleaning_up
from tunefork._core.phases import phase
from tunefork._core.process import importing
from tunefork._core.streams import forgiving
from tunefork._core.terminal import warn
from tunefork._distributed.launch import is_first_rank, launch
from tunefork._job.job import open_job
from tunefork._job.prompt_format import reply_limit
from tunefork._job.recovery import Recovery, complete, refuse_a_restart_by_torchrun, resumption_of
from tunefork._job.stored import Resumption
from tunefork._job.tokenised import TokenisedJob, tokenise_for_training
from tunefork._models.head_files import is_encoder
from tunefork._objectives.head_settings import HeadSettings
from tunefork._objectives.methods import METHODS, refuse_incompatible
from tunefork._runs.folder import Run
from tunefork._runs.outputs import OutputFolder
from tunefork._training.schedule import Schedule

Choices = dict[str, Choice[Any]]


@forgiving("stdout", "stderr")
@phase("starting")
def launch_training(method: str, settings: TrainSettings, resumption: Resumption | None = None) -> Run:
    """Runs `train_rank` in this process, or in one new process for each rank."""
    given = {**settings.model_dump(mode="json", exclude_unset=True), "overwrite": settings.overwrite}
    request = {"method": method, "settings": given, "resumption": resumption}
    recovery = Recovery(settings, is_resumed=bool(resumption))
    return Run(launch(train_rank, request, settings, settings.device, restart=recovery))


@forgiving("stdout", "stderr")
@phase("starting")
@cleaning_up()
def train_rank(request: dict[str, Any], restart: dict[str, Any] | None = None) -> Path:
    """Returns the run's folder. `restart` is what `Recovery` has decided."""
    method, restart = request["method"], restart or {}
    settings = METHODS[method].settings.model_validate(request["settings"] | restart.get("settings", {}))
    resumption = resumption_of(restart["record"]) if restart.get("record") else request["resumption"]
    if settings.out and restart.get("has_model"):
        if is_first_rank():
            complete(Run(settings.out))
        return settings.out
    if not resumption:
        refuse_a_restart_by_torchrun(settings)
    if is_first_rank() and settings.out and not resumption:
        # Fail early on an unusable --out. `begin_anew` checks the folder again, against the inputs' paths.
        OutputFolder(settings.out, "run").refuse_unfit((), settings.overwrite)
    job, defaults = read_training_job(method, settings, resumption)

    from tunefork._job.start import begin_again, begin_anew
    from tunefork._job.trainer import train

    with ExitStack() as locks:
        # Rank 0 alone uses the run's folder.
        start = None
        if is_first_rank():
            start = begin_again(job, resumption, locks) if resumption else begin_anew(job)
        return train(method, job, defaults, resumption, start, locks)


def read_training_job(
    method: str, settings: TrainSettings, resumption: Resumption | None = None
) -> tuple[TokenisedJob[TrainSettings], Choices]:
    """The job with its data tokenised and its open settings filled in, and the reasons for those values.

    config.yaml gets the filled-in values, so that it gives the same run after a change of defaults.
    """
    takes = METHODS[method].takes_under(settings)  # The kind of data: replies, pairs, labels or prompts.
    stored, split = (resumption.prompt_format, resumption.split) if resumption else (None, None)
    job = tokenise_for_training(open_job(settings, takes, stored), takes, split)
    with phase("loading the libraries"), importing():
        import_module("tunefork._job.trainer")
    defaults = _choose_defaults(job)
    _check_against_data(job)
    settings = job.settings.model_copy(update={name: choice.value for name, choice in defaults.items()})
    refuse_incompatible(method, settings)  # Again, with what was inherited from an adapter.
    return replace(job, settings=settings, source=replace(job.source, quantize=settings.quantize)), defaults


def _choose_defaults(job: TokenisedJob[TrainSettings]) -> Choices:
    from tunefork._models.adapters.saved import inherited_settings

    settings, source = job.settings, job.source
    schedule = Schedule(settings, len(job.data))
    defaults: Choices = {
        "lr": Choice(schedule.peak_lr, f"the method's default for --adapter {settings.adapter}"),
        "warmup": Choice(schedule.warmup, f"3% of {schedule.steps:,} steps"),
        "max_length": Choice(source.context_length, "the model's context length"),
    }
    if source.head:
        defaults["max_length"] = Choice(source.head.max_length, "the most that the model reads")
    if isinstance(settings, HeadSettings) and is_encoder(source.config):
        lr = settings.encoder_lr(source.config.hidden_size)
        defaults["lr"] = Choice(
            lr, f"the method's default for an encoder of this width and --adapter {settings.adapter}"
        )
    if job.metric_prompts and not settings.new_tokens:
        limit = reply_limit(job.prompt_format, int(job.metric_prompts.column("longest_reply").max()))
        defaults["eval_max_new_tokens"] = Choice(limit, "room for the longest reply of the data")
    if settings.patience:
        every = max(1, min(schedule.steps_per_epoch, schedule.steps // 10))
        defaults["eval_every"] = Choice(every, "--patience needs it: a tenth of the run, or an epoch if that is less")
    choices = {name: choice for name, choice in defaults.items() if getattr(settings, name) is None}
    if source.commit and settings.revision != source.commit:
        choices["revision"] = Choice(source.commit, f"the commit of {settings.revision or 'main'} at the start")
    teacher, named = job.teacher, settings.teacher_model
    if teacher and named and teacher.commit and named.revision != teacher.commit:
        choices["teacher_revision"] = Choice(teacher.commit, "the teacher's commit at the start")
    for name, value in inherited_settings(source, settings).items():
        choices[name] = Choice(value, "that of the adapter which goes on training")

    return choices


def _check_against_data(job: TokenisedJob[TrainSettings]) -> None:
    from tunefork._models.adapters.building import refuse_unfit_data
    from tunefork._models.source import notes_on_context

    settings, source, schedule = job.settings, job.source, Schedule(job.settings, len(job.data))
    refuse_unfit_data(source, settings, job.data, job.eval_data)
    if settings.adapter != "none" and (new := sorted(set(job.data.stop_ids) - source.stop_ids)):
        tokens = ", ".join(source.tokenizer.convert_ids_to_tokens(new))
        warn(
            f"Replies end with {tokens}. peft loads the base model's stop tokens, so give generate() "
            f"eos_token_id={new}, or the saved generation_config.json."
        )
    for note in notes_on_context(source) if settings.adapter != "none" else ():
        warn(note)
    if schedule.warmup >= schedule.steps:
        warn(f"The warm-up of {schedule.warmup:,} steps outlasts the run's {schedule.steps:,}: --lr is never reached.")
