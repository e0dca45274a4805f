"""`verify` on a model that is spread over several accelerators, for which these are stand-ins."""

from types import SimpleNamespace

import torch

from gradweld.tools.verification import generators, verdict


def test_the_generator_of_each_device_is_watched_and_put_back(monkeypatch):
    first, second = torch.device("cuda:2"), torch.device("xpu:1")
    states = {first: torch.tensor(1), second: torch.tensor(2)}
    module = SimpleNamespace(
        get_rng_state=states.get, set_rng_state=lambda state, device: states.update({device: state})
    )
    monkeypatch.setattr(torch, "get_device_module", lambda _: module)
    tensors = [SimpleNamespace(device=d) for d in (first, torch.device("cpu"), second, first)]

    with generators.kept(tensors):
        states[second] = torch.tensor(7)
        assert generators.states(generators.devices(tensors))[1:] == [1, 7]

    assert states == {first: 1, second: 2}


def test_batches_travel_on_the_cpu_and_are_joined_where_this_ranks_are(monkeypatch):
    own, sent = {"x": torch.ones(2, 3, device="meta"), "y": torch.ones(2)}, []
    monkeypatch.setattr(torch.Tensor, "cpu", lambda tensor: torch.ones(tensor.shape))
    group = SimpleNamespace(size=2, gather=lambda batches: sent.extend(batches) or [batches] * 2)

    whole = verdict._whole(SimpleNamespace(group=group, replicas=2), [own])

    assert [tensor.device.type for tensor in sent[0].values()] == ["cpu", "cpu"]
    assert [(t.device.type, len(t)) for t in whole.values()] == [("meta", 4), ("cpu", 4)]
