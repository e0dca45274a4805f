"""The gradients of one window, as a sum over its passes with a divisor that can change.

`.grad` is Σ wᵢ∇Lᵢ / divisor, and the optimizer's own gradients also carry the loss scale. A pass
starts from wᵢ / divisor. With the weight so far as the divisor, `.grad` is a running mean.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gradweld.engine.gradients import leaves, sweeps
from gradweld.engine.gradients.others import OtherLeaves
from gradweld.engine.gradients.sweeps import Number
from gradweld.engine.gradients.wide import NARROW_PASSES, SMALL_PASSES, SMALL_SHARE, WideSums
from gradweld.interop import torch_private
from gradweld.interop.distributed import wrappers
from gradweld.interop.distributed.wrappers import Wrappers
from gradweld.interop.tensors import dtensor


class Sums:
    def __init__(self, own: Sequence[Tensor], own_ids: set[int], loss_scale: float) -> None:
        self.loss_scale = loss_scale
        self.divisor: Number = 1.0
        self.passes = 0
        self.others = OtherLeaves()
        # The divisor is final, so what another leaf held before the window needs no copy.
        self.is_fixed = False
        # The divisor is the total that a trainer expects.
        self.is_planned = False
        # Some pass came through `scale()`, so its loss is not known.
        self.has_scaled_pass = False
        self._own, self._own_ids = own, own_ids
        self._wide: WideSums | None = None
        self._small_passes = 0
        # The parameters of FSDP2 that the window has reached, which hold gradients of their own.
        self._gathered: dict[int, tuple[Any, Any]] = {}
        # The rest lasts for one pass.
        # By leaf: a hook's handle, and the node that must live for the hook to stay.
        self._hooks: dict[int, tuple[Any, Any]] = {}
        self._hidden: leaves.Hidden | None = None
        self._adds_nothing = False
        # A pipeline may take gradients with `autograd.grad`, and add them to `.grad` itself.
        self.accumulates_by_hand = False

    def divide_by(self, divisor: Number) -> None:
        """Between two passes."""
        if self.passes and not _is_same(divisor, self.divisor):
            sweeps.separate(everyone := self._leaves())
            if self._wide is not None:
                self._wide.take(everyone)
            self._multiply(self.divisor / divisor)
            if self._wide is not None:
                self._wide.put_back()
        self.divisor = divisor

    def count_if_small(self, weight: Number, whole: Number) -> None:
        """Several small passes call for fp32 sums. `whole` is what is known of the total."""
        if isinstance(weight, float) and isinstance(whole, float):
            self._small_passes += 0 < weight < whole * SMALL_SHARE

    def begin_pass(self, divisor: Number, adds_nothing: bool, reduces_earlier: bool) -> None:
        """`reduces_earlier` says that DDP will average the local gradients of earlier passes."""
        self._adds_nothing = adds_nothing
        if self.passes:
            everyone = self._leaves()
            sweeps.separate(everyone)
            if self.passes >= NARROW_PASSES or self._small_passes >= SMALL_PASSES:
                self._wide = self._wide or WideSums()
                self._wide.take(everyone)
            if not _is_same(divisor, self.divisor):
                self._multiply(self.divisor / divisor)
            if self._wide is not None and reduces_earlier:
                self._wide.put_back()
        self.divisor = divisor
        self.others.origin.is_running = True
        if adds_nothing:
            self.reach(self._own)

    def follow(self, loss: Tensor, only: Any = None) -> None:
        """The running pass starts from this loss. `only` filters its graph's leaves."""
        found, in_python = leaves.below([loss])
        self.reach(found if only is None else list(filter(only, found)))
        if in_python:
            self._hidden = self._hidden or leaves.Hidden(self.reach)
            self._hidden.search(in_python)

    def follow_wrappers(self, own: Wrappers) -> None:
        """Takes in the parameters that a wrapper may give a gradient though no graph shows them."""
        for unit in own.units:
            pairs = torch_private.gathered_parameters(unit)
            self.reach([leaf for leaf, _ in pairs if id(leaf) not in self._gathered])
        around = wrappers.ddp_around(self.others.leaves()) if self.others else []
        for module in (*own.ddp, *around):
            # Another rank may be the only one to use a parameter.
            if module.find_unused_parameters or module.static_graph:
                self.reach(torch_private.ddp_parameters(module))

    def reach(self, found: Sequence[Tensor]) -> None:
        """The running pass is about to add to these leaves."""
        if not self._adds_nothing and self._own_ids.issuperset(map(id, found)):
            return
        gathered = wrappers.gathered_parameters()
        for leaf in found:
            if not leaf.requires_grad:
                continue
            holder = leaf
            if (sharded := gathered.get(id(leaf))) is not None:
                self._gathered[id(leaf)] = sharded
                holder = torch_private.sharded_parameter(sharded[1])
            is_own = id(holder) in self._own_ids
            if not is_own:
                self.others.join(holder, keeps_before=not self.is_fixed)
            if id(leaf) in self._hooks:
                continue
            if self._adds_nothing:
                # A product with 0 would keep NaN, and the rows of a sparse gradient.
                self._hook(leaf, torch.zeros_like)
            elif self.loss_scale != 1 and not is_own:
                self._hook(leaf, partial(torch.div, other=self.loss_scale))

    def _hook(self, leaf: Any, edit: Callable[[Tensor], Tensor]) -> None:
        def edited(gradient: Tensor | None) -> Tensor | None:
            return None if gradient is None else edit(gradient)

        if self._adds_nothing or self.accumulates_by_hand:
            self._hooks[id(leaf)] = leaf.register_hook(edited), None
        else:
            # A hook on the leaf would also change what `autograd.grad` gives inside the pass.
            node = torch.autograd.graph.get_gradient_edge(leaf).node
            self._hooks[id(leaf)] = node.register_prehook(lambda given: (edited(given[0]),)), node

    def end_pass(self) -> None:
        """Also after a pass that has failed."""
        self.others.origin.is_running = False
        while self._hooks:
            self._hooks.popitem()[1][0].remove()
        if self._hidden is not None:
            self._hidden.restore()
            self._hidden = None
        if self._wide is not None:
            self._wide.put_back()

    def _leaves(self) -> list[Tensor]:
        return [*self._own, *self.others.leaves()]

    def _multiply(self, factor: Number) -> None:
        wide = self._wide.taken if self._wide else {}
        befores = {leaf: share.before for leaf, share in self.others if share.before is not None}
        sweeps.multiply((t for t in self._leaves() if t not in wide and t not in befores), factor)
        unreduced = torch_private.unreduced_gradients(self._gathered.values())
        in_place = [total for leaf, total in wide.items() if leaf not in befores]
        sweeps.multiply_in_place([*in_place, *unreduced], factor)
        for leaf, before in befores.items():
            if leaf.grad is not None:
                _multiply_share(leaf, wide.get(leaf), before, sweeps.beside(factor, before))


def _multiply_share(leaf: Any, wide: Tensor | None, before: Tensor, factor: Number) -> None:
    """Multiplies only what the leaf has got on top of `before`."""
    if sweeps.is_rewritable(leaf.grad) and sweeps.is_rewritable(before):
        total = dtensor.local(leaf.grad) if wide is None else wide
        held = dtensor.local(before).to(torch.promote_types(total.dtype, torch.float32))
        total.copy_((total - held).mul_(factor).add_(held))
    else:
        with torch.enable_grad():
            leaf.grad = (leaf.grad - before) * factor + before


def _is_same(a: Number, b: Number) -> bool:
    return a is b or (isinstance(a, float) and isinstance(b, float) and a == b)
