"""Cutting a step into each rank's passes, and cutting smaller when memory runs out."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tunefork._choices import Choice
from tunefork._errors import RunFailedError
from tunefork._forest import count_nodes, cut_micro_batches, in_forest_order
from tunefork._models.policy import FastPath, Policy
from tunefork._objectives.base import G, Group, sequences_of
from tunefork._ranks import Ranks
from tunefork._terminal import warn


@dataclass
class Budget:
    """How many tokens a pass may hold."""

    policy: Policy
    ranks: Ranks
    micro_tokens: int

    def cut(self, groups: Sequence[G]) -> list[list[list[G]]]:
        """Every rank's passes. Each rank works out the same answer, so none needs to ask."""
        # Without the forest each sequence is a pass of its own, and holding several at once only costs memory.
        budget = self.micro_tokens if FastPath.FOREST in self.policy.fast_paths else 0

        def passes_of(share: list[G]) -> list[list[G]]:
            cuts = cut_micro_batches([group.sequences for group in share], budget, self.policy.regime)
            return [[share[index] for index in cut] for cut in cuts]

        return [passes_of(share) for share in _balance(groups, self.ranks.size)]

    def shrink(self, failed: Sequence[Group]) -> None:
        """After a pass ran out of memory, make the next try need less, or end the job."""
        problem = f"{self.policy.device} ran out of memory"
        if not (smaller := _half_of(failed)):
            raise RunFailedError(f"{problem} on a single record. Lower --max-length.")
        self.micro_tokens = smaller
        warn(f"{problem}. Trying again with --micro-tokens {smaller}.")


@dataclass
class TrainingBudget(Budget):
    """A run can also recompute activations, and records what it changes."""

    recompute: bool
    # False where --no-recompute was asked for.
    may_recompute: bool
    resume_command: str
    record: Callable[[str, Choice[int]], None]

    def shrink(self, failed: Sequence[Group]) -> None:
        smaller = _half_of(failed)
        can_recompute = self.may_recompute and not self.recompute and bool(self.policy.layers)
        problem = f"{self.policy.device} ran out of memory"
        if not smaller and not can_recompute:
            ways = "a lower --max-length, or --parallel fsdp on more devices"
            raise RunFailedError(
                f"{problem} on a single record. Try {'' if self.recompute else '--recompute, '}{ways}."
            )
        if self.ranks.size > 1:
            # The other ranks are inside a collective, and cannot be called back.
            flags = f"--micro-tokens {smaller}" if smaller else f"--micro-tokens {self.micro_tokens} --recompute"
            raise RunFailedError(f"{problem} on rank {self.ranks.rank}. Go on with: {self.resume_command} {flags}")
        if smaller:
            self.micro_tokens = smaller
            warn(f"{problem}. Doing the step again with --micro-tokens {smaller}.")
            self.record("micro_tokens", Choice(smaller, "memory ran out with more"))
        else:
            self.recompute = True
            self.policy.recompute_activations(True)
            warn(f"{problem}. Doing the step again with --recompute.")
            self.record("recompute", Choice(True, "memory ran out without it"))


def size_of(group: Group) -> int:
    return count_nodes(group.sequences)


def _half_of(groups: Sequence[Group]) -> int | None:
    """In tokens. None for a single group, which cannot be split."""
    return count_nodes(sequences_of(groups)) // 2 if len(groups) > 1 else None


def _balance(groups: Sequence[G], ranks: int) -> list[list[G]]:
    """Whichever way leaves the busiest rank less to do."""
    if ranks == 1:
        return [list(groups)]
    ways = _dealt_out(groups, ranks), _in_runs(groups, ranks)
    return min(ways, key=lambda shares: max(count_nodes(sequences_of(share)) for share in shares))


def _in_runs(groups: Sequence[G], ranks: int) -> list[list[G]]:
    """Equal numbers of neighbours, which keeps a prompt's completions on one rank."""
    ordered = [groups[index] for index in in_forest_order([group.sequences for group in groups])]
    return [ordered[len(ordered) * rank // ranks : len(ordered) * (rank + 1) // ranks] for rank in range(ranks)]


def _dealt_out(groups: Sequence[G], ranks: int) -> list[list[G]]:
    """The longest first, each to the rank with the fewest tokens so far."""
    shares: list[list[G]] = [[] for _ in range(ranks)]
    loads = [0] * ranks
    for group in sorted(groups, key=size_of, reverse=True):
        lightest = loads.index(min(loads))
        shares[lightest].append(group)
        loads[lightest] += size_of(group)
    return shares
