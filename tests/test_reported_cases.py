"""Cases from public bug reports that no feature's own tests have in just this form."""

import json
import struct

import pytest
import torch
from torch import nn

import gradweld as gw
from tests.models import assert_same_change, flat, make_net, set_gradients, twins
from tests.programs import launches


@pytest.mark.parametrize("on", [gw.vectors, nn.RMSNorm], ids=["by shape", "by class"])
def test_norm_layers_with_unusual_names_get_no_decay(on):
    model = nn.ModuleDict({f"gamma{n}": nn.RMSNorm(4) for n in range(9)})
    model["norm_like_name"] = nn.Linear(4, 4, bias=False)
    before = flat(model)
    opt = gw.Optimizer(model, [gw.adamw(weight_decay=0.1), gw.override(weight_decay=0.0, on=on)])
    for p in model.parameters():
        p.grad = torch.zeros_like(p)

    opt.step()

    assert (flat(model) != before).tolist() == [False] * 36 + [True] * 16


def mapped_at_odd_addresses(weights, path):
    """Through a safetensors file whose header has no padding, as its first writers left it."""
    header, data = {}, b""
    for name, tensor in weights.items():
        ends = [len(data), len(data) + tensor.nbytes]
        header[name] = {"dtype": "F32", "shape": list(tensor.shape), "data_offsets": ends}
        data += tensor.numpy().tobytes()
    text = json.dumps(header).encode()
    text += b" " * (1 - len(text) % 2)
    path.write_bytes(struct.pack("<Q", len(text)) + text + data)
    file = torch.UntypedStorage.from_file(str(path), shared=False, nbytes=path.stat().st_size)
    places = {name: [8 + len(text) + n for n in h["data_offsets"]] for name, h in header.items()}
    return {
        name: torch.empty(0).set_(file[slice(*places[name])]).view(tensor.shape)
        for name, tensor in weights.items()
    }


def test_weights_mapped_from_safetensors_at_odd_addresses_train_on_the_fast_path(tmp_path):
    model, reference = twins(torch.float32)
    start = flat(model)
    aligned = gw.Optimizer(model, [gw.adamw(lr=0.01)]).explain()
    mapped = mapped_at_odd_addresses(model.state_dict(), tmp_path / "model.safetensors")
    model.load_state_dict(mapped, assign=True)
    opt, torchs = (
        gw.Optimizer(model, [gw.adamw(lr=0.01)]),
        torch.optim.AdamW(reference.parameters(), 0.01),
    )

    for seed in range(3):
        for each, each_opt in [(model, opt), (reference, torchs)]:
            set_gradients(each, seed)
            each_opt.step()

    assert all(p.data_ptr() % 2 for p in model.parameters())
    assert opt.explain() == aligned
    assert_same_change(model, reference, start)


@pytest.mark.parametrize(
    ("clip", "nonfinite"), [([], "skip"), ([gw.clip_norm(1.0)], "ignore")], ids=["guard", "clip"]
)
def test_the_gradient_norm_costs_no_pass_beside_the_guards_or_the_clips(clip, nonfinite):
    model = make_net()
    opt = gw.Optimizer(model, [clip, gw.adamw()], nonfinite=nonfinite, backend="llvm")
    set_gradients(model, 0)
    norm = flat(p.grad for p in model.parameters()).norm().item()

    opt.step()
    opt.zero_grad()

    assert opt.report.grad_norm == pytest.approx(norm, rel=1e-12)
    assert launches(opt) == 2
