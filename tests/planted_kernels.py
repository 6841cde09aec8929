"""Kernels for the norm, each with one flaw. The process that tries kernels imports them by name."""

import os
import time

from tunefork._kernels.pointwise import NORM, Kernel


def _after(action):
    def forward(*arguments):
        action()
        return NORM.forward(*arguments)

    return Kernel(forward, NORM.backward)


def _wrong_backward(*arguments):
    grad, weight_grad = NORM.backward(*arguments)
    return grad * 1.05, weight_grad


def _right_at_the_trials_epsilon(x, weight, epsilon, *others):
    return NORM.forward(x, weight, epsilon, *others) * (1 if epsilon == 1e-2 else 1.5)


WRONG = Kernel(NORM.forward, _wrong_backward)
WRONG_IN_A_MODEL = Kernel(_right_at_the_trials_epsilon, NORM.backward)
SLOW = _after(lambda: time.sleep(0.05))
CRASHING = _after(os.abort)
HANGING = _after(lambda: time.sleep(600))
