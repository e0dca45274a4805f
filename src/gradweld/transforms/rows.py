"""For tables whose gradients are sparse: moving only the listed rows, and Adagrad by the row."""

import torch

from gradweld import ops
from gradweld.compiler.ir import node as ir
from gradweld.compiler.ir.call import Shaped
from gradweld.compiler.ir.program import LISTED, TracedState
from gradweld.compiler.trace import calls
from gradweld.compiler.trace.frame import StateView, current
from gradweld.compiler.trace.value import Value
from gradweld.errors import RecipeError
from gradweld.recipe.arguments import NonNegative
from gradweld.recipe.parameters import Parameter
from gradweld.recipe.stages import Constraint, defines, rule
from gradweld.recipe.state import State
from gradweld.recipe.transform import Arguments, refuse_complex
from gradweld.transforms.bounds import mean_square


class _Lazy(Constraint):
    exclusive = needs_sparse = comes_last = True

    def accept(self, arguments: Arguments, parameter: Parameter) -> None:
        refuse_complex(parameter)


@defines(_Lazy)
def lazy(p: Value, s: StateView, *, strict: bool = True) -> Value:
    """Moves only the rows that a sparse gradient lists, as torch's SparseAdam does, for most rules.

    The other rows keep their weights and their state: they neither coast on their momentum nor
    decay. It may stand anywhere in the recipe, and holds back constraints and NorMuon's number for
    each row too.

    - Bias correction counts all updates, and not each row's own. An average still moves in all
      rows.
    - State that starts as the weights, as in `schedule_free_adamw` and `prodigy`, does so in all
      rows. Those rules cost the whole table.
    - It refuses `torch_optimizer`, and `soap`, `shampoo` and `galore`, whose state mixes the rows.
      With `strict=False` it takes them, and lets that state move on.
    - It refuses a dense gradient, and an `accumulate` on the same parameter. Use one `opt.backward`
      for each micro-batch.
    """
    frame, listed = current(), Value(LISTED)
    if not frame.variant.fresh:
        raise RecipeError(
            "it cannot tell which rows an accumulate's earlier calls listed. Sum the micro-batches "
            "in .grad instead, with one opt.backward for each"
        )
    if strict and any(node.op == "call" and node.attr.joint for node in ir.walk([p.node])):
        raise RecipeError(
            "it cannot hold back the state of a torch optimizer class. Use gradweld's own rule for "
            "the table, such as gw.adam"
        )
    for state, new in list(frame.states.items()):
        if state.shaped is not None:
            if strict and _has_a_number_for_each_row(state.key, state.shaped, frame.ndim):
                old, rows = calls.read(state), ops.where(listed, 1.0, 0.0)
                (held,) = calls.call(_held, (new, old, rows), state.shaped.view, batched=True)
                frame.write(state, held)
            continue
        kept, is_listed = range(frame.ndim) if state.extent is None else state.extent, listed
        if new.node is state.node or not (state.extent is None or 0 in kept):
            continue
        for dim in (dim for dim in range(frame.ndim) if dim not in kept):
            is_listed = ops.sum(ops.where(is_listed, 1.0, 0.0), over="axis", dim=dim) > 0
        frame.write(
            state,
            ops.where(is_listed, new, frame.starting.get(state, _begun(state, new, frame.before))),
        )
    return ops.where(listed, p, frame.before)


def _begun(state: TracedState, new: Value, weight: Value) -> Value:
    """The old state. One that a formula starts as the weights must start so in idle rows too."""
    for node in ir.walk([new.node]):
        if node.op == "where" and {*node.args[1:]} == {state.node, weight.node}:
            # `lerp` makes such a choice too, but by an argument or a constant.
            inputs = {each.attr[0] for each in ir.walk(node.args[:1]) if each.op == "input"}
            if node.args[0].extent == ir.SCALAR and inputs and "argument" not in inputs:
                return Value(node)
    return Value(state.node)


def _has_a_number_for_each_row(key: str, shaped: Shaped, ndim: int) -> bool:
    """False for state that has nothing of the rows. Any other mixes them, and is refused."""
    rest = (5,) * (min(ndim, 2) - 1 if shaped.view.flatten or shaped.view.stacked else ndim - 1)
    few, many = (shaped.function(rows, *rest, **dict(shaped.options)) for rows in (3, 7))
    by_row = (few, many) == ((3, 1), (7, 1))
    if not by_row and few != many:
        raise RecipeError(
            f"the rule's {key} mixes the rows, so none can be held back. Give the table an "
            "elementwise rule, such as gw.adamw, or write strict=False to hold only the weights"
        )
    return by_row


def _held(new: torch.Tensor, old: torch.Tensor, listed: torch.Tensor) -> torch.Tensor:
    return torch.where(listed.flatten(2).any(-1, keepdim=True), new, old)


@rule(state={"sum": State(reduced=1)}, lr=1e-2)
def rowwise_adagrad(g: Value, p: Value, s: StateView, eps: NonNegative = 1e-8) -> Value:
    """Adagrad with one number for each row, as FBGEMM has it for embedding tables.

        v <- v + the row's mean of g^2
        p <- p - lr * (g / (sqrt(v) + eps) + weight_decay * p)

    Keeps v as `sum`. For a vector it is plain Adagrad. Add `lazy` so that only the listed rows
    decay, as in FBGEMM.
    """
    if ops.ndim() > 2:
        raise RecipeError("it takes tables and vectors. Leave this tensor out with on=")
    s.sum = s.sum + (mean_square(g, 1) if ops.ndim() > 1 else ops.bounded(g) ** 2)
    return ops.bounded(g) * (1 / (ops.sqrt(s.sum) + eps))
