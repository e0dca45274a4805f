"""Comparing the split run with the whole one, and naming why they differ."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from gradweld.engine.step import Engine
from gradweld.errors import RecipeError
from gradweld.interop import torch_private
from gradweld.interop.distributed.topology import Topology
from gradweld.optimizer import Optimizer
from gradweld.tools.verification import trial
from gradweld.tools.verification.trial import Parts, Trial

_TOLERANCES = {torch.float64: 1e-10, torch.float32: 1e-4}
_NARROW_TOLERANCE = 3e-2


@dataclass(frozen=True)
class Verification:
    """The split run against the whole one. It is true if they agree."""

    gradient_error: float
    """The relative L2 error of the gradient, over all parameters and ranks."""
    update_error: float
    """The same for the change in the weights."""
    tolerance: float
    """The limit for the gradient's error.

    That for the update is its square root, since a rule like Adam magnifies the rounding in
    gradients that are near zero.
    """
    causes: tuple[str, ...] = ()
    """What is likely to be wrong, if they do not agree."""

    @property
    def ok(self) -> bool:
        """Whether both errors are within their limits."""
        return self.gradient_error <= self.tolerance and self.update_error <= self.tolerance**0.5

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        head = (
            f"{'ok' if self.ok else 'WRONG'}: split and whole differ by {self.gradient_error:.2g} "
            f"in the gradient and {self.update_error:.2g} in the update"
        )
        return "\n".join([head, *(f"  likely cause: {cause}" for cause in self.causes)])


def verify(
    optimizer: Optimizer,
    loop: Callable[[Sequence[Any]], object],
    micro_batches: Sequence[Any],
    whole: Any = None,
    *,
    tolerance: float | None = None,
) -> Verification:
    """Runs `loop(micro_batches)` and `loop([whole])` from the same start, and compares them.

    `loop` is your code for one update: the forward and backward passes and, if you like, the
    step. `whole` is all the data of all replicas as one batch; by default the micro-batches are
    concatenated. Every rank must call this. Model, optimizer and generators are left as they
    were; a torch scheduler is not, so keep it out of `loop`.

    The gradient's tolerance is 1e-10 in fp64, 1e-4 in fp32 and 3e-2 with 16 bits, and the update's
    is its square root. TF32 may need a larger `tolerance`. Each rank must have room for the whole
    batch. It cannot run a pipeline or `update_in_backward=True`, so verify the same loss without
    them.
    """
    engine = optimizer._engine
    engine.refuse_if_swapped("verify()")
    engine.peers.require("verify()")
    topology = engine.team.topology
    if topology.stages.size > 1:
        raise RecipeError(
            "verify() cannot run a pipeline, whose schedule is fixed to one shape of batch. "
            "Verify the same loss on the unsplit model"
        )
    if engine.table.settings.update_in_backward:
        raise RecipeError(
            "verify() cannot see the gradients that update_in_backward=True frees. Verify the "
            "loop with an optimizer that is built without it"
        )
    engine.outcomes.settle()
    if engine.window.is_open or engine.progress.held_calls:
        raise RecipeError("verify() needs a fresh window. Call it before a window's first batch")
    micro_batches = list(micro_batches)
    if whole is None:
        whole = _whole(topology, micro_batches)

    split, replicas = trial.run(optimizer, loop, micro_batches), topology.replicas
    # Every replica runs the whole batch, which must still count only once.
    topology.replicas = 1
    try:
        joined = trial.run(optimizer, loop, [whole])
    finally:
        topology.replicas = replicas
    gradient, factor = _compare(engine, split.gradient(), joined.gradient())
    update, _ = _compare(engine, split.change, joined.change)
    if tolerance is None:
        tolerance = max(_TOLERANCES.get(dtype, _NARROW_TOLERANCE) for dtype in joined.dtypes)
    result = Verification(gradient, update, tolerance)
    if result.ok:
        return result
    causes = [*_in_the_update(engine, split, gradient <= tolerance)]
    if not gradient <= tolerance:
        causes += _in_the_gradient(engine, split, joined, factor, explained=bool(causes))
    return replace(result, causes=tuple(causes))


def _whole(topology: Topology, micro_batches: list[Any]) -> Any:
    pytree = torch_private.pytree()
    # A tensor that is pickled on one rank's GPU would arrive on that GPU, also on other ranks.
    sent = pytree.tree_map_only(torch.Tensor, lambda tensor: tensor.cpu(), micro_batches)
    everyone = topology.group.gather(sent) if topology.group.size > 1 else [micro_batches]
    # The ranks of one tensor-parallel replica hold the same data.
    copies = len(everyone) // (topology.replicas or len(everyone))
    if sum(map(len, everyone)) < 2 * copies:
        raise RecipeError("verify() has nothing to compare. Give it two or more micro-batches")
    if copies > 1:
        shares = [pytree.tree_leaves(_joined(each)) for each in everyone]
        seen = [
            sum(all(map(torch.equal, share, earlier)) for earlier in shares[:i])
            for i, share in enumerate(shares)
        ]
        everyone = [each for each, n in zip(everyone, seen, strict=True) if n % copies == 0]
    whole = _joined([batch for each in everyone for batch in each])
    if not micro_batches:
        return whole
    return pytree.tree_map(lambda joined, own: joined.to(own.device), whole, micro_batches[0])


def _joined(batches: list[Any]) -> Any:
    def join(*parts: Any) -> Any:
        if not all(isinstance(part, torch.Tensor) for part in parts):
            raise TypeError(f"they hold a {type(parts[0]).__name__}")
        return torch.cat([part.to(parts[0].device) for part in parts])

    try:
        return torch_private.pytree().tree_map(join, *batches)
    except (RuntimeError, TypeError, ValueError) as error:
        raise RecipeError(
            f"verify() cannot concatenate the micro-batches ({error}). Pass whole=, with the "
            "data of all replicas as one batch"
        ) from error


def _compare(engine: Engine, found: Parts, wanted: Parts) -> tuple[float, float | None]:
    """The relative error, and the factor between the two if they point the same way."""
    group, products = engine.team.topology.group, np.zeros(4)
    for param in engine.table.params:
        a, b = (each.get(param.number, torch.zeros(())) for each in (found, wanted))
        terms = ((a - b) ** 2, a * a, b * b, a * b)
        products += [float(term.sum()) / (group.size // param.placement.parts) for term in terms]
    error, own, size, cross = group.reduce(products)
    parallel = own * size > 0 and cross > 0.99999 * math.sqrt(own * size)
    relative = math.sqrt(error / size) if size else math.inf if error else 0.0
    return relative, cross / size if parallel else None


def _in_the_update(engine: Engine, split: Trial, same_gradient: bool) -> Iterator[str]:
    if split.updates > 1:
        yield f"the loop made {split.updates} updates, not one. Step once, or use gw.accumulate"
    elif same_gradient and engine.table.recipe.holder is not None:
        yield "a transform before gw.accumulate sees each micro-batch alone. Move it behind"
    elif same_gradient:
        yield "the loop writes to the weights, or the rule magnifies the gradient's rounding"


def _in_the_gradient(
    engine: Engine, split: Trial, joined: Trial, factor: float | None, explained: bool
) -> list[str]:
    model, causes = engine.table.model, []
    modules = [] if model is None else [(n, m) for n, m in model.named_modules() if m.training]
    if split.drew:
        causes.append("dropout, or other randomness in the loop. Call model.eval() for this check")
    for name in [name for name, module in modules if "BatchNorm" in type(module).__name__][:1]:
        causes.append(f"batch norm ({name}) takes its statistics from each micro-batch alone")
    if factor is not None and not math.isclose(factor, 1, rel_tol=1e-3):
        causes.append(
            f"the gradient is {factor:.4g} times the whole batch's: the loop divides by the number "
            "of micro-batches, or fails to, or `summed=` does not fit the loss"
        )
    parts, whole = sum(split.weights), sum(joined.weights)
    if not split.declared or (whole == 1 and parts > 1):
        causes.append(
            "unweighted means: each micro-batch counts the same, whatever its size. Write "
            "opt.backward(loss, weight=number_of_items)"
        )
    elif engine.team.topology.replicas and not math.isclose(parts, whole, rel_tol=1e-6):
        causes.append(
            f"the micro-batches weigh {parts:g} and the whole {whole:g}: a zero_grad() inside the "
            "window, a weight that is no count of items, or other data in `whole`"
        )
    elif not (causes or explained):
        causes.append(
            "the weights are not the counts that the loss averages over (padding, shifted labels, "
            "a sum passed as a mean), or the loss couples the items of a batch"
        )
    return causes
