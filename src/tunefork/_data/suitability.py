"""Whether a method can learn from a source. Its records are all of one kind, so the first one tells."""

from tunefork._core.sequences import Takes
from tunefork._data.problems import BadRow
from tunefork._data.readers.files import is_named_as_text
from tunefork._data.schema.columns import columns_option
from tunefork._data.schema.records import Conversation, Document, Pair, Prompt, Record

_PAIRS = "a chosen and a rejected reply"
_NAME_PAIR = "--columns chosen=NAME,rejected=NAME"


def objection(record: Record, takes: Takes) -> str | None:
    """Why a method that `takes` this cannot use the record, and what the user can do."""
    if takes == "prompts":
        return _against_document(record) if isinstance(record, Document) else None
    if takes == "replies":
        return _against_judged_or_unanswered(record)
    if isinstance(record, Pair) or (takes == "labels" and _is_labelled(record)):
        return None
    needs, option = {
        "pairs": (f"dpo takes {_PAIRS}", _NAME_PAIR),
        "whole_pairs": (f"reward takes {_PAIRS}", _NAME_PAIR),
        "labels": ("kto takes replies labelled good or bad, or pairs", f"--columns label=NAME or {_NAME_PAIR}"),
    }[takes]
    if isinstance(record, Document):
        has, command = "it is plain text", "sft"
    elif isinstance(record, Prompt):
        has, command = "it has a prompt and no reply", "grpo or ppo"
    elif _is_labelled(record):
        has, command = "it has one reply, labelled good or bad", "kto"
    else:
        has, command = "it has one reply, with no label", "sft"
    return f"{has}, and {needs}. Train it with {command}, or if other columns hold what is missing, add {option}"


def lacks_reply(record: Record | BadRow) -> bool:
    if isinstance(record, Conversation):
        return all(message["role"] != "assistant" for message in record.messages)
    return isinstance(record, Prompt)


def _is_labelled(record: Record) -> bool:
    return isinstance(record, Conversation) and record.label is not None


def _against_judged_or_unanswered(record: Record) -> str | None:
    if isinstance(record, Pair):
        cause = f"it has {_PAIRS}, and sft takes one reply. Train it with dpo, kto or reward"
        return f"{cause}, or to train on the chosen ones, add {record.sft_hint}"
    if isinstance(record, Prompt):
        cause = "it has a prompt and no reply, and sft takes replies. Train it with grpo or ppo"
        return f"{cause}, or if a column holds the reply, add {record.sft_hint}"
    if isinstance(record, Conversation) and _is_labelled(record):
        cause = "its reply is labelled good or bad, and sft takes no labels. Train it with kto"
        return f"{cause}, or to train on every reply, the bad ones too, add {record.sft_hint}"
    return None


def _against_document(record: Document) -> str:
    cause = "it is plain text, and prompts are needed here."
    if is_named_as_text(record.place.path):
        return f"{cause} For one prompt a line, make the first line the word prompt and add --columns prompt=prompt"
    return f"{cause} To use the texts as prompts, add {columns_option({'prompt': record.column})}"
