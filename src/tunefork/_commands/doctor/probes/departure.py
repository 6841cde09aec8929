"""Finding the module in which a pass on the device first departs from the same pass on the CPU."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, nn

from tunefork._commands.doctor.probes.trial import on_host
from tunefork._kernels.trials import relative_gap

_OUTSIDE = "the head and the loss"


class Point(NamedTuple):
    """A tensor that crosses a module's border."""

    # The module whose code computed it. An input, or an output's gradient, is the work of the caller.
    maker: str
    what: str
    is_gradient: bool
    visit: int


class Recording:
    """Host copies of what enters and leaves each module, in the order of computation: forward, then backward."""

    def __init__(self) -> None:
        self.tensors: dict[Point, Tensor] = {}
        self._callers = [_OUTSIDE]
        self._called: set[str] = set()
        self._visits: Counter[str] = Counter()

    @contextmanager
    def of(self, model: nn.Module) -> Iterator[None]:
        with ExitStack() as hooks:
            for name, module in model.named_modules():
                if name:
                    hooks.enter_context(module.register_forward_pre_hook(partial(self._enter, name), with_kwargs=True))
                    hooks.enter_context(module.register_forward_hook(partial(self._leave, name)))
            for name, weight in model.named_parameters():
                if weight.requires_grad:
                    hooks.enter_context(weight.register_hook(partial(self._keep_weights_gradient, name)))
            yield

    def first_departure(self, expected: "Recording", limit: float, gradient_limit: float) -> Point | None:
        for point, found in self.tensors.items():
            theirs = expected.tensors.get(point)
            # A gradient that should be zero is only rounding, and has no relative gap.
            if theirs is None or theirs.shape != found.shape or not theirs.abs().max() > 1e-7:
                continue
            if not relative_gap(found, theirs) <= (gradient_limit if point.is_gradient else limit):
                return point
        return None

    def _keep_weights_gradient(self, name: str, gradient: Tensor) -> None:
        # A fused layer reads its parts' weights without calling them.
        maker = max((each for each in self._called if name.startswith(f"{each}.")), key=len, default=_OUTSIDE)
        self._keeper(maker, f"the gradient of {name}", is_gradient=True)(gradient)

    def _enter(self, name: str, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        watch = partial(self._watch, what=f"the input of {name}", maker=self._callers[-1], gradient_maker=name)
        self._callers.append(name)
        self._called.add(name)
        if args:
            return (watch(args[0]), *args[1:]), kwargs
        return args, {key: watch(value) if key == "hidden_states" else value for key, value in kwargs.items()}

    def _leave(self, name: str, module: nn.Module, args: tuple[Any, ...], output: Any) -> Any:
        self._callers.pop()
        watch = partial(self._watch, what=f"the output of {name}", maker=name, gradient_maker=self._callers[-1])
        return (watch(output[0]), *output[1:]) if type(output) is tuple else watch(output)

    def _watch(self, value: Any, what: str, maker: str, gradient_maker: str) -> Any:
        if not isinstance(value, Tensor) or not value.is_floating_point():
            return value
        self._keeper(maker, what, is_gradient=False)(value)
        if value.requires_grad:
            # A view has a gradient of its own: the share that crosses this border, at the moment when it does.
            value = value.view_as(value)
            value.register_hook(self._keeper(gradient_maker, f"the gradient at {what}", is_gradient=True))
        return value

    def _keeper(self, maker: str, what: str, is_gradient: bool) -> Callable[[Tensor], None]:
        self._visits[what] += 1
        point = Point(maker, what, is_gradient, self._visits[what])

        def keep(tensor: Tensor | None) -> None:
            if tensor is not None:
                self.tensors[point] = on_host(tensor).clone()

        return keep
