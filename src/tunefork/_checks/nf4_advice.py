"""Telling the user when QLoRA is slow for want of bitsandbytes."""

from dataclasses import replace

from tunefork._checks.fast_paths import ForwardPlan
from tunefork._core.choices import ASKED_FOR, Choice
from tunefork._core.terminal import say
from tunefork._devices import Capability
from tunefork._kernels.candidates import Operator
from tunefork._models.nf4 import nf4_weights
from tunefork._models.policy import Policy


def with_nf4_advice(policy: Policy, plan: ForwardPlan) -> ForwardPlan:
    """Where the `plan` is left with the portable NF4 kernel, its reason gains the cause and the cost."""
    device = policy.device
    choice = plan.kernels.get(Operator.NF4, Choice("portable", "no other kernel is known to be faster here"))
    if choice.value != "portable" or choice.reason == ASKED_FOR or not nf4_weights(policy):
        return plan
    if not device.has_bitsandbytes_kernels or not (why_not := device.lacks(Capability.BITSANDBYTES)):
        return plan
    advice = f"Without bitsandbytes, unpacking NF4 weights takes several times as long ({why_not})."
    say(advice)
    return replace(plan, kernels={**plan.kernels, Operator.NF4: Choice(choice.value, f"{choice.reason}. {advice}")})
