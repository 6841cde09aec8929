"""Asking an OpenAI-compatible server for replies, a bounded number at once. `predict` and the judge both do so here."""

import os
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from importlib.util import find_spec
from typing import Any, NamedTuple

from tunefork._core.errors import PreparationError, RefusedError

KEY_VARIABLE = "OPENAI_API_KEY"
_RETRIES = 5


class Reply(NamedTuple):
    """`text` is empty where the server wrote nothing. With an `error`, the server refused this one request."""

    text: str = ""
    is_cut_off: bool = False
    tool_calls: tuple[dict[str, Any], ...] = ()
    error: str = ""


class Endpoint:
    def __init__(self, url: str, model: str, at_once: int = 8, timeout: float = 600) -> None:
        if not find_spec("openai"):
            raise RefusedError("An endpoint needs the openai library: pip install 'tunefork[endpoint]'")
        import openai

        self._url, self._model, self._at_once = url, model, at_once
        self._key = os.environ.get(KEY_VARIABLE, "")
        self._client = openai.OpenAI(
            base_url=url,
            api_key=self._key or "none",  # The client insists on one, and a local server may need none.
            timeout=timeout,
            max_retries=_RETRIES,
            # A redirect would send the user's text to a server that the user did not name.
            http_client=openai.DefaultHttpxClient(follow_redirects=False),
        )

    def replies(self, requests: Iterable[Mapping[str, Any]]) -> Iterator[Reply]:
        """In order. A request holds `messages` and any other keywords of a chat completion.

        Raises `PreparationError` once the retries are used up, or the key is refused.
        """
        pool, waiting = ThreadPoolExecutor(self._at_once), deque[Future[Reply]]()
        try:
            for request in requests:
                waiting.append(pool.submit(self._reply, request))
                if len(waiting) >= 4 * self._at_once:
                    yield waiting.popleft().result()
            while waiting:
                yield waiting.popleft().result()
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def _reply(self, request: Mapping[str, Any]) -> Reply:
        import openai

        try:
            choices = self._client.chat.completions.create(model=self._model, **request).choices
        except (openai.AuthenticationError, openai.PermissionDeniedError):
            raise PreparationError(f"{self._url} refused the key. Give its key in {KEY_VARIABLE}.") from None
        except openai.BadRequestError as error:
            return Reply(error=self._without_key(error))
        except openai.OpenAIError as error:
            raise PreparationError(f"{self._url} gave no reply: {self._without_key(error)}") from None
        if not choices:
            return Reply()
        return Reply(choices[0].message.content or "", choices[0].finish_reason == "length")

    def _without_key(self, error: Exception) -> str:
        """A server may repeat the key in its message."""
        return (str(error).replace(self._key, "[the key]") if self._key else str(error))[:300]
