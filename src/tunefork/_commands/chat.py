"""`chat`: one reply, or a conversation."""

import sys
from collections.abc import Sequence
from typing import Any

from tunefork._config.reading import read_settings
from tunefork._config.signatures import FilePath, with_keywords_of
from tunefork._core.cleanup import cleaning_up
from tunefork._core.phases import phase
from tunefork._core.process import importing
from tunefork._evaluation.settings import ChatSettings
from tunefork._job.checkpoints import at_checkpoint
from tunefork._job.objects import with_objects_named


@with_keywords_of(ChatSettings)
@cleaning_up()
def chat(model: FilePath, prompt: str | Sequence[dict[str, Any]], **settings: Any) -> str:
    """A model's or a run's reply to a text or to a list of messages. Takes the options of `tunefork chat`."""
    parsed = read_settings(ChatSettings, with_objects_named({**settings, "model": model}))

    from tunefork._evaluation.chatting import answer

    with at_checkpoint(parsed) as asked:
        return answer(asked, prompt)


def main(prompt: str | None, **given: Any) -> int:
    """Talk with a model or a run, or have it answer one prompt."""
    settings = read_settings(ChatSettings, given)

    with phase("starting"), importing():
        from tunefork._evaluation.chatting import answer, converse, read_stdin

    with at_checkpoint(settings) as asked:
        if prompt is None:
            converse(asked)
        else:
            answer(asked, read_stdin(sys.stdin.read).rstrip("\r\n") if prompt == "-" else prompt, shows=True)
    return 0
