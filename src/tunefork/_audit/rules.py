"""Which names and strings belong to a vendor. The vendors themselves are in rules.toml."""

import re
import tomllib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from importlib.resources import files
from typing import Any

# What may follow a device type: an index, or the place for one in an f-string or a format string.
_DEVICE = re.compile(r"([a-z]+)(?::(?:\d+|\{[^{}]*\}|%[dis])?)?")
_BACKEND_FOR_EACH_DEVICE = re.compile(r"[a-z]+:[a-z]+(,[a-z]+:[a-z]+)*")
_DOTTED_TORCH_NAME = re.compile(r"torch(\.\w+)+")
# Where a shell would set variables: at the start of a command, or after a word that introduces them.
_ASSIGNMENTS = re.compile(r"(?:^|[;&|\n]|\b(?:export|env|sudo) | -e | --env )[ \t]*((?:\w+=[^\s;&|]* +)*\w+=)")
_CALLS_GIVEN_A_COMMAND = ("system", "popen", "Popen", "run", "call", "check_call", "check_output", "getoutput")
_CALLS_GIVEN_A_DEVICE_TYPE = ("autocast", "GradScaler", "ShardedGradScaler", "custom_fwd", "custom_bwd")


@dataclass(frozen=True)
class Binding:
    vendor: str
    portable: str


class Rules:
    def __init__(self) -> None:
        table = tomllib.loads(files(__package__).joinpath("rules.toml").read_text(encoding="utf-8"))
        self._portable: dict[str, str] = table["portable"]
        self._members: dict[str, str] = table["members"]
        self._bindings: dict[str, dict[str, Binding]] = {}
        for vendor, entry in table["vendors"].items():
            for place, word, kind in _spell_out(entry):
                self._bindings.setdefault(place, {})[word] = Binding(vendor, self._portable[kind])

    def method(self, name: str) -> Binding | None:
        return self._bindings["method"].get(name)

    def attribute(self, name: str) -> Binding | None:
        return self._bindings["attribute"].get(name)

    def mask(self, variable: str) -> Binding | None:
        return self._bindings["mask"].get(variable)

    def default_device(self, callee: str) -> Binding | None:
        found = self._bindings["default"].get(callee)
        return found and Binding(found.vendor, self._members[callee.rpartition(".")[2]])

    def dotted_name(self, name: str) -> Binding | None:
        parts = name.split(".")
        for length in range(1, len(parts) + 1):
            if found := self._bindings["name"].get(".".join(parts[:length])):
                known = [self._members[part] for part in parts[length - 1 :] if part in self._members]
                if parts[0] == "torch" and parts[-1].endswith("Tensor"):
                    return Binding(found.vendor, self._portable["tensor_type"])
                return Binding(found.vendor, known[-1]) if known else found
        return None

    def string(self, text: str, callee: str = "", is_compared: bool = False) -> Binding | None:
        """Only a string that is wholly a vendor's word counts, so that prose does not."""
        if (match := _DEVICE.fullmatch(text)) and (found := self._bindings["device"].get(match[1])):
            if callee in _CALLS_GIVEN_A_DEVICE_TYPE:
                return Binding(found.vendor, self._members[callee])
            is_tested = is_compared or callee in ("startswith", "hasattr")
            return Binding(found.vendor, self._portable["device_test"]) if is_tested else found
        if _BACKEND_FOR_EACH_DEVICE.fullmatch(text):
            return next(filter(None, map(self._bindings["backend"].get, re.split("[:,]", text))), None)
        if _DOTTED_TORCH_NAME.fullmatch(text):
            return self.dotted_name(text)
        if "=" in text:
            assignments = text if callee in _CALLS_GIVEN_A_COMMAND else " ".join(_ASSIGNMENTS.findall(text))
            return next(filter(None, map(self.mask, re.findall(r"\b(\w+)=", assignments))), None)
        return self._bindings["backend"].get(text) or self._bindings["attention"].get(text) or self.mask(text)


def _spell_out(vendor: Mapping[str, Any]) -> Iterator[tuple[str, str, str]]:
    """Where each of a vendor's words stands in code, the word, and which portable form replaces it."""
    if device := vendor.get("device"):
        yield "device", device, "device"
        yield "method", device, "method"
        yield "attribute", f"is_{device}", "property"
        yield "name", f"torch.Tensor.{device}", "method"
        yield "name", f"torch.nn.Module.{device}", "method"
        yield "name", f"torch.{device}", "module"
        yield "name", f"torch.backends.{device}", "switch"
        yield "name", f"torch.version.{device}", "version"
        for profiler in ("torch.profiler", "torch.autograd"):
            yield "name", f"{profiler}.ProfilerActivity.{device.upper()}", "activity"
    for backend in vendor.get("backends", ()):
        yield "backend", backend, "backend"
        yield "name", f"torch.distributed.Backend.{backend.upper()}", "backend"
        yield "name", f"torch.distributed.is_{backend}_available", "backend"
        yield "name", f"torch.distributed.ProcessGroup{backend.upper()}", "backend"
    for name in vendor.get("names", ()):
        yield "name", name, "version" if name.startswith("torch.version.") else "switch"
    yield from (("attention", kernel, "attention") for kernel in vendor.get("attention", ()))
    yield from (("mask", mask, "mask") for mask in vendor.get("masks", ()))
    yield from (("name", package, "package") for package in vendor.get("packages", ()))
    yield from (("default", callee, "device") for callee in vendor.get("defaults", ()))
