"""Seeded weights, recipes and sequences of calls, as plain data for the evaluator."""

import random
from dataclasses import dataclass
from typing import NamedTuple

import torch

from tests.generated.evaluator import Batch, Entry, selects, takes
from tests.generated.shapes import LARGE

# What a scenario is sure to have. The last two also get a global clip, and more absent gradients.
THEMES = ["anything", "sparse", "accumulate", "fast_weights"]


def falling(updates):
    return 0.5 / (updates + 1)


def warming(updates):
    return 0.04 * min(updates, 3)


def rising(updates):
    return 0.9 - 0.5 / (updates + 1)


# The values to choose from. An argument is left to its default now and then, unless it has none.
_FLAGS = [True, False]
_DIMS = [0, 1, -1, -2]
_LIMITS = [0.3, 0.7, 3.0, 100.0, falling]
_DECAYS = [0.0, 0.1, falling]
_MOMENTA = [0.0, 0.8, rising]
_BETAS = [(0.8, 0.95), (0.3, 0.5), (rising, 0.9), (0.7, rising)]
_EPS = [1e-3, 0.1]
_TORCH = {"eps": _EPS, "maximize": _FLAGS}
_ADAM = {"betas": _BETAS, "amsgrad": _FLAGS, **_TORCH}
_EVERY_RULE = {"lr": [0.1, 0.02, falling, warming], "weight_decay": _DECAYS, "lr_scale": [0.5]}
_REQUIRED = {"max_norm", "factor", "bound", "ratio", "coefficient", "limit", "k"}

GRADIENTS = {
    "clip_norm": {"max_norm": _LIMITS, "per": ["global", "tensor"]},
    "scale_grad": {"factor": [3.0, -0.1, 0.0, falling]},
    "clip_value": {"bound": _LIMITS},
    "adaptive_clip": {"ratio": _LIMITS, "eps": [0.5], "dim": _DIMS},
    "centralize": {"dim": _DIMS},
    "l2": {"coefficient": [0.1, falling]},
    "accumulate": {"k": [1, 2, 2, 3, 3, 4], "average": _FLAGS},
    "monitor": {},
}
RULES = {
    "sgd": {"momentum": _MOMENTA, "dampening": [0.3], "nesterov": _FLAGS, "maximize": _FLAGS},
    "adam": {**_ADAM, "decoupled_weight_decay": _FLAGS},
    "adamw": _ADAM,
    "rmsprop": {"alpha": [0.7, rising], "momentum": _MOMENTA, "centered": _FLAGS, **_TORCH},
    "adagrad": {"lr_decay": _DECAYS, "initial_accumulator_value": [0.1], **_TORCH},
    "adadelta": {"rho": [0.5, rising], **_TORCH},
    "adamax": {"betas": _BETAS, **_TORCH},
    "nadam": {"betas": _BETAS, "momentum_decay": [2.0], "decoupled_weight_decay": _FLAGS, **_TORCH},
    "radam": {"betas": _BETAS, "decoupled_weight_decay": _FLAGS, **_TORCH},
    "asgd": {"lambd": _DECAYS, "alpha": [0.3, rising], "t0": [0, 2.5], "maximize": _FLAGS},
    "rprop": {"etas": [(0.3, 2.0), (rising, 1.5)], "step_sizes": [(0.03, 0.2)], "maximize": _FLAGS},
    "adafactor": {
        "beta2_decay": [-0.5],
        "eps": [(0.3, 2.0), (None, 0.1)],
        "d": [1.5],
        "maximize": _FLAGS,
    },
    "lion": {"betas": _BETAS},
    "lamb": {"betas": _BETAS, "eps": _EPS, "trust_ratio": _FLAGS},
    "lars": {
        "momentum": _MOMENTA,
        "trust_coefficient": [0.1],
        "eps": _EPS,
        "nesterov": _FLAGS,
        "trust_ratio": _FLAGS,
    },
    # betas[0] is constant, since the paper gives the mean no meaning under a changing one.
    "schedule_free_adamw": {
        "betas": [(0.5, 0.9), (0.7, rising)],
        "eps": _EPS,
        "weight_lr_power": [1.0, 0.0],
    },
    "ademamix": {
        "betas": [(0.0, 0.9, 0.95), (0.5, rising, 0.9)],
        "alpha": [0.5, rising],
        "eps": _EPS,
        "alpha_warmup": [3],
    },
    "muon": {
        "momentum": _MOMENTA,
        "nesterov": _FLAGS,
        "ns_coefficients": [(1.5, -0.5, 0.1)],
        "eps": [2.0],
        "ns_steps": [0, 2],
        "adjust_lr_fn": ["original", "match_rms_adamw"],
        "stacked": _FLAGS,
    },
}
CONSTRAINTS = {
    "clamp": {"bound": _LIMITS},
    "max_norm": {"limit": _LIMITS, "dim": _DIMS},
    "standardize": {"dim": _DIMS},
}
_FAST = {"momentum": _MOMENTA, "decay": [0.6, rising], **_EVERY_RULE}
_SPARSE = {"method": ["rigl", "rigl", "static"], "drop": [0.5, 1.0, falling], "until": [4, 7]}
_EMA = {"start": ["weights", "zero", None], "debias": [True, False, None]}
_OVERRIDES = {**_EVERY_RULE, "lr_scale": [0.0, 2.0], "trust_ratio": [False], "rho": [0.7]}
_DYNAMIC = {"init_scale": 48.0, "growth_factor": 3.0, "backoff_factor": 0.4, "growth_interval": 2}


@dataclass(frozen=True)
class Among:
    """A predicate that prints readably."""

    names: tuple[str, ...]

    def __call__(self, name, tensor):
        return name in self.names


class Scenario(NamedTuple):
    weights: dict[str, torch.Tensor]
    recipe: list[Entry]
    # The optimizer's keywords.
    options: dict
    # How a weight is declared: with a "mean" or a "sum" as the loss, or "late", by `add_weight`.
    declared: str
    # The backward passes before each `step()`. None is a `flush()`.
    calls: list[list[Batch] | None]

    def __repr__(self):
        shapes = {name: tuple(w.shape) for name, w in self.weights.items()}
        calls = [
            "flush" if call is None else [(list(b.gradients), b.weight) for b in call]
            for call in self.calls
        ]
        lines = [shapes, *self.recipe, self.options, self.declared, *enumerate(calls)]
        return "\n".join(map(str, lines))


def scenario(theme, seed):
    return _Author(theme, seed).scenario()


class _Author:
    def __init__(self, theme, seed):
        self.theme, self.random = theme, random.Random(f"{theme} {seed}")
        self.generator = torch.Generator().manual_seed(self.random.getrandbits(32))
        self.pick, self.absences = self.random.choice, theme in ("accumulate", "fast_weights")
        self.weights, self.recipe = {}, []

    def scenario(self):
        self.add_weights()
        pairs = self.add_pairs() if self.wants("fast_weights", 0.15) else {}
        # Shuffled, so that a fast weight may come before its slow one.
        self.weights = {name: self.weights[name] for name in self.shuffled(self.weights)}
        free = [name for name in self.weights if name not in {*pairs, *pairs.values()}]
        frozen = self.random.sample(free, 1) if len(free) > 1 and self.chance(0.25) else []
        self.trained = [name for name in self.weights if name not in frozen]

        self.add_gradient_transforms()
        rules = self.add_rules(pairs)
        self.add_constraints()
        plain = [name for name in self.trained if rules[name] != "schedule_free_adamw"]
        while plain and self.chance(0.5):
            names, decay = self.some(plain), self.pick([0.9, 0.5, rising])
            self.recipe.append(Entry("ema", {"decay": decay, **self.values(_EMA)}, names))
            plain = [name for name in plain if name not in names.names]
        self.add_directives(rules, frozen)

        options = {"average": self.chance(0.75)}
        options["loss_scale"] = self.pick([None, None, 1000.0, 0.3, _DYNAMIC, _DYNAMIC])
        if options["loss_scale"] is not _DYNAMIC:
            options["nonfinite"] = self.pick(["skip", "skip", "skip", "raise", "ignore"])
        declared = self.pick(["mean", "mean", "sum", "late"])
        calls = self.calls(declared, poison=options.get("nonfinite") != "ignore")
        return Scenario(self.weights, self.recipe, options, declared, calls)

    def chance(self, probability):
        return self.random.random() < probability

    def wants(self, theme, otherwise):
        return self.theme == theme or self.chance(otherwise)

    def shuffled(self, items):
        return self.random.sample(list(items), len(items))

    def some(self, names):
        return Among(tuple(self.random.sample(names, self.random.randint(1, len(names)))))

    def randn(self, shape):
        return torch.randn(shape, generator=self.generator, dtype=torch.float64)

    def values(self, choices):
        return {
            key: self.pick(values)
            for key, values in choices.items()
            if key in _REQUIRED or self.chance(0.9 if key == "lr" else 0.65)
        }

    def entry(self, name, choices, among):
        """An entry that selects at least one of `among`, if need be by a predicate."""
        entry = Entry(name, self.values(choices))
        if self.chance(0.45) or not self.selected(entry, among):
            return entry._replace(on=self.some(among))
        return entry

    def selected(self, entry, among):
        return [name for name in among if selects(entry, name, self.weights[name])]

    def add_weights(self):
        for i in range(self.random.randint(2, 6)):
            sides = [2, 3, 4, 5, 6, 8, 1, 17] * 5 + [0]
            shape = [self.pick(sides) for _ in range(self.pick([0, 1, 1, 2, 2, 2, 2, 3, 4]))]
            if i and self.chance(0.35):
                # Tensors of one shape may share a batch, in which only some have a gradient.
                shape = self.pick(list(self.weights.values())).shape
            elif self.chance(0.015):
                shape = self.pick(LARGE)
            self.weights[f"p{i}"] = self.randn(shape)

    def add_pairs(self):
        pairs = {f"{name}_fast": name for name in self.some(list(self.weights)).names[:3]}
        self.weights |= {fast: self.randn(self.weights[slow].shape) for fast, slow in pairs.items()}
        return pairs

    def add_gradient_transforms(self):
        often = [name for name in GRADIENTS if name not in ("accumulate", "monitor")]
        names = self.random.choices(often, k=self.pick([0, 1, 1, 2, 3]))
        names += ["monitor"] * self.chance(0.1) + ["accumulate"] * self.wants("accumulate", 0.35)
        entries = [self.entry(name, GRADIENTS[name], self.trained) for name in names]
        for _ in range(self.pick([1, 1, 2]) if self.absences else 0):
            entries.append(self.entry("clip_norm", {"max_norm": [0.7, falling]}, self.trained))
        self.recipe += self.shuffled(entries)

    def add_rules(self, pairs):
        """Returns the name of each parameter's rule."""
        rules = {}
        while left := [name for name in self.trained if name not in rules]:
            name = self.pick(list(RULES))
            among = [n for n in left if name != "muon" or self.weights[n].ndim > 1]
            if pairs and not rules:
                on = self.some(left) if self.chance(0.2) else None
                entry = Entry("fast_weights", {"pairs": pairs, **self.values(_FAST)}, on)
            elif among:
                common = {key: values for key, values in _EVERY_RULE.items() if takes(name, key)}
                entry = self.entry(name, RULES[name] | common, among)
            else:
                continue
            if entry.name in ("lars", "fast_weights"):
                entry.arguments.setdefault("lr", 0.1)
            if entry.name == "sgd" and entry.arguments.get("nesterov"):
                entry.arguments.update(momentum=0.8, dampening=0.0)
            self.recipe.append(entry)
            rules |= dict.fromkeys(self.selected(entry, left), entry.name)
        return rules

    def add_constraints(self):
        names = self.random.choices(list(CONSTRAINTS), k=self.pick([0, 0, 1, 1, 2]))
        entries = [self.entry(name, CONSTRAINTS[name], self.trained) for name in names]
        if self.wants("sparse", 0.15):
            shapes = {name: self.weights[name].shape for name in self.some(self.trained).names}
            even = all(len(s) > 1 and s[0] % 2 == s[1:].numel() % 2 == 0 for s in shapes.values())
            block = 2 if even and all(s.numel() for s in shapes.values()) else 1
            masks = {name: self.mask(shape, block) for name, shape in shapes.items()}
            fixed = {"mask": masks, "block": block, "every": self.pick([1, 2, 3])}
            entries.append(Entry("sparse", fixed | self.values(_SPARSE)))
        self.recipe += self.shuffled(entries)

    def mask(self, shape, block):
        if block == 1:
            return self.randn(shape) > self.pick([-0.5, 0.3])
        blocks = self.randn((shape[0] // block, shape[1:].numel() // block)) > 0
        return blocks.repeat_interleave(block, 0).repeat_interleave(block, 1).reshape(shape)

    def add_directives(self, rules, frozen):
        entries = [Entry("freeze", {}, Among(tuple(frozen)))] if frozen else []
        for _ in range(self.pick([0, 0, 1, 2])):
            on = self.some(self.trained)
            keys = [key for key in _OVERRIDES if any(takes(rules[n], key) for n in on.names)]
            values = {key: self.pick(_OVERRIDES[key]) for key in self.some(keys).names}
            entries.append(Entry("override", values, on))
        for entry in entries:
            self.recipe.insert(self.random.randint(0, len(self.recipe)), entry)

    def calls(self, declared, poison):
        rates = [0.15, 0.5, 0.5, 0.8] if self.absences else [0.3, 0.7, 0.9, 1.0]
        presence = {name: self.pick(rates) for name in self.weights}
        calls, casts = [], []
        for _ in range(self.random.randint(8, 20)):
            cast = [name for name in self.weights if self.chance(presence[name])]
            # An earlier set comes back, since a runtime may keep what it prepared for it.
            casts.append(self.pick(casts) if casts and self.chance(0.25) else cast)
            calls.append(self.window(casts[-1], declared, poison and self.chance(0.12)))
            if self.chance(0.08):
                calls.append(None)
        return [*calls, None]

    def window(self, cast, declared, poisoned):
        if not cast:
            return []
        weighted, size = declared == "late" or self.chance(0.75), self.pick([1.0, 1.0, 0.05, 8.0])
        batches = []
        for i in range(self.pick([1, 1, 2, 3])):
            names = self.some(cast).names if i else cast
            gradients = {name: size * self.randn(self.weights[name].shape) for name in names}
            weight = self.pick([1, 3, 0.25, 7, 2, 0]) if weighted else None
            batches.append(Batch(gradients, weight))
        gradients = self.pick(batches).gradients
        for name in self.some(list(gradients)).names[:2] if poisoned else ():
            gradients[name].view(-1)[-1:] = self.pick([torch.inf, -torch.inf, torch.nan])
        return self.shuffled(batches)
