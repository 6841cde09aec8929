"""How a job's ranks divide its work and its weights. Ranks that exchange the most are neighbours, and share a host."""

from dataclasses import dataclass
from typing import Self

from tunefork._config.settings import ParallelSettings
from tunefork._core.errors import RefusedError


@dataclass(frozen=True)
class Mesh:
    ranks: int = 1
    # The ranks that hold one copy of the weights between them. None without FSDP.
    shards: int | None = None
    # The ranks that share each micro-batch's tokens.
    context: int = 1
    # The ranks that share each layer's experts.
    experts: int = 1

    @classmethod
    def of(cls, settings: ParallelSettings, ranks: int) -> Self:
        context, experts = settings.context_parallel or 1, settings.expert_parallel or 1
        shards = settings.shard_size or ranks
        for name, size in (("shard-size", shards), ("context-parallel", context), ("expert-parallel", experts)):
            if ranks % size:
                whole = f"does not divide the {ranks} ranks" if ranks > 1 else "needs several ranks: add --nproc"
                raise RefusedError(f"--{name} {size} {whole}.")
        if shards % experts:
            raise RefusedError(f"--expert-parallel {experts} does not divide --shard-size {shards}.")
        return cls(ranks, shards if settings.uses_fsdp and (ranks > 1 or settings.offload) else None, context, experts)

    @property
    def is_sharded(self) -> bool:
        return self.shards is not None

    @property
    def replicas(self) -> int:
        return self.ranks // (self.shards or 1)

    @property
    def data_ranks(self) -> int:
        """The micro-batches that run at the same time."""
        return self.ranks // self.context

    def __str__(self) -> str:
        if not self.is_sharded:
            return f"{self.ranks} ranks under DDP" if self.ranks > 1 else "one process"
        parts = [f"{self.ranks} rank{'s' * (self.ranks > 1)} under FSDP"]
        parts += [f"{self.replicas} replicas"] * (self.replicas > 1)
        parts += [f"each micro-batch over {self.context}"] * (self.context > 1)
        parts += [f"the experts over {self.experts}"] * (self.experts > 1)
        return ", ".join(parts)
