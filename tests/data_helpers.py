"""Writing a conversation, and reading a source to its end with no tokenizer."""

from tunefork._core.errors import RefusedError
from tunefork._data.problems import BadRow
from tunefork._data.schema.reading import Reading
from tunefork._data.sources import open_data_source
from tunefork._job.job import open_job
from tunefork._job.tokenised import tokenise


def items_in(name, columns=None):
    return list(open_data_source(str(name), Reading(columns)).records())


def records_in(name, columns=None):
    """Refuses the first bad row, as a run does."""
    items = items_in(name, columns)
    for item in items:
        if isinstance(item, BadRow):
            raise RefusedError(str(item))
    return items


def chat(*texts):
    return [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]


def turns(conversation):
    return [message["content"] for message in conversation.messages]


def read_job(settings, takes="replies", new_tokens=0):
    return tokenise(open_job(settings, takes), takes, new_tokens)
