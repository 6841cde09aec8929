"""The sampling of one rollout, which its caller may leave for a while: by the local sampler, or by servers."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import ExitStack
from dataclasses import replace
from itertools import chain

from tunefork._core.background import in_background
from tunefork._core.sequences import Completion
from tunefork._generation.episodes import Episodes, at_once
from tunefork._generation.hosts import Hosts
from tunefork._generation.sampling import Sampler, SamplingRequest
from tunefork._generation.sampling.server import ServerSampler

Groups = list[list[Completion]]
# Begins the episodes of some of the requests. Gives None where there are no tools.
BeginEpisodes = Callable[[slice], Episodes | None]


class LocalDrawing:
    """It samples only inside `finish` and `get_ahead`, with the weights that the policy then has."""

    def __init__(
        self, sampler: Sampler, hosts: Hosts, requests: Sequence[SamplingRequest], begin: BeginEpisodes
    ) -> None:
        self._sampler, self._requests, self._share = sampler, requests, hosts.share(len(requests))
        self._episodes = begin(slice(None))
        self._groups: Groups | None = None
        # This host's groups.
        self.own: Future[Groups] = Future()

    @property
    def needs_policy(self) -> bool:
        return self._groups is None

    def get_ahead(self) -> None:
        """Until all that is left waits for slow tools."""
        self._advance(may_pause=True)

    def finish(self) -> Groups:
        if self._groups is None:
            self._advance(may_pause=False)
        assert self._groups is not None
        return self._groups

    def _advance(self, may_pause: bool) -> None:
        sampler, episodes = self._sampler, self._episodes
        with sampler.with_one_policy():
            self._groups = episodes.advance(at_once(sampler), may_pause) if episodes else sampler(self._requests)
        if self._groups is not None:
            self.own.set_result(self._groups[self._share])

    def close(self) -> None:
        self.own.cancel()


class ServedDrawing:
    """The servers get the policy's weights as it begins. Each host then asks them for its own groups."""

    needs_policy = False

    def __init__(
        self, server: ServerSampler, hosts: Hosts, requests: Sequence[SamplingRequest], begin: BeginEpisodes
    ) -> None:
        self._server, self._hosts, self._requests, self._begin = server, hosts, requests, begin
        self._groups: Groups | None = None
        self._is_ahead = False
        self._serving = ExitStack()
        self._serving.enter_context(server.with_one_policy())
        # This host's groups.
        self.own: Future[Groups] = Future()

    def get_ahead(self) -> None:
        """Returns at once."""
        self.own, self._is_ahead = in_background(self._draw_own), True

    def finish(self) -> Groups:
        def to_share() -> Groups:
            if not self._is_ahead:
                self.own.set_result(self._draw_own())
            return [list(map(_without_environment, group)) for group in self.own.result()]

        if self._groups is None:
            with self._serving:
                self._groups = list(chain(*self._hosts.each(to_share, "The server had not answered.")))
            share = self._hosts.share(len(self._requests))
            if self._groups[share]:
                self._groups[share] = self.own.result()
        return self._groups

    def _draw_own(self) -> Groups:
        share = self._hosts.share(len(self._requests))
        if not self._requests[share]:
            return []
        if episodes := self._begin(share):
            return episodes.advance(self._submit) or []
        return [each.result() for each in self._submit(self._requests[share])]

    def _submit(self, requests: Sequence[SamplingRequest]) -> list[Future[list[Completion]]]:
        return list(map(self._server.submit, requests))

    def close(self) -> None:
        self._serving.close()


def _without_environment(completion: Completion) -> Completion:
    transcript = completion.transcript
    return replace(completion, transcript=replace(transcript, environment=None)) if transcript else completion


Drawing = LocalDrawing | ServedDrawing
