"""Opening a job: its model's description, prompt format, data files, tools and rewards. No weights are loaded.

Every command that takes a model begins here, so all of them prompt it in the same way and depend on the same inputs.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from tunefork._config import flag
from tunefork._config.settings import JudgeSettings, PromptSettings, RecordSettings
from tunefork._core.errors import RefusedError
from tunefork._core.phases import phase
from tunefork._core.process import import_transformers_without_torch, importing
from tunefork._core.sequences import TEXT_TAKES, Question, Takes
from tunefork._core.terminal import say
from tunefork._core.user_files import Importer
from tunefork._data.sources import DataSource
from tunefork._data.templates.encoding import PairEncoder, ScoringEncoder
from tunefork._data.templates.tool_turns import ToolTurns
from tunefork._generation.rewards import RewardSet, open_rewards
from tunefork._generation.rewards.built_in import refuse_unreadable_calls
from tunefork._generation.rewards.functions import FunctionOpener
from tunefork._generation.rewards.judge import JudgeModel, ServedJudge
from tunefork._generation.toolbox import Toolbox, open_toolbox, read_schemas
from tunefork._job.heads import refuse_unfit_model, refuse_unknown_encoder
from tunefork._job.inputs import Input, Inputs, of_model, of_named_files, of_records, of_served_model
from tunefork._job.prompt_format import PromptFormat
from tunefork._job.sources import check_first_record, inherited_reading, open_sources
from tunefork._models.location import ModelLocation, locate_model

if TYPE_CHECKING:
    from tunefork._generation.rewards.local_judge import LocalJudge
    from tunefork._models.source import ModelSource

S = TypeVar("S", bound=PromptSettings)


@dataclass(frozen=True)
class Job(Generic[S]):
    # With what they inherit from the model's training.
    settings: S
    source: "ModelSource"
    prompt_format: PromptFormat
    # The data, and then the held-out data.
    data_sources: Sequence[DataSource]
    # The functions of --tools.
    toolbox: Toolbox | None
    # --reward, or the --metric of `eval` and `predict`.
    rewards: RewardSet
    # --eval-metric.
    eval_metrics: RewardSet
    # For both of those, by name.
    reward_models: Mapping[str, "ModelSource"]
    # --judge, unless a server runs it.
    local_judge: "LocalJudge | None" = field(default=None, kw_only=True)

    @phase("reading the input files")
    def inputs(self) -> Inputs:
        """This reads every file for its digest, and downloads weights that are on the hub."""
        settings = self.settings
        items: list[Input] = [*of_model("model", settings.model, self.source, settings.tokenizer)]
        for scorers in (self.rewards, self.eval_metrics):
            for name in scorers.models:
                items += of_model(scorers.option[2:].replace("-", "_"), name, self.reward_models[name])
        if isinstance(settings, JudgeSettings) and (judge := settings.judge):
            local = self.local_judge
            items += of_model("judge", judge, local.source) if local else [of_served_model("judge", judge)]
        trained = len(settings.data) if isinstance(settings, RecordSettings) else 0
        items += [of_records("data" if n < trained else "eval_data", each) for n, each in enumerate(self.data_sources)]
        return Inputs([*items, *of_named_files(settings, self.prompt_format.tools)])

    def refuse_images_for(self, feature: str) -> None:
        """Call it once the data has been read."""
        if self.source.needs_tower:
            raise RefusedError(f"{feature} does not work with images, and the data has some.")

    def refuse_reward_model(self, way_out: str) -> None:
        if self.source.is_reward_model:
            raise RefusedError(f"{self.settings.model} is a reward model, which writes no text. {way_out}")

    def check_tools(self) -> None:
        """For a job that generates: refuses functions whose calls could not be run."""
        if self.toolbox:
            self.refuse_images_for("--tools")
            ToolTurns(self.source.tokenizer, self.source.stop_ids).stop_of_call(self.toolbox.schemas)

    def scores_every_turn(self, scorers: RewardSet) -> bool:
        """A conversation's calls are seldom its last reply."""
        return "tool_call" in scorers.names

    def check_questions(self, scorers: RewardSet, questions: Sequence[Question]) -> None:
        """Refuses records that could not be scored."""
        scorers.check(questions)
        if scorers.has_judge:
            self.refuse_images_for("A judge")
        for name in scorers.models:
            self.refuse_images_for("A reward model")
            scoring_encoder(self.reward_models[name]).check(questions)
        if "tool_call" in scorers.names:
            refuse_unreadable_calls(self.source.tokenizer, self.source.stop_ids, questions)


@phase("opening the model and the data")
def open_job(
    settings: S,
    takes: Takes | None,
    stored: PromptFormat | None = None,
    option: str = "--reward",
    loads_weights: bool = True,
    location: ModelLocation | None = None,
) -> Job[S]:
    """Data of another kind than the job `takes` is refused, and None takes any kind.

    A resumed run gives its `stored` format, and inherits nothing more. `option` is the flag that named the rewards.
    A caller that has the model's `location` spares the hub a second round of requests.
    """
    importer = Importer()
    toolbox = open_toolbox(settings, importer)
    # Rewards stay with tools that run in this process, whose state and instances they may read.
    functions = FunctionOpener(settings, importer, toolbox.why_in_this_process if toolbox else None)
    names = getattr(settings, "reward", None) or getattr(settings, "metric", None) or []
    rewards = open_rewards(names, getattr(settings, "reward_weights", None), functions, option)
    eval_metrics = open_rewards(getattr(settings, "eval_metric", None) or [], None, functions, "--eval-metric")

    location = location or locate_model(settings)
    refuse_unfit_model(settings.model, location, takes)
    trained = stored or PromptFormat.saved_with(location)
    if takes in TEXT_TAKES and not trained.head:  # How a language model was prompted says nothing of a head.
        trained = PromptFormat()
    settings = settings if stored else _with_inherited(settings, takes, trained)
    named_tools = toolbox.schemas if toolbox else read_schemas(settings)
    prompt_format = PromptFormat(
        # An empty --system means none, but the records of a run may all have had an empty system message.
        system=trained.system if settings.system is None else settings.system or None,
        system_role=trained.system_role if settings.system in (None, trained.system) else "system",
        tools=(named_tools or None) if settings.tools else trained.tools,
        template_args=settings.template_args or None,
        layouts=trained.layouts,
        plain_ending=trained.plain_ending,
        written_ids=trained.written_ids,
        longest_sequence=trained.longest_sequence,
        longest_reply=trained.longest_reply,
    )
    data_sources = []
    if isinstance(settings, RecordSettings):
        data_sources = open_sources(settings, takes, prompt_format)
        for each in data_sources:
            check_first_record(each, settings, takes)

    # A model's own code and a user's tools may need transformers' models.
    if not (loads_weights or settings.trust_remote_code or toolbox):
        import_transformers_without_torch()
    # Imported late, so that a bad file is refused without the seconds that torch takes to load.
    with importing():
        from tunefork._models.source import open_model_source

        source = open_model_source(settings, location)
    refuse_unknown_encoder(settings.model, source, takes)
    reward_models = {}
    for scorers in (rewards, eval_metrics):
        for name in scorers.models:
            from tunefork._generation.rewards.models import open_reward_model

            reward_models[name] = open_reward_model(name, scorers.option, settings.trust_remote_code)
    judge = open_judge(settings, [rewards, eval_metrics], settings.trust_remote_code)
    return Job(
        settings, source, prompt_format, data_sources, toolbox, rewards, eval_metrics, reward_models, local_judge=judge
    )


def open_judge(settings: object, scorers: Sequence[RewardSet], trust_remote_code: bool) -> "LocalJudge | None":
    """Gives the rubrics their judge. A local one is returned, since it still needs hardware."""
    if not (isinstance(settings, JudgeSettings) and settings.judge):
        return None
    local = None
    if settings.judge_endpoint:
        judge: JudgeModel = ServedJudge(settings.judge_endpoint, settings.judge, getattr(settings, "endpoint", None))
    else:
        from tunefork._generation.rewards.local_judge import LocalJudge, open_judge_source

        source = open_judge_source(settings.judge, trust_remote_code)
        own = PromptFormat.saved_with(source)
        judge = local = LocalJudge(source, own.system_message, own.template_args)
    for each in scorers:
        each.use_judge(judge)
    return local


def _with_inherited(settings: S, takes: Takes | None, trained: PromptFormat) -> S:
    """Fills in what was left open from how the model was trained. Tools' functions are not inherited, only schemas:
    a model's folder may come from someone else, and must not make its user run code.
    """
    found: dict[str, Any] = {
        name: getattr(trained, name)
        for name in ("system", "template_args")
        if getattr(settings, name) is None and getattr(trained, name)
    }
    if isinstance(settings, RecordSettings):
        found |= inherited_reading(settings.model_copy(update=found), takes, trained)
    if names := [*map(flag, found), *["the list of tools"] * bool(trained.tools and not settings.tools)]:
        say(f"As in the run that made the model: {', '.join(names)}.")
    return settings.model_copy(update=found)


def scoring_encoder(reward_model: "ModelSource") -> ScoringEncoder | PairEncoder:
    if reward_model.head:
        return PairEncoder(reward_model.tokenizer)
    own = PromptFormat.saved_with(reward_model)
    return ScoringEncoder(
        reward_model.tokenizer, reward_model.stop_ids, own.system_message, own.tools, own.template_args
    )
