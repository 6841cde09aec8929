"""Asking an OpenAI-compatible server for replies, a bounded number at once. `predict` and the judge both do so here."""

import json
import os
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import suppress
from importlib.util import find_spec
from ipaddress import ip_address
from queue import SimpleQueue
from threading import Event, Thread
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from pydantic import BaseModel

from tunefork._core.errors import PreparationError, RefusedError

KEY_VARIABLE = "OPENAI_API_KEY"
_RETRIES = 5
# So many requests for each worker may be ahead of the earliest one that still lacks its reply.
_AHEAD = 4
# These say that one request is at fault, as when its prompt is too long.
_BAD_REQUEST = (400, 413, 422)
_HEADERS = {"host", "accept", "accept-encoding", "connection", "content-type", "content-length", "user-agent"}
_LONGEST_MESSAGE = 300


class Reply(NamedTuple):
    """`text` is empty where the server wrote nothing. With an `error`, the server refused this one request."""

    text: str = ""
    is_cut_off: bool = False
    # Each a `name` and its `arguments`.
    tool_calls: tuple[dict[str, Any], ...] = ()
    error: str = ""
    # Where the server gives it apart from the text.
    reasoning: str = ""
    # It has a call whose arguments cannot be read.
    is_malformed: bool = False


_Task = tuple[Mapping[str, Any], Future[Reply]]


class Endpoint:
    def __init__(
        self, url: str, model: str, at_once: int = 8, timeout: float = 600, key_variable: str = KEY_VARIABLE
    ) -> None:
        if not find_spec("openai"):
            raise RefusedError("An endpoint needs the openai library: pip install 'tunefork[endpoint]'")
        import openai

        self._url, self._model, self._at_once = url, model, at_once
        self._key_variable, self._key = key_variable, os.environ.get(key_variable, "").strip()
        if not (self._key.isascii() and self._key.isprintable()):  # The library's own error would show it.
            raise RefusedError(f"{key_variable} holds a character that no key has. Set it again.")
        http = openai.DefaultHttpxClient(
            # A redirect would send the user's text to a server that the user did not name.
            follow_redirects=False,
            # And so would a proxy, where the server is on this machine.
            trust_env=not _is_loopback(urlsplit(url).hostname or ""),
            event_hooks={"request": [self._set_headers]},
        )
        # The client insists on a key, and a local server may need none.
        self._client = openai.OpenAI(base_url=url, api_key="-", timeout=timeout, max_retries=_RETRIES, http_client=http)

    def _set_headers(self, request: Any) -> None:
        """The client adds an organisation, a project and more from the environment, which are another server's."""
        for name in set(request.headers) - _HEADERS:
            del request.headers[name]
        if self._key:
            request.headers["Authorization"] = f"Bearer {self._key}"

    def replies(self, requests: Iterable[Mapping[str, Any]]) -> Iterator[Reply]:
        """In order. A request holds `messages` and any other keywords of a chat completion.

        Raises `PreparationError` once the retries are used up, or the key is refused.
        """
        tasks, has_failed, waiting = SimpleQueue[_Task | None](), Event(), deque[Future[Reply]]()
        try:
            for number, request in enumerate(requests):
                if number < self._at_once:
                    # Python waits for a pool's threads as it exits, so Ctrl-C would wait for the slowest reply.
                    Thread(target=self._work, args=(tasks, has_failed), daemon=True).start()
                waiting.append(Future())
                tasks.put((request, waiting[-1]))
                if len(waiting) >= _AHEAD * self._at_once:
                    yield waiting.popleft().result()
            while waiting:
                yield waiting.popleft().result()
        finally:
            for future in waiting:
                future.cancel()
            for _ in range(self._at_once):
                tasks.put(None)

    def _work(self, tasks: SimpleQueue[_Task | None], has_failed: Event) -> None:
        # Tasks are taken in order, so all before a failed one are still answered.
        while not has_failed.is_set() and (task := tasks.get()):
            request, future = task
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(self._reply(request))
                except Exception as error:  # noqa: BLE001 (the caller's thread raises it)
                    has_failed.set()
                    future.set_exception(error)

    def _reply(self, request: Mapping[str, Any]) -> Reply:
        import openai

        body = {"model": self._model, **request}
        body |= body.pop("extra_body", {})
        try:
            answer = self._client.post("/chat/completions", body=body, cast_to=bytes).decode(errors="replace")
        except (openai.AuthenticationError, openai.PermissionDeniedError):
            cause = "refused the key" if self._key else "needs a key"
            raise PreparationError(f"{self._url} {cause}. Give its key in {self._key_variable}.") from None
        except openai.APIStatusError as error:
            said = self._quoted(f"status {error.status_code}: {error.response.text}")
            if error.status_code in _BAD_REQUEST:
                return Reply(error=said)
            hint = " Check the model's name, and that the URL ends as in /v1." * (error.status_code == 404)
            raise PreparationError(f"{self._url} gave no reply: {said}.{hint}") from None
        except openai.OpenAIError as error:
            raise PreparationError(f"{self._url} gave no reply: {self._quoted(str(error))}") from None
        try:
            choices = _Completion.model_validate(json.loads(answer)).choices
        except (ValueError, RecursionError):
            raise PreparationError(f"{self._url} gave no chat completion, but: {self._quoted(answer)}") from None
        reply = choices[0].as_reply() if choices else Reply()
        return reply._replace(error=self._quoted(reply.error))

    def _quoted(self, said: str) -> str:
        """A server may repeat the key in its message."""
        for spelling in (self._key, json.dumps(self._key)[1:-1], self._key.replace("/", "\\/")) if self._key else ():
            said = said.replace(spelling, "[the key]")
        return " ".join(said[:_LONGEST_MESSAGE].split())


def _is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ip_address(host).is_loopback
    return host == "localhost"


# The library does not check what a server sends. These are the parts that are read.
class _Function(BaseModel):
    name: str
    arguments: Any = None

    def as_call(self) -> dict[str, Any] | None:
        arguments = self.arguments or {}
        with suppress(ValueError, RecursionError):
            arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
        return {"name": self.name, "arguments": arguments} if isinstance(arguments, dict) else None


class _Call(BaseModel):
    function: _Function


class _Part(BaseModel):
    text: str = ""


class _Message(BaseModel):
    content: str | list[_Part] | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    refusal: str | None = None
    tool_calls: list[_Call] | None = None


class _Choice(BaseModel):
    message: _Message
    finish_reason: str | None = None

    def as_reply(self) -> Reply:
        message = self.message
        if message.refusal or self.finish_reason == "content_filter":
            return Reply(error=message.refusal or "its content filter stopped the reply")
        text = "".join(part.text for part in message.content) if isinstance(message.content, list) else message.content
        calls = [each.function.as_call() for each in message.tool_calls or ()]
        return Reply(
            text or "",
            self.finish_reason in ("length", "abort", "error"),
            tuple(filter(None, calls)),
            reasoning=message.reasoning_content or message.reasoning or "",
            is_malformed=None in calls,
        )


class _Completion(BaseModel):
    choices: list[_Choice]
