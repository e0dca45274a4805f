"""Random valid recipes of the built-in transforms, for parameters of given shapes."""

import math
import re

from hypothesis import strategies as st

import gradweld as gw
from tests.generated.formulas import WITHOUT_DECAY

one_of = st.sampled_from
flags = st.booleans()


def falling(updates):
    return 0.5 / (updates + 1)


_RATES = one_of([0.1, 0.01, falling])
_DECAYS = one_of([0.0, 0.1])
_LIMITS = one_of([0.7, 3.0, 100.0, falling])
_MOMENTA = one_of([0.0, 0.8])
_BETAS = one_of([(0.9, 0.99), (0.3, 0.5), (falling, 0.9)])
_DIMS = one_of([0, 1, -1, -2])

GRADIENTS = {
    "clip_norm": {"max_norm": _LIMITS, "per": one_of(["global", "tensor"])},
    "scale_grad": {"factor": one_of([3.0, -0.1, 0.0, falling])},
    "clip_value": {"bound": _LIMITS},
    "adaptive_clip": {"ratio": _LIMITS, "dim": _DIMS},
    "centralize": {"dim": _DIMS},
    "l2": {"coefficient": _RATES},
    "accumulate": {"k": st.integers(1, 3), "average": flags},
    "monitor": {},
    "gradient_ema": {"decay": _MOMENTA, "debias": flags},
}
RULES = {
    "sgd": {"momentum": _MOMENTA, "dampening": one_of([0.0, 0.3]), "maximize": flags},
    "adamw": {"betas": _BETAS, "amsgrad": flags},
    "adam": {"betas": _BETAS, "decoupled_weight_decay": flags},
    "rmsprop": {"momentum": _MOMENTA, "centered": flags},
    "adagrad": {"lr_decay": _DECAYS, "initial_accumulator_value": _DECAYS},
    "adadelta": {},
    "adamax": {"betas": _BETAS},
    "nadam": {"betas": _BETAS, "decoupled_weight_decay": flags},
    "radam": {"betas": _BETAS, "decoupled_weight_decay": flags},
    "asgd": {"lambd": _DECAYS, "t0": one_of([0, 100])},
    "rprop": {"step_sizes": one_of([(1e-6, 50), (0.02, 0.11)]), "maximize": flags},
    "sparse_adam": {"betas": _BETAS, "maximize": flags},
    "adafactor": {},
    "lion": {"betas": _BETAS},
    "lamb": {"trust_ratio": flags},
    "lars": {"nesterov": flags, "trust_coefficient": st.just(0.1)},
    "schedule_free_adamw": {},
    "ademamix": {"beta3_warmup": one_of([0, 3]), "cautious_decay": flags},
    "prodigy": {"d0": st.just(0.1), "bias_correction": flags},
    "muon": {"nesterov": flags, "ns_steps": st.just(2), "stacked": one_of([None, True, False])},
}
CONSTRAINTS = {
    "clamp": {"bound": _LIMITS},
    "max_norm": {"limit": _LIMITS, "dim": _DIMS},
    "standardize": {"dim": _DIMS},
    "sparse": {
        "density": one_of([0.5, 0.1, 1.0]),
        "method": one_of(["rigl", "set", "static"]),
        "every": st.integers(1, 2),
    },
}
# tests/compose has their formulas, and test_resumes.py draws those with state.
COMPOSING = {"cautious", "hyperball", "lookahead", "relative", "skip_spikes", "clip_history"}
COMPOSING |= {"graft", "dion2", "polora", "whitened"}
_EMA = {
    "decay": one_of([0.9, falling]),
    "start": one_of(["weights", "zero", None]),
    "debias": one_of([True, False, None]),
}
_ONLY_ONCE = ("accumulate", "monitor", "sparse")


@st.composite
def _selections(draw, shapes, among):
    """A selector that matches some of `among`, and all the names that it matches."""
    some = sorted(draw(st.sets(one_of(sorted(among)), min_size=1)))
    matrices = {name for name, shape in shapes.items() if len(shape) > 1}
    choices = [
        ("*", set(shapes)),
        (some, set(some)),
        (re.compile("|".join(some)), set(some)),
        (gw.matrices, matrices),
        (gw.vectors | gw.select(some[0]), shapes.keys() - matrices | {some[0]}),
        (~gw.select(some), shapes.keys() - some),
        (_is_even, {name for name, shape in shapes.items() if math.prod(shape) % 2 == 0}),
    ]
    return draw(one_of([(on, names) for on, names in choices if names & among]))


def _is_even(name, parameter):
    return parameter.numel() % 2 == 0


@st.composite
def recipes(draw, shapes):
    """`shapes` maps names to shapes. Names that end in "_fast" have a twin without that."""
    recipe, trained = [], set(shapes)
    pairs = {name: name.removesuffix("_fast") for name in shapes if name.endswith("_fast")}
    paired = {*pairs, *pairs.values()}

    def add(name, arguments, among, **fixed):
        on, names = draw(_selections(shapes, among))
        if name == "muon":
            on, names = gw.select(on) & gw.matrices, {n for n in names if len(shapes[n]) > 1}
        recipe.append(getattr(gw, name)(**draw(st.fixed_dictionaries(arguments | fixed)), on=on))
        return names

    def add_some(stage, most):
        names = draw(st.lists(one_of(list(stage)), max_size=most))
        for i, name in enumerate(names):
            if name not in _ONLY_ONCE or name not in names[:i]:
                add(name, stage[name], trained)

    if len(trained - paired) > 1 and draw(st.integers(0, 5)) == 5:
        frozen = draw(one_of(sorted(trained - paired)))
        recipe.append(gw.freeze(frozen))
        trained.remove(frozen)
    add_some(GRADIENTS, 3)
    if pairs:
        recipe.append(gw.fast_weights(0.1, pairs=pairs, momentum=0.5, weight_decay=0.2))
    left, averages, decayed = trained - paired, False, set(paired)
    while left:
        name, among = draw(one_of(list(RULES))), left
        if name == "muon":
            among = {n for n in left if len(shapes[n]) > 1}
        if among:
            decay = {} if name in WITHOUT_DECAY else {"weight_decay": _DECAYS}
            taken = left & add(name, RULES[name], among, lr=_RATES, **decay)
            left, decayed = left - taken, decayed | (taken if decay else set())
            averages |= name == "schedule_free_adamw"
    if decayed and draw(flags):
        add("override", {"lr_scale": one_of([0.5, 0.0]), "weight_decay": _DECAYS}, decayed)
    add_some(CONSTRAINTS, 2)
    if not averages and draw(flags):
        add("ema", _EMA, trained)
    return recipe
