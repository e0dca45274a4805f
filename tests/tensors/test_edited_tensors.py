"""Weights, gradients and state are edited after the kernels' tables were built.

Each edit gets `a`, a square matrix, `b`, its like, and the optimizer, just before a step.
"""

import tempfile
import warnings

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor

import gradweld as gw
from tests.models import (
    assert_identical,
    assert_same_change,
    flat,
    make_parameters,
    set_gradients,
    snapshot,
    through_disk,
    unchanged,
)


class Tagged(torch.Tensor):
    pass


def read_only(tensor):
    """A copy in a file that is mapped for reading."""
    with tempfile.NamedTemporaryFile() as file, warnings.catch_warnings(action="ignore"):
        tensor.detach().numpy().tofile(file)
        file.flush()
        return torch.from_numpy(np.memmap(file.name, np.float64, "r")).view(tensor.shape)


def symbolic_zeros(tensor):
    return torch._efficientzerotensor(tensor.shape, dtype=tensor.dtype)


def made_in_inference(tensor):
    with torch.inference_mode():
        return tensor.clone()


def without_memory(tensor):
    copy = tensor.detach().clone()
    copy.untyped_storage().resize_(0)
    return copy


def in_a_freed_buffer(tensor):
    """Its address is its offset, and so not 0."""
    view = tensor.new_zeros(2, *tensor.shape)[1]
    view.untyped_storage().resize_(0)
    return view


def expanded(tensor):
    return tensor.detach()[:1].clone().expand_as(tensor)


def weight(change):
    return lambda a, b, opt: setattr(a, "data", change(a.data))


def gradient(change):
    return lambda a, b, opt: setattr(a, "grad", change(a.grad))


def state(change, key="exp_avg"):
    return lambda a, b, opt: opt.state[a].update({key: change(opt.state[a][key])})


def all_state(change):
    return lambda a, b, opt: [change(v) for each in opt.state.values() for v in each.values()]


def swap(a, b, opt):
    other = nn.Parameter(a.detach() * 2)
    other.grad = a.grad
    torch.utils.swap_tensors(a, other)


def place(index, change):
    return lambda a, b, opt: opt.param_groups[0]["params"].__setitem__(index, change(a))


def warmed_up(build):
    parameters = make_parameters([(20, 20), (20, 20), (7,)])
    opt = build(list(parameters.items()))
    for seed in range(2):
        set_gradients(parameters, seed)
        opt.step()
    set_gradients(parameters, 2)
    return list(parameters.values()), opt


def ours(backend):
    return warmed_up(lambda named: gw.Optimizer(named, [gw.adamw(lr=0.1)], backend=backend))


def go_on(parameters, opt, edit):
    with torch.no_grad():
        edit(*parameters[:2], opt)
    opt.step()
    set_gradients(parameters, 3)
    opt.step()


FOLLOWED = {
    "weight set_": lambda a, b, opt: a.set_(a * 2),
    "weight t_": lambda a, b, opt: a.t_(),
    "weight's storage grown": lambda a, b, opt: a.untyped_storage().resize_(10**6),
    "weight shared": lambda a, b, opt: a.share_memory_(),
    "weight negated": weight(torch._neg_view),
    "weight swapped": swap,
    "weight frozen with its gradient": lambda a, b, opt: a.requires_grad_(False),
    "gradient expanded": gradient(expanded),
    "gradient symbolic zeros": gradient(symbolic_zeros),
    "gradient negated and strided": gradient(lambda g: torch.complex(g, g).conj().imag),
    "gradient negated": gradient(torch._neg_view),
    "gradient read-only": gradient(read_only),
    "gradient from inference mode": gradient(made_in_inference),
    "gradient of a subclass": gradient(lambda g: g.as_subclass(Tagged)),
    "gradient shared by two": lambda a, b, opt: setattr(b, "grad", a.grad),
    "state t_": lambda a, b, opt: opt.state[a]["exp_avg"].t_(),
    "state set_": lambda a, b, opt: opt.state[a]["exp_avg"].set_(torch.ones_like(a)),
    "state negated": state(torch._neg_view),
    "state of a subclass": state(lambda m: m.clone().as_subclass(Tagged)),
    "state deleted": lambda a, b, opt: opt.state.pop(a),
    "all state shared": all_state(torch.Tensor.share_memory_),
    "all state given new data": all_state(lambda v: setattr(v, "data", v * 2)),
    "the counts alone given new data": all_state(
        lambda v: v.ndim or setattr(v, "data", torch.full_like(v, 50))
    ),
}
# torch fails on these, so the reference gets a plain tensor of the same values.
CONVERTED = {
    "gradient sparse": (gradient, torch.Tensor.to_sparse, torch.clone),
    "state expanded": (state, expanded, lambda m: expanded(m).clone()),
    "state symbolic zeros": (state, symbolic_zeros, torch.zeros_like),
    "state read-only": (state, read_only, torch.clone),
    "state from inference mode": (state, made_in_inference, torch.clone),
    "state of another dtype": (state, torch.Tensor.float, lambda m: m.float().double()),
}
EDITS = {name: (edit, edit) for name, edit in FOLLOWED.items()} | {
    name: (kind(odd), kind(plain)) for name, (kind, odd, plain) in CONVERTED.items()
}


@pytest.mark.parametrize("case", EDITS)
def test_the_result_is_torchs(case, backend):
    parameters, opt = ours(backend)
    reference, reference_opt = warmed_up(lambda named: torch.optim.AdamW(named, lr=0.1))
    start = flat(reference)

    go_on(parameters, opt, EDITS[case][0])
    go_on(reference, reference_opt, EDITS[case][1])

    assert_same_change(parameters, reference, start)
    saved, expected = (o.state_dict()["state"] for o in (opt, reference_opt))
    torch.testing.assert_close(saved, expected, rtol=1e-10, atol=1e-12, check_dtype=False)


NO_MEMORY, SHARED, UNFIT = "has no memory", "shares memory", "of p0 is not a plain, dense tensor"
REFUSED = {
    "weight freed": (lambda a, b, opt: a.untyped_storage().resize_(0), f"p0 {NO_MEMORY}"),
    "weight shrunk": (lambda a, b, opt: a.untyped_storage().resize_(16), f"p0 {NO_MEMORY}"),
    "weight emptied": (lambda a, b, opt: a.set_(), "p0 has shape"),
    "weight read-only": (weight(read_only), "p0 lies in read-only memory"),
    "weight expanded": (weight(expanded), f"p0 {SHARED} with itself"),
    "weight tied late": (lambda a, b, opt: setattr(a, "data", b.data), f"p0 {SHARED} with p1"),
    "weight complex": (weight(torch.Tensor.cdouble), "p0 is complex"),
    "weight of 8 bits": (weight(lambda w: w.to(torch.float8_e4m3fn)), "p0 has dtype"),
    "gradient freed": (gradient(without_memory), f"gradient of p0 {NO_MEMORY}"),
    "gradient shrunk": (lambda a, b, opt: a.grad.untyped_storage().resize_(16), NO_MEMORY),
    "gradient in a freed buffer": (gradient(in_a_freed_buffer), f"gradient of p0 {NO_MEMORY}"),
    "gradient resized": (lambda a, b, opt: a.grad.resize_(3), r"p0 .* gradient is \(3,\)"),
    "gradient of integers": (
        lambda a, b, opt: setattr(a.grad, "data", a.grad.long()),
        "gradient of p0 has dtype",
    ),
    "gradient wrapped": (gradient(lambda g: TwoTensor(g, g.clone())), "p0 is a TwoTensor"),
    "gradient functional": (gradient(torch._to_functional_tensor), f"p0 {NO_MEMORY}"),
    "state resized": (lambda a, b, opt: opt.state[a]["exp_avg"].resize_(3), "p0 has shape"),
    "state freed": (state(lambda m: without_memory(m.float())), UNFIT),
    "state None": (state(lambda m: None), UNFIT),
    "state an array": (state(torch.Tensor.numpy), UNFIT),
    "state on the meta device": (state(lambda m: m.to("meta")), UNFIT),
    "state sparse": (state(torch.Tensor.to_sparse), UNFIT),
    "state complex": (state(torch.Tensor.cdouble), UNFIT),
    "state wrapped": (state(lambda m: TwoTensor(m, m.clone())), UNFIT),
    "state that is the weight": (lambda a, b, opt: opt.state[a].update(exp_avg=a.data), SHARED),
    "state shared by two": (lambda a, b, opt: opt.state.update({a: opt.state[b]}), SHARED),
    "state no dict": (lambda a, b, opt: opt.state.update({a: None}), "state of p0"),
    "count negative": (state(lambda n: torch.tensor(-1.0), "step"), "step of p0"),
    "count NaN": (state(lambda n: torch.tensor(torch.nan), "step"), "step of p0"),
    "group removed": (lambda a, b, opt: opt.param_groups.pop(), "add_param_group"),
    "group reordered": (
        lambda a, b, opt: opt.param_groups[0]["params"].__setitem__(slice(2), [b, a]),
        "p1 has taken the place of p0",
    ),
    "group with one twice": (place(1, lambda a: a), "p0 has taken the place of p1"),
    "group with a name": (place(1, lambda a: "p1"), "p1 was replaced"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_it_is_refused_before_any_write(case, backend):
    edit, message = REFUSED[case]
    parameters, opt = ours(backend)
    others = snapshot(parameters[1:], opt) | {"lr": None}
    with torch.no_grad():
        edit(*parameters[:2], opt)

    # Twice, as a refusal must leave nothing behind that a second try takes as checked.
    for _ in range(2):
        with pytest.raises(gw.RecipeError, match=message):
            opt.step()

    assert_identical(snapshot(parameters[1:], opt) | {"lr": None}, others)


@pytest.mark.parametrize("alias", [lambda p, opt: p.data, lambda p, opt: opt.state[p]["exp_avg"]])
def test_a_gradient_that_the_step_would_overwrite_is_refused(alias, backend):
    a, b = (parameters := make_parameters([(5,), (5,)])).values()
    opt = gw.Optimizer(parameters, [gw.adamw()], backend=backend)
    a.grad, b.grad = torch.ones_like(a), alias(a, opt)

    with unchanged(parameters, opt), pytest.raises(gw.RecipeError, match=f"p1 {SHARED} .*p0"):
        opt.step()


def test_the_negated_gradient_that_autograd_gives_keeps_its_sign(backend, dtype):
    real, imaginary = (nn.Parameter(torch.zeros((), dtype=dtype)) for _ in range(2))
    opt = gw.Optimizer([real, imaginary], [gw.sgd(lr=1.0)], backend=backend)

    opt.backward(real + 2 * imaginary, weight=4)
    opt.step()
    opt.zero_grad()
    opt.backward((torch.complex(real, imaginary).conj() * (1 + 2j)).real, weight=4)
    opt.step()

    assert (real.item(), imaginary.item()) == (-2, -4)


@pytest.mark.parametrize("make", [read_only, without_memory])
def test_the_constructor_does_not_mask_a_weight_that_it_cannot_write(make):
    p = nn.Parameter(make(torch.ones(4, 4, dtype=torch.float64)))

    with pytest.raises(gw.RecipeError, match=r"weight .*memory"):
        gw.Optimizer({"weight": p}, [gw.sgd(), gw.sparse(0.5)])


def test_weights_mapped_copy_on_write_are_trained_and_their_file_is_not(backend, tmp_path):
    torch.save({"weight": torch.ones(5000)}, tmp_path / "model.pt")
    p = nn.Parameter(torch.load(tmp_path / "model.pt", mmap=True)["weight"])
    p.grad = torch.full_like(p, 0.25)

    gw.Optimizer([p], [gw.sgd(lr=1.0)], backend=backend).step()

    assert p.unique().tolist() == [0.75]
    assert torch.load(tmp_path / "model.pt")["weight"].unique().tolist() == [1]


def test_a_lazy_clone_of_a_weight_keeps_its_values(backend):
    parameters, opt = ours(backend)
    lazy, before = torch._lazy_clone(parameters[0].detach()), parameters[0].detach().clone()

    opt.step()

    assert lazy.equal(before)
    assert not parameters[0].equal(before)


@pytest.mark.parametrize("in_backward", [False, True])
def test_the_symbolic_zero_that_autograd_gives_is_a_gradient_of_zero(in_backward, backend, dtype):
    p = nn.Parameter(torch.ones(5, dtype=dtype))
    recipe = [gw.sgd(lr=1.0, weight_decay=0.25)]
    opt = gw.Optimizer([p], recipe, update_in_backward=in_backward, backend=backend)

    opt.backward(p.sgn().sum())
    opt.step()

    assert p.tolist() == [0.75] * 5


def test_a_checkpoint_repairs_state_that_was_cleared():
    parameters, opt = ours("auto")
    saved = through_disk(opt.state_dict())
    before = snapshot(parameters, opt)
    opt.state.clear()

    opt.load_state_dict(saved)

    assert_identical(snapshot(parameters, opt), before)
