"""Costs that a real run pays once and never notices, and that a thousand tiny runs need not each pay."""

import gc
import os
import re
import warnings
from contextlib import suppress
from functools import cache, lru_cache, partial
from pathlib import Path

import jinja2
import torch
import yaml
from warm import WithWarmPython

from tunefork._checks import supervisor
from tunefork._data import cache as data_cache
from tunefork._devices import Cpu
from tunefork._generation.workers import pool

# Short, without escapes or tabs, and not deeply nested: libyaml and PyYAML's own parser read such a text alike.
_SIMPLE_YAML = re.compile(rb"(?:(?!\[\[)[\n -\[\]-~]){,4000}")
# Multiplications. The products of the tiny models are smaller, and so keep torch's own kernels.
_LARGE_PRODUCT = 2**21


def take_shortcuts():
    supervisor.sys = WithWarmPython()
    # peft compiles the template of its model card for every adapter that it saves.
    new = jinja2.Template.__new__
    jinja2.Template.__new__ = staticmethod(lru_cache(new))
    rate = lru_cache(Cpu().measured_flops)
    Cpu.measured_flops = lambda _, dtype: rate(dtype)
    # A worker that imported a test's own module would import torch too.
    is_script, tests = pool.is_running_script, Path(__file__).parent
    pool.is_running_script = lambda file: is_script(file) or Path(file).is_relative_to(tests)
    os.fsync = lambda _: None  # It guards against a power cut, which no test simulates.
    yaml.safe_load = partial(_load_yaml, yaml.safe_load)
    # Each command measures every entry that the earlier tests have left. Only a test that sets a limit can reach one.
    drop = data_cache._drop_least_recently_used
    data_cache._drop_least_recently_used = lambda limit: drop(limit) if "TUNEFORK_CACHE_LIMIT" in os.environ else None
    if "TORCH_SIM" in os.environ:
        multiply_halves_in_fp32()
    # What is imported by now stays, and walking through it makes a full collection take most of a second.
    gc.freeze()


def _load_yaml(load, text):
    """A run reads its config.yaml several times, which in pure Python is a twentieth of a tiny run."""
    if yaml.__with_libyaml__ and isinstance(text, bytes) and _SIMPLE_YAML.fullmatch(text):
        with suppress(yaml.YAMLError):  # It is raised again below, in the words that a user sees.
            return yaml.load(text, yaml.CSafeLoader)
    return load(text)


@cache
def multiply_halves_in_fp32():
    """Large products in bf16 and fp16 sum in fp32 and round once, as an accelerator's do.

    On a CPU without those types, torch's own take fifty times as long, and one preflight 6 s. Every product then goes
    through Python, so this is only for processes that have the simulator or run probes.
    """

    def product(name, keys, *tensors, **options):
        left, right = tensors[-2:]
        is_half = left.dtype in (torch.bfloat16, torch.float16) and all(each.dtype == left.dtype for each in tensors)
        if not is_half or left.numel() * right.shape[-1] < _LARGE_PRODUCT:
            return kernels[name].call_boxed(keys, *tensors, **options)
        out = tensors[0] if name.endswith("_") else options.pop("out", None)
        functional = kernels[name.removesuffix(".out").removesuffix("_")]
        result = functional.call_boxed(keys, *(each.float() for each in tensors), **options)
        return result.to(left.dtype) if out is None else out.resize_(result.shape).copy_(result)

    # The simulator reaches the CPU's kernels through their `out` forms.
    names = "mm", "mm.out", "bmm", "bmm.out", "addmm", "addmm.out", "addmm_"
    kernels = {name: torch.library.get_kernel(f"aten::{name}", "CPU") for name in names}
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for name in names:
            library.impl(name, partial(product, name), "CPU", with_keyset=True, allow_override=True)
    return library  # The cache keeps it, and with it the kernels.
