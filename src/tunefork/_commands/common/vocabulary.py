"""Tokens that the tokenizer or the model lacks, settled before any weights load."""

from tunefork._config import ADAPTERS, DataSettings
from tunefork._core.errors import RefusedError
from tunefork._core.terminal import warn
from tunefork._data import Dataset
from tunefork._data.templates.markers import spelled_out_markers
from tunefork._models.adapters.tokens import WithNewTokens, rows_in_adapter, token_names
from tunefork._models.source import ModelSource


def add_named_tokens(source: ModelSource, settings: DataSettings) -> list[str]:
    """Make a token of each name in --train-tokens that is none yet, and give those names."""
    named = getattr(settings, "train_tokens", None) or []
    if named and source.adapter and getattr(settings, "adapter", None) != "none":
        raise RefusedError(
            f"The adapter in {source.adapter} goes on training the tokens that it has. Leave out --train-tokens, "
            "or begin a new adapter on its `tunefork export`."
        )
    if "none" in named and len(named) > 1:
        raise RefusedError("--train-tokens takes either tokens or none.")
    known = source.tokenizer.get_vocab() if named else {}
    new = [name for name in dict.fromkeys(named) if name != "none" and name not in known]
    if new:
        source.tokenizer.add_tokens(new, special_tokens=True)
    # A model's own template is what it was trained on, however that is tokenised.
    if settings.chat_template and (spelled := spelled_out_markers(source.tokenizer)):
        warn(
            f"The tokenizer has no token for the template's {', '.join(spelled)}, so they are trained as text, and "
            f"one that closes a reply will show in it. --train-tokens '{','.join(spelled)}' makes them tokens."
        )
    return new


def with_room_for(dataset: Dataset, source: ModelSource, settings: DataSettings, added: list[str]) -> ModelSource:
    """Rows are added only where the data needs one: some tokenizers have spare tokens that their model never had."""
    used = {*dataset.added_ids, *dataset.stop_ids}
    for name in added:
        if source.tokenizer.convert_tokens_to_ids(name) not in used:
            raise RefusedError(
                f"--train-tokens {name} is no token of the model's, and neither the data nor the template has it. "
                "Check its spelling."
            )
    new = list(range(source.vocabulary_size, len(source.tokenizer)))
    if not new or max([dataset.highest_id, *used]) < new[0]:
        return source
    if lacking := sorted(set(new) - rows_in_adapter(source)):
        adapter, named = getattr(settings, "adapter", "none"), getattr(settings, "train_tokens", None)
        cause = f"The model has no embedding for the tokenizer's {token_names(source, lacking)}"
        if (
            "train_tokens" not in ADAPTERS[adapter].options
            or named == ["none"]
            or (source.adapter and adapter != "none")
        ):
            raise RefusedError(
                f"{cause}, and this run cannot train new ones. Begin a new LoRA adapter without --train-tokens none, "
                "or use the tokenizer that belongs to the model."
            )
        warn(f"{cause}, so rows are added, which know nothing until they are trained.")
    return WithNewTokens(**vars(source))
