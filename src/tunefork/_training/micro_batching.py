"""Gradient accumulation: cutting a step into each rank's micro-batches, and cutting smaller when memory runs out."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Generic

from tunefork._config.types import flag
from tunefork._core.choices import Choice
from tunefork._core.errors import RankOutOfMemoryError, RunFailedError
from tunefork._core.forest import count_nodes, cut_micro_batches, in_forest_order
from tunefork._core.terminal import warn
from tunefork._devices import Device
from tunefork._distributed.parallel import Parallel
from tunefork._distributed.ranks import Ranks
from tunefork._models.fast.patches import FastPath
from tunefork._models.fast.savings import Savings
from tunefork._models.memory.plan import why_host_is_full
from tunefork._models.policy import Policy
from tunefork._objectives.base import BatchItem, Item, sequences_of
from tunefork._training.metrics import Purpose, ThroughputMeter


@dataclass(frozen=True)
class MicroBatch(Generic[Item]):
    items: Sequence[Item]
    # It counts for nothing, and only keeps this rank's collectives in step with the others'.
    is_filler: bool
    # Of the ranks that share a micro-batch, one answers for its sums.
    is_counted: bool
    is_last: bool


@dataclass(frozen=True)
class MicroBatchRunner:
    """Gives this rank its micro-batches, and smaller ones each time that memory runs out.

    for attempt in runner.attempts(items, purpose):
        with attempt as micro_batches:
            result = work(micro_batches)

    The work belongs in a function of its own, so that the tensors of a failed attempt go with its frame.
    """

    parallel: Parallel
    budget: "TokenBudget"
    meter: ThroughputMeter

    @property
    def policy(self) -> Policy:
        return self.budget.policy

    @property
    def device(self) -> Device:
        return self.policy.device

    def attempts(self, items: Sequence[Item], purpose: Purpose) -> Iterator["Attempt[Item]"]:
        context = self.policy.context
        while True:
            by_rank = self.budget.cut(items)
            own = by_rank[self.parallel.ranks.rank // context.size]
            fillers = self.parallel.micro_batch_count(len(own), max(map(len, by_rank))) - len(own)
            planned = [(each, False) for each in own] + [([min(items, key=size_of)], True) for _ in range(fillers)]
            micro_batches = [
                MicroBatch(each, is_filler, is_counted=not (is_filler or context.index), is_last=n == len(planned))
                for n, (each, is_filler) in enumerate(planned, 1)
            ]
            attempt = Attempt(micro_batches, self.device)
            with self.policy.patches.cached_weights():
                yield attempt
            if not attempt.ran_out_of_memory:
                break
            self.budget.shrink(attempt.latest)
            self.parallel.recover()
            self.policy.zero_grad()
            self.device.empty_cache()
        self.meter.count([sequences_of(each) for share in by_rank for each in share], purpose)


@dataclass
class Attempt(Generic[Item]):
    """One try at a rank's micro-batches. Its `with` block swallows an out-of-memory error, and no other."""

    micro_batches: Sequence[MicroBatch[Item]]
    device: Device
    # The items of the micro-batch that was begun last, which is to blame if memory runs out.
    latest: Sequence[Item] = ()
    ran_out_of_memory: bool = False

    def __iter__(self) -> Iterator[MicroBatch[Item]]:
        for micro_batch in self.micro_batches:
            self.latest = micro_batch.items
            yield micro_batch

    def __enter__(self) -> Iterable[MicroBatch[Item]]:
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> bool:
        self.ran_out_of_memory = isinstance(error, RuntimeError | MemoryError) and self.device.is_out_of_memory(error)
        return self.ran_out_of_memory


@dataclass
class TokenBudget:
    """How many tokens a micro-batch may hold."""

    policy: Policy
    ranks: Ranks
    micro_tokens: int

    def cut(self, items: Sequence[Item]) -> list[list[list[Item]]]:
        """The micro-batches of every rank, or group that shares them. Each rank works out the same answer."""
        # Without the forest each sequence goes through the model alone, and holding several only costs memory.
        budget = self.micro_tokens if FastPath.FOREST in self.policy.fast_paths else 0
        size = self.policy.held_tokens if budget and self.policy.holds_every_token else None

        def micro_batches_of(share: list[Item]) -> list[list[Item]]:
            cuts = cut_micro_batches([item.sequences for item in share], budget, self.policy.rope_regime, size)
            return [[share[index] for index in cut] for cut in cuts]

        return [micro_batches_of(share) for share in _balance(items, self.ranks.size // self.policy.context.size)]

    def shrink(self, failed: Sequence[BatchItem]) -> None:
        """After a micro-batch ran out of memory, make the next try need less, or end the job."""
        problem = f"{self.policy.device} ran out of memory"
        if not (smaller := self._half_of(failed)):
            raise RunFailedError(f"{problem} on a single record. Lower --max-length.")
        self.micro_tokens = smaller
        warn(f"{problem}. Trying again with --micro-tokens {smaller}.")

    def _half_of(self, items: Sequence[BatchItem]) -> int | None:
        """In tokens. None for a single item, which cannot be split."""
        return self.policy.held_tokens(sequences_of(items)) // 2 if len(items) > 1 else None


@dataclass
class TrainingTokenBudget(TokenBudget):
    """A run can also turn on `Savings`, and records what it changes."""

    # The savings that the settings or the device decide.
    fixed: Collection[str]
    resume_command: str
    record: Callable[[str, Choice[int]], None]

    def state(self) -> dict[str, int]:
        """By the names of their settings, the values that a resumed run keeps."""
        return {"micro_tokens": self.micro_tokens, **self.policy.patches.savings._asdict()}

    def next_try(self, failed: Sequence[BatchItem]) -> dict[str, int]:
        """The one change to `state` after these items ran out of memory. Empty when nothing is left to try."""
        if smaller := self._half_of(failed):
            return {"micro_tokens": smaller}
        savings, tokens = self.policy.patches.savings, self.policy.held_tokens(sequences_of(failed))
        left = [name for name in Savings._fields if name not in self.fixed and not getattr(savings, name)]
        if why_host_is_full(self.policy, tokens, self.ranks.local_size):
            left = [name for name in left if name != "offload_activations"]
        return {left[0]: True} if left and self.policy.layers else {}

    def shrink(self, failed: Sequence[BatchItem]) -> None:
        problem, patches = f"{self.policy.device} ran out of memory", self.policy.patches
        if not (change := self.next_try(failed)):
            ways = "a lower --max-length, or --parallel fsdp or --context-parallel on more devices"
            raise RunFailedError(
                f"{problem} on a single record. Try {'' if patches.savings.recompute else '--recompute, '}{ways}."
            )
        if self.ranks.size > 1:
            # The other ranks are inside a collective, and cannot be called back.
            smaller_run = {name: value for name, value in (self.state() | change).items() if value}
            raise RankOutOfMemoryError(
                f"{problem} on rank {self.ranks.rank}. Go on with: {self.resume_command} {_flags(smaller_run)}",
                smaller_run,
            )
        warn(f"{problem}. Doing the step again with {_flags(change)}.")
        ((name, value),) = change.items()
        if name == "micro_tokens":
            self.micro_tokens = value
            self.record(name, Choice(value, "memory ran out with more"))
        else:
            patches.save_memory(patches.savings._replace(**{name: True}))
            self.record(name, Choice(True, "memory ran out without it"))


def _flags(values: dict[str, int]) -> str:
    return " ".join(flag(name) if value is True else f"{flag(name)} {value}" for name, value in values.items() if value)


def size_of(item: BatchItem) -> int:
    return count_nodes(item.sequences)


def _balance(items: Sequence[Item], ranks: int) -> list[list[Item]]:
    """Whichever way leaves the busiest rank less to do."""
    if ranks == 1:
        return [list(items)]
    ways = _dealt_out(items, ranks), _in_runs(items, ranks)
    return min(ways, key=lambda shares: max(count_nodes(sequences_of(share)) for share in shares))


def _in_runs(items: Sequence[Item], ranks: int) -> list[list[Item]]:
    """Equal numbers of neighbours, which keeps a prompt's completions on one rank."""
    ordered = [items[index] for index in in_forest_order([item.sequences for item in items])]
    return [ordered[len(ordered) * rank // ranks : len(ordered) * (rank + 1) // ranks] for rank in range(ranks)]


def _dealt_out(items: Sequence[Item], ranks: int) -> list[list[Item]]:
    """The longest first, each to the rank with the fewest tokens so far."""
    shares: list[list[Item]] = [[] for _ in range(ranks)]
    loads = [0] * ranks
    for item in sorted(items, key=size_of, reverse=True):
        lightest = loads.index(min(loads))
        shares[lightest].append(item)
        loads[lightest] += size_of(item)
    return shares
