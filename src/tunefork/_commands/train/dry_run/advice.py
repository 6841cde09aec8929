"""Changes to a run's settings under which it is forecast to fit."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

from tunefork._commands.train.dry_run.forecast import Forecast, Forecaster, ranks_on_host
from tunefork._config import TrainSettings, flag
from tunefork._config.adapters import why_incompatible
from tunefork._data import Dataset
from tunefork._devices import Capability, Device, Precision, find_accelerators

Changes = dict[str, Any]
# The most devices that a host commonly has.
_RANKS_ON_A_LARGE_HOST = 8


@dataclass(frozen=True)
class Adviser:
    forecast: Forecaster
    settings: TrainSettings
    precision: Precision
    device: Device
    data: Dataset

    def options(self) -> list[dict[str, Any]]:
        """Each is enough alone. Those that keep the run's result come first."""
        lean = self._lean()
        if lean and (found := self._first_to_fit([*({name: value} for name, value in lean.items()), lean])):
            return found
        cheaper = self._cheaper()
        singles = [[{name: value}, {name: value, "recompute": True}] for name, value in cheaper.items()]
        found = self._best_of_each(lean, [*self._spreads(), *singles, self._shorter()])
        # Not everyone has more devices, so the search goes on until one device will do.
        if not cheaper or any("nproc" not in option["settings"] for option in found):
            return found
        cheapest = [lean | cheaper, *([lean | cheaper | {"quantize": "nf4"}] if "adapter" in cheaper else [])]
        ladders = [self._shorter()] if found else [*self._spreads(), self._shorter()]
        return found + (self._first_to_fit(cheapest) or self._best_of_each(cheapest[-1], ladders))

    def _lean(self) -> Changes:
        """What the run would do by itself, had the settings left it free to, or the budget not been too bold."""
        plan = self._under({}).plan
        changes: Changes = {}
        if plan and plan.micro_tokens.value > self.data.longest:
            changes["micro_tokens"] = self.data.longest
        if plan and not plan.recompute.value:
            changes["recompute"] = True
        return changes

    def _cheaper(self) -> Changes:
        changes: Changes = {}
        if self.precision.name == "fp32" and not self.device.lacks(Capability.BF16):
            changes["precision"] = "bf16"
        if self.settings.adapter == "none":
            changes["adapter"] = "lora"
        elif self.settings.quantize == "none":
            changes["quantize"] = "nf4"
        return changes

    def _spreads(self) -> list[list[Changes]]:
        # The CPU's ranks share one memory, so more of them gain nothing.
        if self.device.is_host or self.device.lacks(Capability.FSDP):
            return []
        if why_incompatible("sft", self.settings.adapter, self.settings.quantize, "fsdp"):
            return []
        most = max(len(find_accelerators()), _RANKS_ON_A_LARGE_HOST)
        now = ranks_on_host(self.settings)
        # --devices fixes the number of ranks.
        counts = (
            [] if self.settings.devices else [count for count in range(now + 1, most + 1) if count.bit_count() == 1]
        )
        sharded: Changes = {"parallel": "fsdp"}
        more = [sharded | {"nproc": count} for count in counts]
        ladder = [sharded, *more]
        if self.settings.shard_size:
            ladder = [each | {"shard_size": each.get("nproc", now) * self.settings.nodes} for each in ladder]
        return [ladder] if self.settings.offload else [ladder, [sharded | {"offload": True}]]

    def _shorter(self) -> Iterator[Changes]:
        """Powers of two, as long as most records keep a trained token."""
        if self.settings.new_tokens:
            return
        first_targets = sorted(int(example.sequences[0].trained.argmax()) for example in self.data)
        lengths = (2**power for power in range((self.data.longest - 1).bit_length() - 1, 0, -1))
        for length in takewhile(lambda length: length > first_targets[len(first_targets) // 2], lengths):
            has_budget = self.settings.micro_tokens or "micro_tokens" in self._lean()
            yield {"max_length": length} | ({"micro_tokens": length} if has_budget else {})

    def _best_of_each(self, common: Changes, ladders: Iterable[Iterable[Changes]]) -> list[dict[str, Any]]:
        return [found for ladder in ladders for found in self._first_to_fit(common | each for each in ladder)]

    def _first_to_fit(self, ladder: Iterable[Changes]) -> list[dict[str, Any]]:
        for changes in ladder:
            forecast = self._under(changes)
            if forecast.fits_with_room:
                return [{"flags": _flags(changes), "settings": changes, "total_bytes": forecast.memory.total}]
        return []

    def _under(self, changes: Changes) -> Forecast:
        precision = Precision(changes.get("precision", self.precision.name))
        return self.forecast(self.settings.model_copy(update=changes), precision)


def _flags(changes: Changes) -> str:
    return " ".join(flag(name) if value is True else f"{flag(name)} {value}" for name, value in changes.items())
