"""What a recipe means, in eager fp64 torch. It must share no code with gradweld."""

import inspect
from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

import torch

from tests.generated import formulas


class Entry(NamedTuple):
    """One transform, `freeze` or `override`. An argument may be a function of the updates."""

    name: str
    arguments: dict
    # A predicate (name, tensor). None is the transform's default.
    on: Callable | None = None


class Batch(NamedTuple):
    """The gradients of one backward pass. A parameter that is not here gets none."""

    gradients: dict[str, torch.Tensor]
    weight: float | None


class Outcome(NamedTuple):
    updated: bool = False
    # The parameters whose gradient is not finite.
    culprits: frozenset[str] = frozenset()
    grad_norm: float | None = None


def selects(entry, name, tensor):
    if entry.name == "sparse":
        return name in entry.arguments["mask"]
    if entry.name == "fast_weights":
        paired = any(name in pair for pair in entry.arguments["pairs"].items())
        return paired or bool(entry.on and entry.on(name, tensor))
    if entry.on:
        return entry.on(name, tensor)
    return tensor.ndim > 1 or entry.name not in formulas.FOR_MATRICES


def _parameters(rule):
    # adamw hands its arguments on to adam.
    return inspect.signature(formulas.RULES["adam" if rule == "adamw" else rule]).parameters


def takes(rule, key):
    return key == "lr_scale" or key in _parameters(rule)


class Evaluator:
    """Holds its own weights. It is given true gradients, so the loss scale is only a number here.

    A dynamic `loss_scale` is a dict of all of GradScaler's arguments. With a seed as `jitter`, each
    transform's result moves in its last bits, which shows how much rounding can matter.
    """

    def __init__(
        self, weights, recipe, average=True, loss_scale=None, nonfinite="skip", jitter=None
    ):
        self.recipe, self.average, self.nonfinite = recipe, average, nonfinite
        self.weights = {name: w.detach().double().clone() for name, w in weights.items()}
        frozen = {name for entry in self._all("freeze") for name in self._among(entry, weights)}
        self.state = {name: defaultdict(float) for name in weights if name not in frozen}
        self.steps = dict.fromkeys(self.state, 0)
        self.updates = self.skips = 0

        self.dynamic = loss_scale if isinstance(loss_scale, dict) else None
        self.loss_scale = loss_scale["init_scale"] if self.dynamic else loss_scale or 1
        self.clean_steps = 0

        # The weight of each call that `accumulate` holds, and the sums of their gradients.
        self.held_weights, self.held = [], {}
        self.masks = {}
        for entry in self._all("sparse"):
            for name in self._among(entry, self.state):
                self.masks[name] = entry.arguments["mask"][name] != 0
                self.weights[name] = self._masked(name, self.weights[name])
        self.jitter = None if jitter is None else torch.Generator().manual_seed(jitter)

    def step(self, batches):
        sums = {}
        for gradients, weight in batches:
            for name in (name for name in gradients if name in self.state):
                share = 1 if weight is None else weight
                sums[name] = sums.get(name, 0) + share * gradients[name]
        declared = [weight for _, weight in batches if weight is not None]
        weight = 0 if not sums else sum(declared) if declared else 1

        culprits = frozenset(name for name, g in sums.items() if not g.isfinite().all())
        if culprits and self.nonfinite != "ignore":
            if self.nonfinite == "skip":
                self.skips += 1
                self._rescale("backoff_factor")
            return Outcome(culprits=culprits)
        if weight and self.dynamic:
            self.clean_steps += 1
            if self.clean_steps == self.dynamic["growth_interval"]:
                self._rescale("growth_factor")

        divisor = weight if weight and self.average else 1
        gradients = {name: self._rounded(total / divisor) for name, total in sums.items()}
        norm = formulas.norm_of(gradients.values()) if gradients else None
        return Outcome(self._call(gradients, weight, flush=False), grad_norm=norm)

    def flush(self):
        return Outcome(self._call({}, 0, flush=True))

    def averaged(self):
        averages = dict(self.weights)
        for name, s in self.state.items():
            if s.get("ema share"):
                averages[name] = s["ema"] / s["ema share"]
            elif "z" in s:
                averages[name] = formulas.schedule_free_mean(self.weights[name], s)
        return averages

    def _call(self, arrived, weight, flush):
        """Takes a call's gradients through the recipe, and says whether any weight was updated."""
        dense = dict(arrived) if weight else {}
        gradients = {name: self._masked(name, g) for name, g in dense.items()}
        for entry in self.recipe:
            chosen = {name: gradients[name] for name in self._among(entry, gradients)}
            if entry.name == "accumulate":
                # Clips see the masked gradient, but regrowth ranks by the whole window's dense one.
                offered = {n: self._masked(n, gradients.pop(n), dense[n]) for n in chosen}
                present = self._among(entry, arrived)
                released = self._accumulate(offered, present, weight, flush, **entry.arguments)
                dense |= released
                changed = {name: self._masked(name, g) for name, g in released.items()}
            elif entry.name == "clip_norm":
                changed = formulas.clip_norm(chosen, **self._now(entry.arguments))
            elif formula := formulas.GRADIENTS.get(entry.name):
                now = self._now(entry.arguments)
                changed = {
                    name: formula(g, self.weights[name], **now) for name, g in chosen.items()
                }
            else:
                continue
            gradients |= {name: self._rounded(g) for name, g in changed.items()}

        # A fast weight reads the slow one after its update.
        fast = {name for entry in self._all("fast_weights") for name in entry.arguments["pairs"]}
        for name in sorted(gradients, key=lambda name: (name in fast, name)):
            self._update(name, gradients[name], dense[name])
        for entry in self._all("ema") if gradients else ():
            for name in self._among(entry, self.state.keys() - gradients.keys()):
                p = self.weights[name]
                formulas.ema(p, p, self.state[name], **self._now(entry.arguments))
        self.updates += bool(gradients)
        return bool(gradients)

    def _accumulate(self, gradients, present, weight, flush, k, average=True):
        """Holds a call, and returns the window's gradients if it is the last."""
        self.held_weights.append(weight)
        for name, g in gradients.items():
            self.held[name] = self.held.get(name, 0) + (weight if average else 1) * g
        if len(self.held_weights) < k and not flush:
            return {}
        total, sums = sum(self.held_weights), self.held
        self.held_weights, self.held = [], {}
        if not total:
            return {}
        # A call of weight 0 leaves nothing to hold. In the last call of a window, though, a
        # parameter that has a gradient takes part, as in contract.py.
        sums = {name: torch.zeros_like(self.weights[name]) for name in present} | sums
        return {name: g / total if average else g for name, g in sums.items()}

    def _update(self, name, g, dense):
        before, s = self.weights[name], self.state[name]
        chain = [entry for entry in self.recipe if selects(entry, name, before)]
        self.steps[name] += 1
        p = self._ruled(name, g, chain)
        # The step is rounded too, so one that cancels the weight need not leave exactly 0.
        p = p if self.jitter is None else self._rounded(before + self._rounded(p - before))

        kept = self.masks.get(name)
        for entry in chain:
            if entry.name in formulas.CONSTRAINTS:
                p = self._rounded(formulas.CONSTRAINTS[entry.name](p, **self._now(entry.arguments)))
            elif entry.name == "sparse":
                now = self._now({k: v for k, v in entry.arguments.items() if k != "mask"})
                self.masks[name] = formulas.next_mask(kept, p, dense, self.updates + 1, **now)
                kept = kept & self.masks[name]
                p = p.where(kept, 0)
            elif entry.name == "ema":
                formulas.ema(before, p, s, **self._now(entry.arguments))
        if kept is not None:
            p = p.where(kept, 0)
            for key in s.keys() - formulas.FACTORS:
                if isinstance(s[key], torch.Tensor):
                    s[key] = s[key].where(kept, 0)
        self.weights[name] = p

    def _ruled(self, name, g, chain):
        rule = next(entry for entry in chain if entry.name in formulas.RULES)
        formula, values = formulas.RULES[rule.name], dict(rule.arguments)
        for entry in (entry for entry in chain if entry.name == "override"):
            values |= {key: v for key, v in entry.arguments.items() if takes(rule.name, key)}
        values = self._now(values)
        lr = values.get("lr", _parameters(rule.name)["lr"].default)
        values["lr"] = lr * values.pop("lr_scale", 1)
        if slow := values.pop("pairs", {}).get(name):
            values["slow"] = self.weights[slow]
        return formula(g, self.weights[name], self.state[name], self.steps[name], **values)

    def _all(self, kind):
        return [entry for entry in self.recipe if entry.name == kind]

    def _among(self, entry, names):
        return [name for name in names if selects(entry, name, self.weights[name])]

    def _now(self, arguments):
        def value(x):
            if isinstance(x, tuple):
                return tuple(map(value, x))
            return x(self.updates) if callable(x) else x

        return {key: value(x) for key, x in arguments.items()}

    def _masked(self, name, x, elsewhere=0):
        return x.where(self.masks[name], elsewhere) if name in self.masks else x

    def _rescale(self, factor):
        if self.dynamic:
            self.loss_scale *= self.dynamic[factor]
            self.clean_steps = 0

    def _rounded(self, x):
        if self.jitter is None:
            return x
        return x * (1 + 1e-15 * torch.randn(x.shape, generator=self.jitter, dtype=torch.float64))
