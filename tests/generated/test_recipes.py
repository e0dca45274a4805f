"""Random recipes: llvm on tensors scattered in fenced memory, against torch on plain ones."""

import dataclasses
from typing import NamedTuple

import pytest
import torch
from hypothesis import event, given
from hypothesis import strategies as st
from torch import nn

import gradweld as gw
from gradweld.recipe.transform import Definition
from tests.generated import catalogue
from tests.generated.budget import examples
from tests.generated.memory import Fences, Layout, layouts
from tests.generated.rounding import as_in_llvm
from tests.generated.shapes import LARGE, shapes
from tests.models import assert_identical, open_window, randn

pytestmark = pytest.mark.filterwarnings("ignore:.*runs in torch", "ignore:step skipped")

DTYPES = [torch.float32, torch.bfloat16, torch.float16, torch.float64]


class Weight(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    layout: Layout
    # State that lies otherwise than the weight is moved, out of its fence.
    state_layout: Layout


class Step(NamedTuple):
    # A parameter that is not here has no gradient.
    gradients: dict[str, Layout]
    weight: float
    threads: int
    # The parameter whose gradient ends in an inf.
    poisoned: str | None


class Case(NamedTuple):
    weights: dict[str, Weight]
    recipe: list
    options: dict
    steps: list[Step]


@st.composite
def cases(draw):
    weights, usual = {}, draw(st.sampled_from(DTYPES))

    def add(name, shape, dtype):
        layout, other = draw(layouts(len(shape))), draw(layouts(len(shape)))
        fitting = Layout(layout.order, offset=other.offset)
        weights[name] = Weight(shape, dtype, layout, draw(st.sampled_from([fitting] * 3 + [other])))

    for i in range(draw(st.integers(1, 4))):
        # Tensors of one shape may share a batch.
        again = i and draw(st.integers(0, 3)) == 3
        shape = weights["p0"].shape if again else draw(shapes(large_in=10))
        add(f"p{i}", shape, draw(st.sampled_from([usual] * 8 + DTYPES)))
    if draw(st.integers(0, 7)) == 7:
        add("p0_fast", *weights["p0"][:2])

    steps = []
    for _ in range(draw(st.integers(2, 4))):
        gradients = {
            name: draw(st.just(Layout(weight.layout.order)) | layouts(len(weight.shape)))
            for name, weight in weights.items()
            if draw(st.integers(0, 7)) < 7
        }
        poisoned = draw(st.sampled_from([None] * 20 + list(gradients)))
        weight = draw(st.sampled_from([1, 3, 0.25, 7, 0]))
        steps.append(Step(gradients, weight, draw(st.integers(1, 3)), poisoned))
    options = {
        "rounding": draw(st.sampled_from(["stochastic", "nearest", "exact"])),
        "state_dtype": draw(st.sampled_from([None, torch.bfloat16, torch.int8])),
        "seed": draw(st.integers(0, 9)),
    }
    recipe = draw(catalogue.recipes({name: weight.shape for name, weight in weights.items()}))
    return Case(weights, recipe, options, steps)


def history(case, backend, fences=None):
    """Every tensor and number that a user can see, after each call."""

    def placed(name, tensor, layout, filler):
        return fences.place(name, tensor, layout, filler) if fences else tensor.clone()

    parameters = {
        name: nn.Parameter(placed(name, randn(w.shape, i, w.dtype), w.layout, 7))
        for i, (name, w) in enumerate(case.weights.items())
    }
    opt = gw.Optimizer(parameters, case.recipe, backend=backend, **case.options)
    for name, p in parameters.items():
        state = opt.state.get(p, {})
        for key, value in [(key, value) for key, value in state.items() if value.ndim]:
            whole = value.shape == p.shape and not key.endswith(":scale")
            layout = case.weights[name].state_layout if whole else Layout(range(value.ndim))
            state[key] = placed(f"{key} of {name}", value, layout, 7)

    definitions = [each.definition for each in case.recipe if hasattr(each, "definition")]
    # The last bits of a matrix product may depend on the number of threads.
    seen, multiplies = {}, gw.muon in definitions
    groups = (g for g in opt.param_groups if g["gradweld_rule"]["name"] == "sparse_adam")
    sparse = {name for group in groups for name in group["param_names"]}

    def record(call):
        for name, p in parameters.items():
            for key, value in {"weight": p, **opt.state.get(p, {})}.items():
                seen[call, name, key] = value.detach().clone()
        seen.update({(call, key): value for key, value in dataclasses.asdict(opt.report).items()})

    for n, step in enumerate(case.steps):
        open_window(opt, step.weight)
        gradients = {}
        for i, (name, layout) in enumerate(step.gradients.items()):
            p = parameters[name]
            gradients[name] = randn(p.shape, 100 + 10 * n + i, p.dtype)
            if name == step.poisoned:
                gradients[name].view(-1)[-1:] = torch.inf
            if name in sparse:
                gradients[name] = gradients[name].relu().to_sparse()
                p.grad = gradients[name].clone()
            else:
                p.grad = placed(f"the gradient of {name}", gradients[name], layout, torch.nan)
        # On a busy machine, each of torch's many small ops would wait for its other threads.
        torch.set_num_threads(step.threads if backend == "llvm" and not multiplies else 1)
        opt.step()
        torch.set_num_threads(1)
        assert_identical({name: parameters[name].grad for name in gradients}, gradients)
        opt.zero_grad()
        record(n)
    opt.flush()
    record("flush")
    if any(definition.view for definition in definitions):
        with opt.averaged():
            record("averaged")
    return seen


def distance(a, b):
    """The largest difference. NaN equals itself."""
    a, b = (torch.as_tensor(x, dtype=torch.float64) for x in (a, b))
    gaps = (a - b).abs().nan_to_num(torch.inf).where((a != b) & ~(a.isnan() & b.isnan()), 0)
    return gaps.max().item() if gaps.numel() else 0.0


def check(case):
    fences = Fences()
    # Under "llvm" too, a tensor that cannot be tiled runs in torch.
    with as_in_llvm():
        actual, expected = history(case, "llvm", fences), history(case, "torch")
    fences.assert_intact()
    assert actual.keys() == expected.keys()

    shaken = []
    for key, wanted in expected.items():
        if not isinstance(wanted, float | torch.Tensor):
            assert actual[key] == wanted, key
        elif error := distance(actual[key], wanted):
            # The order of a sum moves its last bits in fp64. What can that do to this value?
            size = torch.as_tensor(wanted, dtype=torch.float64).nan_to_num(0, 0, 0).abs().max()
            if error > 1e-13 * size:
                for shake in () if shaken else (-8, 8):
                    with as_in_llvm(shake):
                        shaken.append(history(case, "torch"))
                reach = max(distance(other[key], wanted) for other in shaken)
                assert error <= 4 * reach, f"{key} is off by {error:.1e}"
    return bool(shaken)


@examples(30)
@given(cases())
def test_llvm_on_any_layout_gives_what_torch_does(case):
    event("the order of a sum mattered", check(case))


@pytest.mark.parametrize(
    ("dtype", "constraints"),
    [(torch.bfloat16, []), (torch.float32, [gw.max_norm(2.0, dim=1)])],
    ids=["elementwise", "by unit"],
)
def test_every_large_shape(dtype, constraints):
    """The few random examples of a quick run may have none with a second chunk."""
    plain = {f"p{i}": Layout(range(len(shape))) for i, shape in enumerate(LARGE)}
    weights = {n: Weight(s, dtype, plain[n], plain[n]) for n, s in zip(plain, LARGE, strict=True)}
    recipe = [
        gw.clip_norm(1.0, per="tensor"),
        gw.sgd(0.5, momentum=0.5, weight_decay=0.1),
        *constraints,
    ]
    steps = [Step(plain, weight, 2, None) for weight in (3, 0, 1)]

    check(Case(weights, recipe, {"state_dtype": torch.int8} if not constraints else {}, steps))


def test_every_transform_can_be_drawn():
    built_in = {name for name in gw.__all__ if isinstance(getattr(gw, name), Definition)}
    drawn = {*catalogue.GRADIENTS, *catalogue.RULES, *catalogue.CONSTRAINTS, "fast_weights", "ema"}

    # Their decompositions magnify the last bits in which back ends differ.
    decomposing = {"soap", "shampoo", "galore", "view"}
    # The evaluator has dense gradients and a constant decay. These have references of their own.
    apart = {"lazy", "rowwise_adagrad", "power_ema"}
    assert built_in - decomposing - apart - catalogue.COMPOSING == drawn
