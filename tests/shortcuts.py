"""Costs that a real run pays once and never notices, and that a thousand tiny runs need not each pay."""

import gc
import os
from functools import lru_cache

import jinja2
from warm import WithWarmPython

from tunefork._checks import supervisor
from tunefork._devices import Cpu


def take_shortcuts():
    supervisor.sys = WithWarmPython()
    # peft compiles the template of its model card for every adapter that it saves.
    new = jinja2.Template.__new__
    jinja2.Template.__new__ = staticmethod(lru_cache(new))
    rate = lru_cache(Cpu().measured_flops)
    Cpu.measured_flops = lambda _, dtype: rate(dtype)
    os.fsync = lambda _: None  # It guards against a power cut, which no test simulates.
    # What is imported by now stays, and walking through it makes a full collection take most of a second.
    gc.freeze()
