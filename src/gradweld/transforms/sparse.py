"""Dynamic sparse training: a mask of fixed size, whose members change in rounds."""

import math
import numbers
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal

import torch

from gradweld import ops
from gradweld.compiler.ir import noise
from gradweld.compiler.ir.call import View
from gradweld.compiler.ir.node import ELEMENT
from gradweld.compiler.ir.program import UPDATES, TracedState
from gradweld.compiler.trace import calls
from gradweld.compiler.trace.frame import Frame, StateView, current
from gradweld.compiler.trace.value import Value
from gradweld.errors import RecipeError
from gradweld.interop.tensors import dtensor
from gradweld.recipe.arguments import Count, Fraction, Mark
from gradweld.recipe.parameters import Parameter
from gradweld.recipe.selectors import Selector, everything, matrices, named
from gradweld.recipe.stages import Constraint, defines
from gradweld.recipe.transform import Arguments

Mask = torch.Tensor | Mapping[str, torch.Tensor]
Callback = Callable[[str, torch.Tensor, torch.Tensor, torch.Tensor], object]

_MASK = TracedState("mask", storage="mask")


class _Sparse(Constraint):
    exclusive = True

    def check(self, arguments: Arguments) -> None:
        density, mask, callback = (arguments[key] for key in ("density", "mask", "callback"))
        number = isinstance(density, numbers.Real) and not isinstance(density, bool)
        if not (number and 0 < density <= 1) and (density is not None or mask is None):
            raise RecipeError(f"density must be one number in (0, 1]; got {density!r}")
        masks = mask.values() if isinstance(mask, Mapping) else [] if mask is None else [mask]
        if not all(isinstance(m, torch.Tensor) and ((m == 0) | (m == 1)).all() for m in masks):
            raise RecipeError("mask must be a tensor of 0 and 1, or a mapping of names to such")
        if callback is not None and not callable(callback):
            raise RecipeError("callback must be a function (name, gradient, dropped, grown)")

    def selector(self, arguments: Arguments, on: Selector | None) -> Selector:
        if not isinstance(arguments["mask"], Mapping):
            return self.on if on is None else on
        given = named(arguments["mask"])
        if on is None:
            return given if arguments["density"] is None else matrices | given
        # This selects the same as `on`, and has a misspelt name reported.
        return on & (everything | given)

    def accept(self, arguments: Arguments, parameter: Parameter) -> None:
        mask, shape, block = (
            _given(arguments, parameter),
            parameter.tensor.shape,
            arguments["block"],
        )
        if block > 1 and (len(shape) < 2 or shape[0] % block or shape[1:].numel() % block):
            raise RecipeError(f"its shape {tuple(shape)} does not divide into blocks of {block}")
        if mask is None and arguments["density"] is None:
            raise RecipeError("it has no mask, and there is no density")
        if mask is not None and mask.shape != shape:
            raise RecipeError(f"it is {tuple(shape)}, but its mask is {tuple(mask.shape)}")
        if mask is not None and (_pooled(mask, block) % block**2).any():
            raise RecipeError(f"its mask is not made of whole blocks of {block}")

    def initial(self, arguments: Arguments, parameter: Parameter, seed: int) -> Arguments:
        if (mask := _given(arguments, parameter)) is not None:
            return {"mask": mask}
        weight, block = dtensor.whole(parameter.tensor).cpu(), arguments["block"]
        empty = _pooled(weight, block) == 0
        generator = torch.Generator("cpu").manual_seed(parameter.identity(seed))
        order = torch.randperm(len(empty), generator=generator, device="cpu")
        # Blocks of zeros come last, so that weights loaded from a sparse run all survive.
        order = torch.cat([order[~empty[order]], order[empty[order]]])
        active = torch.zeros_like(empty)
        active[order[: max(round(arguments["density"] * len(empty)), 1)]] = True
        return {"mask": _spread(active, weight.shape, block)}

    def begin(self, weight: torch.Tensor, state: Mapping[str, Any]) -> None:
        # A weight that is already as sparse may be a resumed one, whose mask is yet to be loaded.
        mask = dtensor.whole(state["mask"])
        if dtensor.whole(weight).count_nonzero() > mask.count_nonzero():
            own = dtensor.local(state["mask"]) if dtensor.is_distributed(weight) else mask
            dtensor.local(weight).masked_fill_(~own, 0)

    def due(self, arguments: Arguments, updates: int) -> bool:
        running = arguments["until"] is None or updates + 1 < arguments["until"]
        return bool(
            arguments["method"] != "static" and running and (updates + 1) % arguments["every"] == 0
        )

    def prepare(self, frame: Frame, s: StateView, arguments: Arguments) -> None:
        frame.notes["dense gradient"] = frame.g
        frame.g = ops.where(s.mask, frame.g, 0)

    def suspend(self, frame: Frame, s: StateView, arguments: Arguments) -> None:
        # Regrowth ranks by the whole window's gradient.
        frame.g = ops.where(s.mask, frame.g, frame.notes["dense gradient"])

    def finish(self, frame: Frame, s: StateView, arguments: Arguments) -> None:
        kept = frame.notes["kept"]
        frame.p = ops.where(kept, frame.p, 0)
        for state, value in frame.states.items():
            if state.extent is ELEMENT and state != _MASK:
                frame.write(state, ops.where(kept, value, 0))

    def deliver(self, arguments: Arguments, name: str, outputs: dict[str, torch.Tensor]) -> None:
        arguments["callback"](name, outputs["gradient"], outputs["dropped"], outputs["grown"])


@defines(_Sparse, _MASK, on=matrices)
def sparse(
    p: Value,
    s: StateView,
    density: Annotated[float | None, Mark.OBJECT] = None,
    method: Literal["rigl", "set", "static"] = "rigl",
    every: Count = 100,
    drop: Fraction = 0.3,
    block: Count = 1,
    mask: Annotated[Mask | None, Mark.OBJECT] = None,
    *,
    until: Count = None,  # type: ignore[assignment]
    callback: Annotated[Callback | None, Mark.OBJECT] = None,
) -> Value:
    """Trains only a share `density` of each tensor, and keeps the rest at 0.

    In each round it drops the smallest active weights, and grows as many others. The number of
    active weights never changes, and a weight that is dropped cannot grow in the same round. A mask
    makes a dense layer neither faster nor smaller. Keeps `mask`.

    - The first mask is random, by `seed` and the parameter's name, and building the optimizer
      zeroes the other weights. Weights that are 0 already are chosen last, so those of a sparse run
      survive.
    - Inactive and newly grown weights are 0, and so is their state, averages included. State
      without an entry for each weight, such as SOAP's or a `torch_optimizer`'s, only sees the
      masked gradient.
    - Clips and the rule see the masked gradient. The guard and `report.grad_norm` see the dense
      one.
    - A round sorts in torch, and holds every new mask until the step writes. On several ranks it
      gathers each matrix.
    - A parameter may have one `sparse`, so use several for different densities.

    Args:
        density: The active share of each tensor, rounded to a whole number of blocks.
        method: "rigl" grows where the dense gradient is largest (Evci et al., 2020), and "set" at
            random (Mocanu et al., 2018). "static" keeps the first mask.
        every: A round follows every so many updates.
        drop: The share of the active weights that a round replaces.
        until: Makes that share fall along half a cosine, to 0 at this update. Without it, rounds
            never end.
        block: The side of square blocks, which must divide both of (outputs, rest).
        mask: The first mask, in place of `density`: a tensor of 0 and 1, or a mapping of names to
            such. Use it to prune a trained model by magnitude.
        callback: Gets `(name, gradient, dropped, grown)` for each tensor after a round: its name,
            the dense gradient and two boolean tensors.
    """
    frame, old = current(), s.mask
    if frame.due and method != "static":
        gradient = frame.notes["dense gradient"]
        score = gradient if method == "rigl" else Value(noise.bits(noise.REGROWTH))
        arguments = (old, p, score, drop, Value(UPDATES))
        (s.mask,) = calls.call(_regrown, (*arguments, block, until), View(), dtype=torch.bool)
        if callback is not None:
            frame.output("gradient", gradient)
            frame.output("dropped", old & ~s.mask)
            frame.output("grown", s.mask & ~old)
    frame.notes["kept"] = old & s.mask
    return ops.where(frame.notes["kept"], p, 0)


def _regrown(
    mask: torch.Tensor,
    weight: torch.Tensor,
    score: torch.Tensor,
    drop: float,
    updates: float,
    block: int,
    until: int | None,
) -> torch.Tensor:
    active = _pooled(mask, block) > 0
    on, off = active.nonzero()[:, 0], (~active).nonzero()[:, 0]
    fade = 1 if until is None else (1 + math.cos(math.pi * ((updates + 1) / until))) / 2
    count = min(math.ceil(fade * math.ceil(drop * len(on))), len(off))
    # Stable sorts, so that every rank breaks ties alike.
    active[on[_pooled(weight, block)[on].argsort(stable=True)[:count]]] = False
    active[off[_pooled(score, block)[off].argsort(stable=True, descending=True)[:count]]] = True
    return _spread(active, mask.shape, block)


def _given(arguments: Arguments, parameter: Parameter) -> torch.Tensor | None:
    mask = arguments["mask"]
    if isinstance(mask, Mapping):
        mask = next((mask[name] for name in parameter.all_names if name in mask), None)
    return None if mask is None else mask != 0


def _pooled(x: torch.Tensor, block: int) -> torch.Tensor:
    """The sum of |x| in each block of x seen as (outputs, rest), as a vector."""
    x = (x if x.is_floating_point() else x.float()).abs()
    if block > 1:
        x = x.reshape(len(x) // block, block, -1, block).sum((1, 3))
    return x.flatten()


def _spread(active: torch.Tensor, shape: torch.Size, block: int) -> torch.Tensor:
    if block > 1:
        active = active.view(shape[0] // block, 1, -1, 1).expand(-1, block, -1, block)
    return active.reshape(shape)
