"""What a step cost: its tokens, operations, time and memory."""

from collections import Counter
from collections.abc import Sequence
from enum import Enum, auto
from typing import Any

from tunefork._core.sequences import TokenSequence
from tunefork._distributed.ranks import Ranks
from tunefork._models.flops import FlopCounter
from tunefork._models.policy import Policy
from tunefork._training.tracer import Tracer


class Purpose(Enum):
    TRAINING = auto()
    EVALUATION = auto()
    # The forward passes that prepare a step cost operations, and add nothing to its tokens.
    NO_GRAD = auto()
    SAMPLING = auto()


class ThroughputMeter:
    def __init__(self, policy: Policy, ranks: Ranks, peak_flops: float) -> None:
        """`peak_flops` is that of one device."""
        self._ranks = ranks
        self._policy = policy
        self._peak_flops = peak_flops * ranks.size
        self._flops_of = FlopCounter(policy)
        self._tracer = Tracer(policy.device)
        self.phase = self._tracer.phase
        self.restart()

    def restart(self) -> None:
        """Time since the last reading, such as that of writing files, counts for no step."""
        self._tokens: Counter[str] = Counter()
        self._flops = 0.0
        self._tracer.reset()

    def count(self, micro_batches: Sequence[Sequence[TokenSequence]], purpose: Purpose) -> None:
        for sequences in micro_batches:
            self._flops += self._flops_of(sequences, trains=purpose is Purpose.TRAINING)
            targets = sum(sequence.target_count for sequence in sequences)
            if purpose is Purpose.SAMPLING:
                self._tokens.update(sampled_tokens=targets)
            elif purpose is not Purpose.NO_GRAD:
                computed = self._policy.computed_tokens(sequences)
                self._tokens.update(tokens=sum(map(len, sequences)), trained_tokens=targets, computed_tokens=computed)

    def read(self) -> dict[str, Any]:
        """Work is that of all ranks, memory that of the fullest, and times are this rank's."""
        metrics = self._tracer.collect(self._flops or None, self._peak_flops)
        peaks = ("peak_memory_bytes", "peak_host_memory_bytes")
        highest = zip(peaks, self._ranks.all_reduce_max([metrics.get(name, 0) for name in peaks]), strict=True)
        return {**self._tokens, **metrics, **{name: peak for name, peak in highest if name in metrics}}
