"""Messages go from a device that the process group has a back end for.

There is no GPU here, so the groups are stand-ins, and `meta` stands for the GPUs' type.
"""

from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Shard

from gradweld.interop import torch_private
from gradweld.interop.distributed.collectives import Ranks, Stages
from gradweld.interop.tensors import dtensor
from tests.distributed.worlds import on_ranks

CPU, GPU, OTHER_GPU = map(torch.device, ("cpu", "cuda:3", "cuda:5"))


def group(*kinds, bound=None):
    types = list(map(torch.device, kinds))
    return SimpleNamespace(
        size=lambda: 2, rank=lambda: 0, _device_types=types, bound_device_id=bound
    )


@pytest.mark.parametrize(
    ("ranks", "wanted"),
    [
        (lambda: Ranks([group("cuda")], GPU), GPU),
        (lambda: Ranks([group("cpu", "cuda")], GPU), GPU),
        (lambda: Ranks([group("cpu", "cuda")], CPU), CPU),
        (lambda: Ranks([group("cpu")], GPU), CPU),
        (lambda: Ranks([group("cpu", "mps")], torch.device("mps")), CPU),
        # Offloaded weights.
        (lambda: Ranks([group("cuda")], CPU), torch.device("cuda")),
        (lambda: Ranks([group("cuda", bound=OTHER_GPU)], CPU), OTHER_GPU),
        # Stages with and without parameters must choose alike.
        (lambda: Stages([group("cpu", "cuda")], GPU), CPU),
        (lambda: Stages([group("cuda")], GPU), GPU),
    ],
)
def test_a_message_from_the_host_goes_by_the_parameters_back_end(ranks, wanted):
    with (
        mock.patch.object(torch.Tensor, "to", return_value=torch.full((2,), 5.0)) as move,
        mock.patch.object(dist, "all_reduce") as all_reduce,
    ):
        result = ranks().reduce(np.ones(2))

    move.assert_called_once_with(wanted)
    assert all_reduce.call_args.args[0] is move.return_value
    assert result.tolist() == [5, 5]


def test_the_back_end_follows_a_model_that_moves():
    weight = torch.nn.Parameter(torch.ones(1))
    ranks = Ranks([group("cpu", "meta")], weight)

    torch.utils.swap_tensors(weight, torch.nn.Parameter(weight.to("meta")))

    assert ranks.device.type == "meta"


@pytest.mark.parametrize(("kinds", "index"), [(["cuda"], 3), (["cpu", "cuda"], None)])
def test_objects_go_from_the_parameters_gpu_and_not_from_the_current_one(kinds, index):
    with mock.patch.object(torch.accelerator, "device_index") as on_device:

        def all_gather_object(lists, own, _):
            on_device.return_value.__enter__.assert_called_once()
            lists[:] = own, ["theirs"]

        with mock.patch.object(dist, "all_gather_object", all_gather_object):
            assert Ranks([group(*kinds)], GPU).gather("ours") == ["ours", "theirs"]

    on_device.assert_called_once_with(index)


def offloaded(placement):
    """As under FSDP2's CPU offload: the shard is on the CPU, and its mesh is not."""
    mesh = DeviceMesh.from_group(dist.group.WORLD, "meta")
    shape = torch.Size([6 if placement.is_shard() else 3])
    return torch_private.dtensor_in_place(torch.ones(3), mesh, [placement], shape, (1,))


@on_ranks(2)
def test_the_state_of_an_offloaded_weight_stays_on_the_cpu():
    weight, part = offloaded(Shard(0)), torch.zeros(3)

    for state in dtensor.like(weight, part), dtensor.by_rows(weight.device_mesh, part, [6]):
        assert (state.shape, state.placements) == (weight.shape, weight.placements)
        assert dtensor.local(state).data_ptr() == part.data_ptr()


@on_ranks(2)
def test_offloaded_shards_are_sent_from_their_meshs_device():
    weight, sent = offloaded(Shard(0)), []

    def collective(tensor, **_):
        sent.append(tensor.device.type)
        return torch.ones(3)

    with mock.patch.multiple(DTensor, full_tensor=collective, redistribute=collective):
        dtensor.whole(weight)
        dtensor.part_for(weight, offloaded(Partial()), (slice(3),))

    assert sent == ["meta", "meta"]
