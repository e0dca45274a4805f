"""The window: the backward passes between two steps, their weight and their loss scale.

The weight belongs to the very gradients that the passes have left. Before each event the window
therefore looks whether they were cleared or edited, and `_NEXT` then says what may happen.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from enum import IntEnum
from typing import Any

import torch
from torch import Tensor

from gradweld.engine.gradients import others, sweeps
from gradweld.engine.gradients.collect import Overflows
from gradweld.engine.gradients.snapshot import Snapshot, first_edited
from gradweld.engine.gradients.strays import Strays
from gradweld.engine.gradients.sums import Sums
from gradweld.engine.gradients.sweeps import Number, gradient_of, is_clear
from gradweld.engine.gradients.weights import nonzero
from gradweld.errors import RecipeError
from gradweld.interop import torch_private
from gradweld.params.progress import Progress
from gradweld.params.table import ParamTable
from gradweld.params.team import Team
from gradweld.runtime.scaling import NO_WEIGHT, WRONG_TOTAL, GradientScale


class Phase(IntEnum):
    # No pass of this optimizer's has run. Any gradients are final.
    EMPTY = 0
    # Passes through `scale()` have run, and no weight has been declared.
    UNWEIGHTED = 1
    # Every pass has its weight.
    WEIGHTED = 2
    # A pass through `scale()` has followed, and `add_weight` is due.
    WEIGHT_DUE = 3
    UNSCALED = 4
    # A step has used the gradients, or a slip has spoilt them. They must be cleared.
    SPENT = 5


class Event(IntEnum):
    BACKWARD = 0
    SCALED_PASS = 1
    ADD_WEIGHT = 2
    UNSCALE = 3
    STEP = 4


EMPTY, UNWEIGHTED, WEIGHTED, WEIGHT_DUE, UNSCALED, SPENT = Phase
BACKWARD, SCALED_PASS, ADD_WEIGHT, UNSCALE, STEP = Event
# The events that come after a window's last pass.
_ENDINGS = UNSCALE, STEP

_TOO_LATE = "a backward pass or a weight came after unscale(). Call opt.zero_grad() first"
# For each phase and event, the next phase or the error. A spent window has an error of its own.
_NEXT: dict[Phase, tuple[Phase | str, ...]] = {
    #            BACKWARD   SCALED_PASS ADD_WEIGHT UNSCALE    STEP
    EMPTY:      (WEIGHTED,  UNWEIGHTED, WEIGHTED,  UNSCALED,  EMPTY),
    UNWEIGHTED: (NO_WEIGHT, UNWEIGHTED, WEIGHTED,  UNSCALED,  SPENT),
    WEIGHTED:   (WEIGHTED,  WEIGHT_DUE, WEIGHTED,  UNSCALED,  SPENT),
    WEIGHT_DUE: (NO_WEIGHT, WEIGHT_DUE, WEIGHTED,  NO_WEIGHT, NO_WEIGHT),
    UNSCALED:   (_TOO_LATE, _TOO_LATE,  _TOO_LATE, UNSCALED,  SPENT),
}  # fmt: skip

_EDITED = (
    "the gradient of {} changed inside a window, before its weight was complete. Clip or edit "
    "gradients after the last micro-batch, and pass all the losses of a micro-batch to one "
    "opt.backward call. Call opt.zero_grad() to start again"
)
_UNSCALED_PASS = (
    "the gradient of {} changed in a backward pass that did not go through the loss scale. Pass "
    "all the losses of a micro-batch to one opt.backward call. Call opt.zero_grad() to start again"
)
_USED = "step() has already used the gradient of {}. Call opt.zero_grad() after each step"
_LEFT_OVER = (
    "{} already has a gradient, from an earlier step or from a pass without a weight. Call "
    "opt.zero_grad() before each window, and pass all the losses of a micro-batch to one "
    "opt.backward call"
)
_PLAIN_PASS = (
    "{} has a gradient that add_weight cannot weigh, as its pass did not go through scale(). "
    "Write opt.scale(total).backward() in place of total.backward(), after opt.zero_grad()"
)
_FAILED = (
    "a backward pass failed, and left a part of its gradients, such as that of {}. "
    "Call opt.zero_grad(), and start the window again"
)


class Window:
    phase: Phase
    # This rank's weight so far, and the total that was announced for it.
    weight: Number
    total: Number
    # How many weights have been declared.
    calls: int
    sums: Sums | None = None
    # The divisor is not the window's weight yet, as the last pass was announced as not the last.
    is_partial: bool
    # A wrapper has kept the last pass's gradients on this rank.
    is_unreduced: bool
    # What `unscale()` has seen of an overflow.
    overflows: Overflows | None
    # The gradients as the last event left them.
    _snapshot: Snapshot | None
    # What is wrong with a spent window's gradients, and a leaf to name in an error.
    _slip: str
    _culprit: Tensor | None
    # A parameter whose gradient came without a weight. `scale()` may add to it, as in torch.
    _unweighed: Tensor | None
    # FSDP2 holds the gradients of a failed pass, where only `opt.zero_grad()` clears them.
    _needs_zero_grad: bool

    def __init__(self, table: ParamTable, team: Team, progress: Progress) -> None:
        self._table, self._tensors = table, table.tensors
        self._team, self._progress = team, progress
        self._ids = set(map(id, table.tensors))
        # `add_weight` has been used, so a window without a weight is a slip.
        self.expects_weight = False
        # Inside `opt.no_sync()`, which says that the pass is not the window's last.
        self.is_in_no_sync = False
        # No pass has run since `opt.no_sync()` was entered, so it enclosed only the forward pass.
        self.forward_was_local = False
        self._strays = Strays()
        # Those of an earlier window, whose owners may not have stepped yet.
        self._last_others: others.OtherLeaves | None = None
        # The divisor that the replicas have agreed on for a window that only this rank may have
        # started again.
        self.agreed_divisor: Number = None
        self._reset()

    def gradients(self) -> list[Any]:
        return list(map(gradient_of, self._tensors))

    @property
    def is_open(self) -> bool:
        """Whether weighted gradients are waiting for a step."""
        return self.weight is not None and not all(map(is_clear, self.gradients()))

    def is_unscaled(self) -> bool:
        if self.phase is UNSCALED:
            self._catch_up(UNSCALE)
        return self.phase is UNSCALED

    @property
    def carried_scale(self) -> float:
        """The loss scale that is on the optimizer's own gradients."""
        return 1.0 if self.sums is None or self.phase is UNSCALED else self.sums.loss_scale

    def unit(self) -> Number:
        """The ratio of the optimizer's own `.grad` to the true gradient so far, on this rank."""
        is_final = not (self.is_partial or self.is_unreduced)
        if self.sums is None or self.weight is None or not self._table.settings.average or is_final:
            return self.carried_scale
        return self.carried_scale * nonzero(self.weight) / self.sums.divisor

    # The events.

    def admit(self, event: Event) -> None:
        """Raises unless the event may come now."""
        if self.phase is not EMPTY:
            self._catch_up(event)
        if self.phase is SPENT:
            raise RecipeError(self._slip.format(self._name(self._culprit)))
        if isinstance(refusal := _NEXT[self.phase][event], str):
            raise RecipeError(refusal)
        if self.phase is EMPTY and event not in _ENDINGS:
            self._unweighed = self._left_over()
        if self._unweighed is None or event is SCALED_PASS:
            return
        lacks_scale = self._table.settings.loss_scale is not None and self.phase is UNWEIGHTED
        if event not in _ENDINGS or lacks_scale:
            slip = _PLAIN_PASS if event is ADD_WEIGHT else _LEFT_OVER
            raise RecipeError(slip.format(self._name(self._unweighed)))

    def begin(self, loss_scale: float) -> Sums:
        """The window's first pass, or its first weight, is about to come."""
        if others.shares:
            others.forget(self._tensors)
        self.sums = Sums(self._tensors, self._ids, loss_scale)
        return self.sums

    def begin_pass(self) -> Snapshot:
        """Gives what `fail_pass` needs."""
        self._strays.is_watching = self.forward_was_local = False
        if self.sums is not None and self.sums.others:
            self.sums.others.note()
        return Snapshot(self._tensors, self._table.sharded)

    def advance(self, event: Event) -> None:
        """The event has happened, and has left the gradients as they are now."""
        self.phase = _NEXT[self.phase][event]  # type: ignore[assignment]
        self.accept_edits()

    def accept_edits(self) -> None:
        if self.phase is not EMPTY and self.phase is not SPENT:
            self._note(everywhere=self.carried_scale != 1)
            if self.sums is not None and self.sums.others:
                self.sums.others.note()

    def fail_pass(self, before: Snapshot) -> bool:
        """False if the pass has changed no gradient, so that the window can go on without it."""
        assert self.sums is not None
        reached, unseen = self.sums.others, self._team.topology.wrappers.holds_unreduced()
        changed = any(share.has_changed(leaf.grad) for leaf, share in reached)
        if before.matches() and not (changed or unseen):
            return False
        reached.note()
        reached.origin.has_failed = True
        self._spoil(_FAILED, None)
        self._needs_zero_grad = unseen
        return True

    def for_step(self, event: Event, loss_scale: float) -> GradientScale:
        """Checks the gradients for `step()` or `unscale()`, and says what units they are in."""
        table, needs_weight = self._table, self.expects_weight or self._team.topology.pipelined
        if self.phase is not EMPTY:
            self.admit(event)
        if (sums := self.sums) is None or self.phase is EMPTY:
            scaled = table.settings.loss_scale is None or self.phase is UNSCALED
            scale = GradientScale(None, loss_scale, 1.0, scaled, needs_weight)
            if not table.settings.average and self.phase is EMPTY:
                # A plain pass has left the mean over the replicas.
                scale.factor = float(self._team.topology.averaged_over)
            return self._from_another_window(scale) if others.shares else scale
        scale = GradientScale(
            self._checked_weight(), sums.loss_scale, 1 / self.carried_scale, True, needs_weight
        )
        scale.is_local, scale.overflowed = sums.others.origin.is_local, sums.others.has_overflowed
        return scale

    def complete(self, mean: Callable[[Number], Number]) -> None:
        """No more passes are coming. `mean` gives the replicas' mean of this rank's weight."""
        if self.phase is WEIGHTED and self.is_partial:
            self._catch_up(STEP)
        if self.phase is WEIGHTED and self.is_partial and not self.is_unreduced:
            assert self.sums is not None
            self.sums.divide_by(nonzero(mean(self.weight)))
            self.is_partial = False
            self.accept_edits()

    def gradients_for_step(self) -> list[Any]:
        if others.shares and self.sums is None:
            return others.with_lost(self._tensors)
        return list(map(gradient_of, self._tensors))

    def for_running_pass(self) -> GradientScale:
        """The units of the gradients that a backward pass is giving just now."""
        table, sums = self._table, self.sums
        if sums is not None and sums.others.origin.is_running:
            weight, loss_scale = sums.others.origin.weight, sums.loss_scale
            return GradientScale(weight, loss_scale, 1 / loss_scale, True, False)
        scaled = table.settings.loss_scale is None
        scale = GradientScale(None, self._progress.loss_scale, 1.0, scaled, self.expects_weight)
        return self._from_another_window(scale) if others.shares else scale

    def end(self) -> None:
        """A step has used the gradients, and left them as they were."""
        self.agreed_divisor = None
        if self.phase is EMPTY:
            if others.shares and others.origins(self._tensors) - {None}:
                others.forget(self._tensors)
                self._note(everywhere=False)
                self._spend()
        elif self.weight is None and self._table.settings.loss_scale is None:
            # These are plain gradients, which a loop may go on adding to, as in torch.
            self._reset()
        else:
            self._spend()

    def discard(self, zeroed: bool) -> None:
        """`zero_grad()` has cleared the gradients."""
        if self.phase is not EMPTY or self._snapshot is not None or self.sums is not None:
            self._reset()
        if others.shares:
            others.forget(self._tensors)
        if zeroed:
            # This spares the next pass a look at the values, which on a device would wait.
            self._snapshot = Snapshot(self._tensors, self._table.sharded)

    def follow_table(self, before: Sequence[Tensor]) -> None:
        """The optimizer has trained `before` until now. Only its own gradients are scaled."""
        old, new = set(before), set(self._tensors)
        self._ids.clear()
        self._ids.update(map(id, new))
        if self.sums is not None:
            self.sums.others.leave(new - old)
            sweeps.separate(old | new)
            sweeps.multiply(new - old, self.carried_scale)
            sweeps.multiply(old - new, 1 / self.carried_scale)

    @contextmanager
    def looking_away(self) -> Iterator[None]:
        """For passes whose gradients will be replaced by today's again."""
        was_watching, self._strays.is_watching = self._strays.is_watching, False
        try:
            yield
        finally:
            self._strays.is_watching = was_watching

    # Looking at the gradients.

    def _catch_up(self, event: Event) -> None:
        """Takes in what other code has done to the gradients since the last event."""
        strays, snapshot = self._strays, self._snapshot
        assert snapshot is not None
        if self._needs_zero_grad:
            return
        if strays.seen and strays.found_them_cleared():
            self._reset()
        elif self.phase is SPENT:
            self._catch_up_when_spent(snapshot, event)
        elif event in _ENDINGS and not (strays.seen and self.carried_scale != 1):
            # After the last pass any edit is fine, so the values need no look.
            if snapshot.had_gradients() and all(leaf.grad is None for leaf in snapshot.leaves):
                self._reset()
        else:
            self._catch_up_inside(snapshot, event)

    def _catch_up_when_spent(self, snapshot: Snapshot, event: Event) -> None:
        untouched, edited, _ = snapshot.compared()
        # After a step, a changed gradient may have been zeroed and filled again.
        is_suspect = self._strays.seen or self._slip is not _USED or event not in _ENDINGS
        left = untouched + edited * is_suspect
        self._culprit = next((leaf for leaf in left if not is_clear(leaf.grad)), None)
        if self._culprit is None:
            self._reset()
            if event not in _ENDINGS and len(left) == sum(g is not None for g in self.gradients()):
                self._snapshot = Snapshot(self._tensors, self._table.sharded)

    def _catch_up_inside(self, snapshot: Snapshot, event: Event) -> None:
        changed = self.sums.others.catch_up() if self.sums and self.sums.others else []
        if not snapshot.matches() or self._strays.may_be_zeroed():
            if all(map(is_clear, self.gradients())):
                self._reset()
                return
            _, edited, new = snapshot.compared()
            if self._team.topology.wrappers.uses_buckets:
                # DDP moves the gradients into its buckets in a forward pass.
                new = [leaf for leaf in new if not torch_private.is_view(leaf.grad)]  # type: ignore[arg-type]
            changed = edited + new + changed
        if self.phase is UNSCALED or not (changed or self._strays.seen):
            return
        culprit = first_edited(changed)
        if self._strays.seen and self.carried_scale != 1:
            self._spoil(_UNSCALED_PASS, culprit)
        elif culprit is not None and self.phase is UNWEIGHTED:
            # Without a weight, an edit is as good as in torch. Only `add_weight` will mind.
            self._unweighed = culprit if self.carried_scale == 1 else self._unweighed
        elif culprit is not None:
            is_plain_pass = event is ADD_WEIGHT and self.phase is WEIGHTED
            self._spoil(_PLAIN_PASS if is_plain_pass else _EDITED, culprit)
        if self.sums is not None:
            self.sums.others.leave([leaf for leaf in changed if is_clear(leaf.grad)])

    def _left_over(self) -> Tensor | None:
        """A parameter with a gradient from before the window."""
        if self._snapshot is not None and self._snapshot.matches():
            if len(self._snapshot.leaves) == len(self._tensors):
                return None
        return next((t for t in self._tensors if t.grad is not None and not is_clear(t.grad)), None)

    def _from_another_window(self, scale: GradientScale) -> GradientScale:
        origins = others.origins(self._tensors)
        if any(origin and origin.has_failed for origin in origins):
            raise RecipeError(_FAILED.format(self._name(None)))
        origins.discard(None)
        if origins:
            scale.scaled, scale.needs_weight, scale.factor = True, False, 1.0
        if len(origins) == 1 and (origin := origins.pop()) is not None:
            scale.weight, scale.is_local = origin.weight, origin.is_local
        return scale

    def _checked_weight(self) -> Number:
        weight, total = self.weight, self.total
        if total is None:
            return weight
        if isinstance(weight, Tensor) or isinstance(total, Tensor):
            fits = abs(weight - total) <= 1e-6 * total
            return torch.where(fits, weight + 0 * total, WRONG_TOTAL)
        if not math.isclose(weight, total, rel_tol=1e-6):
            raise RecipeError(
                f"total={total:g} was announced, but this rank's weights add up to {weight:g}. "
                "Give their sum as total=, or leave it out. Call opt.zero_grad() to start again"
            )
        return weight

    def _note(self, everywhere: bool) -> None:
        self._snapshot = Snapshot(self._tensors, self._table.sharded)
        self._strays.stop()
        self._strays.watch(self._tensors, everywhere)

    def _spoil(self, slip: str, culprit: Tensor | None) -> None:
        self._note(everywhere=False)
        self._spend()
        self._slip, self._culprit = slip, culprit

    def _spend(self) -> None:
        snapshot = self._snapshot
        self._reset()
        self.phase, self._snapshot, self._strays.is_watching = SPENT, snapshot, True

    def _reset(self) -> None:
        if self.sums is not None and self.sums.others:
            self.sums.others.close()
            self._last_others = self.sums.others
        self.phase, self.calls = EMPTY, 0
        self.weight = self.total = self.sums = self.overflows = None
        self.is_partial = self.is_unreduced = False
        self._snapshot, self._slip, self._culprit = None, _USED, None
        self._unweighed, self._needs_zero_grad = None, False
        self._strays.stop()

    def _name(self, leaf: Tensor | None) -> str:
        for parameter in self._table.parameters:
            if parameter.tensor is leaf or (leaf is None and parameter.tensor.grad is not None):
                return parameter.name
        return "a parameter" if leaf is None else f"a tensor of shape {tuple(leaf.shape)}"
