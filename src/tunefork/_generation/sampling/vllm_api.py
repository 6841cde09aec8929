"""One vLLM server's HTTP routes, and what their answers must look like."""

import os
from collections.abc import Mapping
from functools import cache
from typing import Any, TypeVar

import httpx2
from pydantic import BaseModel, FiniteFloat, ValidationError

from tunefork._core.errors import RefusedError, first_line

T = TypeVar("T", bound=BaseModel)

# For a route that does no work.
_SECONDS_TO_ANSWER = 20
# Reading the certificates takes far longer than a request.
_trusted = cache(httpx2.create_ssl_context)


class ServerError(Exception):
    """A failure that may pass."""


class RejectedError(ServerError):
    """The same server would fail in the same way again."""


class _Logprobs(BaseModel):
    token_logprobs: list[FiniteFloat]


class _Span(BaseModel):
    version: str


class Sample(BaseModel):
    index: int
    token_ids: list[int]
    logprobs: _Logprobs
    finish_reason: str
    # The labels that the server's weights had while it drew the tokens.
    weight_versions: list[_Span] | None = None


class _Samples(BaseModel):
    choices: list[Sample]


class ServedModel(BaseModel):
    id: str
    root: str | None = None
    # An adapter has one.
    parent: str | None = None
    max_model_len: int | None = None


class _Models(BaseModel):
    data: list[ServedModel]


class _WeightInfo(BaseModel):
    weight_version: str


class _Pause(BaseModel):
    is_paused: bool


class Server:
    """Any thread may call it."""

    def __init__(self, url: str) -> None:
        self.url = url
        key = os.environ.get("VLLM_API_KEY", "").strip()
        if not (key.isascii() and key.isprintable()):  # The HTTP library's own error would quote the key.
            raise RefusedError("VLLM_API_KEY has a character that no key can have. Set it again.")
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        # A kept connection that the server has closed would look like a failure.
        limits = httpx2.Limits(max_connections=None, max_keepalive_connections=0)
        self._client = httpx2.Client(headers=headers, limits=limits, verify=_trusted())

    def models(self) -> list[ServedModel]:
        return self._read(_Models, "v1/models").data

    def base(self) -> ServedModel:
        if not (bases := [each for each in self.models() if not each.parent]):
            raise RejectedError("it serves no model")
        return bases[0]

    def label(self, seconds: float = _SECONDS_TO_ANSWER) -> str:
        """vLLM's weight version, which is "default" after a start."""
        return self._read(_WeightInfo, "weight_info", None, seconds).weight_version

    def is_paused(self) -> bool:
        return self._read(_Pause, "is_paused").is_paused

    def complete(self, body: Mapping[str, Any], seconds: float) -> list[Sample]:
        return self._read(_Samples, "v1/completions", body, seconds).choices

    def call(self, route: str, body: Mapping[str, Any] | None = None, seconds: float = _SECONDS_TO_ANSWER) -> bytes:
        """With a body, even an empty one, it is a POST."""
        method, timeout = "GET" if body is None else "POST", httpx2.Timeout(seconds, connect=min(seconds, 10))
        try:
            answer = self._client.request(method, f"{self.url}/{route}", json=body, timeout=timeout)
        except httpx2.HTTPError as error:
            raise ServerError(first_line(error).rstrip(".")) from None
        if answer.is_success:
            return answer.content
        # A server that has started again no longer knows the adapter, and answers with 404.
        may_pass = answer.status_code in (404, 408, 429) or answer.is_server_error
        raise (ServerError if may_pass else RejectedError)(f"/{route} gave {answer.status_code}, {answer.text!r:.300}")

    def _read(
        self, kind: type[T], route: str, body: Mapping[str, Any] | None = None, seconds: float = _SECONDS_TO_ANSWER
    ) -> T:
        try:
            return kind.model_validate_json(self.call(route, body, seconds))
        except ValidationError as error:
            place = ".".join(map(str, error.errors()[0]["loc"])) or "JSON"
            raise RejectedError(f"the answer to /{route} has no usable {place}") from None
