"""Reading from a loss's autograd graph what its last reductions are over."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

# These leave a single number as it is, but for its sign.
_NEUTRAL = {"Alias", "Clone", "Neg", "Squeeze", "ToCopy", "Unsqueeze", "View"}
_CLASS_LOSSES = {"NllLoss", "NllLoss2D"}
_SELECTIONS = {"Index", "MaskedSelect"}
# The values of a loss function's `reduction`.
_MEAN, _SUM = 1, 2
# Python's own limit would stop a loss that was added up in a long loop.
_DEPTH = 200


class Term(NamedTuple):
    """One summand of a loss. A ratio is a quotient by a tensor, which may be a count."""

    factor: float
    kind: Literal["mean", "ratio", "sum", "unknown"]
    # How many items a mean has selected, or a ratio's divisor. It may be on a device.
    items: Tensor | int | None = None
    # The first dimension of what a mean is over.
    size: int | None = None
    # The number of a class loss's targets, with the ignored ones.
    positions: int | None = None


class Reader(NamedTuple):
    rows: int
    # Numbers by which a loss may have been divided to make it a share of its window.
    window_sizes: Collection[int]

    def terms(self, node: Any, factor: float = 1.0, depth: int = 0) -> Iterator[Term]:
        """The summands below `node`. Compiled code and custom functions hide theirs."""
        name, inputs = _name(node), _inputs(node)
        if depth > _DEPTH or node is None:
            yield Term(factor, "unknown")
        elif name in _NEUTRAL:
            yield from self.terms(inputs[0], factor, depth + 1)
        elif name == "Add" and (smoothed := _smoothed(inputs)) is not None:
            yield from self.terms(smoothed, factor, depth + 1)
        elif name in ("Add", "Sub"):
            # An operand without a graph is unknown: it may be the 0 that a loop over rows adds to.
            for each, alpha in zip(inputs, (1, getattr(node, "_saved_alpha", 1)), strict=False):
                yield from self.terms(each, factor * abs(alpha), depth + 1)
        elif name in ("Mul", "Div") and inputs[0] is not None and not any(inputs[1:]):
            yield from self._scaled(node, factor, depth)
        else:
            yield _reduction(node, factor)

    def _scaled(self, node: Any, factor: float, depth: int) -> Iterator[Term]:
        other, below, divides = _saved(node, "other"), _inputs(node)[0], _name(node) == "Div"
        if not (number := _number(other)):
            is_ratio = divides and isinstance(other, Tensor) and other.numel() == 1
            yield Term(factor, "ratio", other.reshape(())) if is_ratio else Term(factor, "unknown")
        elif divides and number == self.rows and (_sums(below) or number not in self.window_sizes):
            yield Term(factor, "mean", size=self.rows)
        else:
            factor = factor / abs(number) if divides else factor * abs(number)
            yield from self.terms(below, factor, depth + 1)


def root(loss: Tensor) -> Any:
    return _behind_ddp(loss.grad_fn, loss.output_nr)


def divided(node: Any, divisor: int) -> Any:
    """What `node` has divided by this number. None if it has done something else."""
    is_such = _name(node) == "Div" and _number(_saved(node, "other")) == divisor
    return _inputs(node)[0] if is_such else None


def _reduction(node: Any, factor: float) -> Term:
    name, reduction = _name(node), getattr(node, "_saved_reduction", None)
    below = next(iter(_inputs(node)), None)
    if reduction == _SUM or (name == "Sum" and _is_ctc(below)):
        # Any other sum may be of parts that were divided already.
        return Term(factor, "sum")
    if name == "Mean" and (shape := node._saved_self_sym_sizes):
        is_selected = _name(below) in _SELECTIONS and len(shape) == 1
        return Term(factor, "mean", shape[0] if is_selected else None, shape[0])
    if reduction == _MEAN and (target := _saved(node, "target")) is not None:
        count = _saved(node, "total_weight") if name in _CLASS_LOSSES else None
        return Term(factor, "mean", count, len(target) if target.ndim else 1, target.numel())
    return Term(factor, "unknown")


def _sums(node: Any) -> bool:
    """Whether it is plainly a sum: a reduction, or a loop that began at a number."""
    while _name(node) in _NEUTRAL or (_name(node) == "Add" and all(_inputs(node))):
        node = _inputs(node)[0]
    return _name(node) in ("Sum", "Add") or getattr(node, "_saved_reduction", None) == _SUM


def _smoothed(inputs: list[Any]) -> Any:
    """`cross_entropy` mixes in its label smoothing with a product that Python's `*` never makes."""
    if all(each is not None and each.name() == "MulBackward1" for each in inputs):
        if _name(plain := _inputs(inputs[0])[0]) in _CLASS_LOSSES:
            return plain
    return None


def _is_ctc(node: Any) -> bool:
    nodes = _inputs(node) if _name(node) == "Where" else [node]
    return any(_name(each).endswith("CtcLoss") for each in nodes)


def _name(node: Any) -> str:
    return "" if node is None else str(node.name()).partition("Backward")[0]


def _inputs(node: Any) -> list[Any]:
    return [] if node is None else [_behind_ddp(*edge) for edge in node.next_functions]


def _behind_ddp(node: Any, output: int) -> Any:
    """To find unused parameters, DDP passes all of a model's outputs through one node."""
    if not _name(node).endswith("DDPSink"):
        return node
    # Outputs that are no tensors have a number, but no edge.
    is_aligned = output == 0 or len(node.next_functions) == len(node._input_metadata)
    return node.next_functions[output][0] if is_aligned else node


def _saved(node: Any, name: str) -> Any:
    """None for a tensor that a hook holds, as offloading may give it back only once."""
    if getattr(getattr(node, f"_raw_saved_{name}", None), "unpack_hook", None) is not None:
        return None
    return getattr(node, f"_saved_{name}", None)


def _number(value: Any) -> float | None:
    """The value of an operand that was a Python number. Autograd keeps it as a tensor."""
    if not isinstance(value, Tensor):
        return None if value is None else float(value)
    # Unlike a real tensor, it gives way to a narrower type.
    narrow = torch.float16 if value.is_floating_point() else torch.int8
    probe = torch.empty((), dtype=narrow, device="cpu")
    is_number = value.itemsize == 8 and torch.result_type(value, probe) is narrow
    return float(value) if is_number else None
