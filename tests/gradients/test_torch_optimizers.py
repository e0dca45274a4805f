"""torch's own optimizers, on the gradients of a weighted window."""

import copy
import pickle

import pytest
import torch
from torch import nn

import gradweld as gw
from tests.gradients.parts import RATE, Parts, error, layers, rows, sgd
from tests.models import assert_same_change, flat


class Lookahead(torch.optim.Optimizer):
    """A wrapper that is an optimizer of its own. It goes half of each step's way."""

    def __init__(self, inner):
        super().__init__(inner.param_groups[0]["params"], {})
        self.inner, self.param_groups = inner, inner.param_groups

    @torch.no_grad()
    def step(self):
        slow = {p: p.clone() for p in self.param_groups[0]["params"]}
        self.inner.step()
        for p, before in slow.items():
            p.lerp_(before, 0.5)


class Plain(torch.optim.Optimizer):
    """Unlike torch's own, it compiles to a single graph."""

    def __init__(self, tensors):
        super().__init__(tensors, {})

    @torch.no_grad()
    def step(self, model=None):
        for p in self.param_groups[0]["params"]:
            p.sub_(p.grad, alpha=RATE)
        return model


@pytest.mark.parametrize("inner", ["gradweld", "torch"])
def test_wrappers_around_both(inner):
    parts = Parts(inner, loss_scale=1024)
    wrappers = Lookahead(Lookahead(parts.first)), Lookahead(Lookahead(parts.second))
    twin = Lookahead(Lookahead(sgd("torch", parts.twin)))
    for seed in range(3):
        parts.backward(rows(seed), [3, 5])
        error(parts.twin, rows(seed)).backward()
        for opt in *wrappers, twin:
            opt.step()
            opt.zero_grad()
        assert parts.first.report.weight == 8

    parts.assert_like_twin()


def test_one_may_share_a_parameter_with_the_open_window():
    parts = Parts(None)
    shared = sgd("torch", parts.model)
    parts.backward(rows(0), [3, 5])
    shared.step()
    parts.assert_stepped_on(rows(0))


@pytest.mark.parametrize("by_name", [False, True])
def test_each_pass_of_an_lbfgs_closure_gets_the_true_gradient(by_name):
    parts = Parts(None, loss_scale=1024)
    opts = [torch.optim.LBFGS(m[1].parameters(), max_iter=4) for m in (parts.model, parts.twin)]

    def closure():
        parts.model.zero_grad()
        parts.backward(rows(0), [3, 5])
        return error(parts.model, rows(0))

    def twins_closure():
        opts[1].zero_grad()
        loss = error(parts.twin, rows(0))
        loss.backward()
        return loss

    opts[0].step(closure=closure) if by_name else opts[0].step(closure)
    opts[1].step(twins_closure)

    parts.assert_like_twin(1)


def test_torchs_muon_beside_gradwelds_adamw():
    models = [layers(0).float() for _ in range(2)]
    for model, ours in zip(models, (True, False), strict=True):
        vectors, matrices = ([p for p in model.parameters() if p.ndim == n] for n in (1, 2))
        adamw = (gw.optim if ours else torch.optim).AdamW(vectors)
        muon = torch.optim.Muon(matrices, lr=RATE)
        # Muon hides a constant factor, but not one that changes.
        for seed, weight in enumerate([2, 64, 4]):
            loss = error(model, rows(seed).float())
            adamw.backward(loss, weight) if ours else loss.backward()
            adamw.step()
            muon.step()
            model.zero_grad()

    assert_same_change(*models, flat(layers(0).float()))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_gets_it_too(duplicate):
    parts = Parts("torch")
    parts.backward(rows(0))
    parts.step()
    parts.decoder, parts.second = duplicate((parts.decoder, parts.second))
    parts.model[1] = parts.decoder
    parts.backward(rows(1))
    parts.step()

    parts.assert_stepped_on(rows(0), rows(1))


def test_sparse_gradients_that_share_their_values_are_divided_once():
    tables = nn.ModuleList(nn.Embedding(4, 2, sparse=True) for _ in range(2))
    head, start = nn.Parameter(torch.ones(2)), flat(tables)
    first, second = gw.optim.SGD([head]), torch.optim.SGD(tables.parameters(), lr=1)
    first.backward((sum(table(torch.arange(4)) for table in tables) * head).sum(), weight=8)
    second.step()

    torch.testing.assert_close(flat(tables), start - 1, rtol=0, atol=1e-6)


@pytest.mark.lengthy
@pytest.mark.parametrize("whole_step", [False, True])
def test_a_compiled_step_gets_the_true_gradient(whole_step):
    torch.compiler.reset()
    parts = Parts("torch", loss_scale=1024)
    step = torch.compile(
        (lambda: parts.second.step()) if whole_step else parts.second.step, backend="eager"
    )
    model = torch.compile(parts.model, backend="aot_eager", dynamic=True)
    # It is first compiled while no weighted pass has reached it.
    error(parts.model, rows(0)).backward()
    step()
    parts.model.zero_grad()
    for seed in 1, 2:
        for data in rows(seed).split([3, 5]):
            parts.first.backward(error(model, data), weight=len(data))
        parts.first.step()
        step()
        parts.model.zero_grad()

    parts.step_twin(error(parts.twin, rows(0)), only=parts.twin[1])
    parts.assert_stepped_on(rows(1), rows(2))


@pytest.mark.lengthy
def test_an_unrelated_one_still_compiles_to_one_graph_once():
    torch.compiler.reset()
    parts, graphs = Parts(None), []
    opt = Plain(parts.decoder.parameters())
    step = torch.compile(
        lambda: opt.step(), fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph
    )
    for seed in range(3):
        parts.first.backward(error(parts.encoder, rows(seed)), weight=8)
        error(parts.decoder, rows(seed)).backward()
        parts.first.step()
        step()
        parts.model.zero_grad()
        parts.step_twin(sum(error(part, rows(seed)) for part in parts.twin))

    assert len(graphs) == 1
    parts.assert_like_twin()
