"""The native check of tensors sees what the one in Python sees."""

import re

import pytest
import torch

from gradweld.params import watch as watches
from gradweld.params.watch import TESTED_TORCH, NativeWatch, Watch, passes_probe
from tests.processes import ROOT

EDITS = {
    "type": lambda t: setattr(t, "data", t.data.view(torch.int32)),
    "shape": lambda t: t.resize_(2, 4),
    "dimensions": lambda t: t.unsqueeze_(0),
    "more dimensions than ever": lambda t: t.resize_(1, 1, 1, 1, 1, 1, 4, 4),
    "strides": lambda t: t.t_(),
    "freed storage": lambda t: t.untyped_storage().resize_(0),
    "shrunk storage": lambda t: t.untyped_storage().resize_(8),
}


@pytest.fixture(params=[Watch, NativeWatch])
def watching(request):
    def start(may_move):
        tensors = [torch.ones(4, 4), None, torch.ones(4, 4)]
        watch = request.param(3, 2, may_move)
        assert watch.compare(tensors, 0, 0, 3) == 2
        assert watch.compare(tensors, 0, 0, 3) == 0
        return watch, tensors

    return start


def test_this_torch_admits_the_native_check():
    assert passes_probe()


@pytest.mark.parametrize(
    ("version", "kind"),
    [("2.13.0+cpu", NativeWatch), ("2.11.1", NativeWatch), ("2.12.0", Watch), ("2.130.0", Watch)],
)
def test_only_a_tested_torch_gets_the_native_check(version, kind, monkeypatch):
    monkeypatch.setattr(torch, "__version__", version)
    monkeypatch.setattr(watches, "native_works", watches.native_works.__wrapped__)

    assert type(watches.watch(1, 1, may_move=False)) is kind


@pytest.mark.parametrize("pins", ["constraints.txt", "constraints-oldest.txt"])
def test_the_pinned_versions_of_torch_count_as_tested(pins):
    assert re.search(r"(?m)^torch==(\d+\.\d+)", (ROOT / pins).read_text())[1] in TESTED_TORCH


@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("may_move", [False, True])
def test_an_edit_in_place_is_seen(watching, edit, may_move):
    watch, tensors = watching(may_move)

    EDITS[edit](tensors[2])

    assert watch.compare(tensors, 0, 0, 3) == 1
    assert watch.changed.tolist() == [0, 0, 1]


@pytest.mark.parametrize("may_move", [False, True])
def test_new_memory_is_followed_and_is_a_change_only_where_it_must_stay(watching, may_move):
    watch, tensors = watching(may_move)
    old = tensors[0].data

    tensors[0].data = old.clone()

    assert watch.compare(tensors, 0, 0, 3) == (not may_move)
    assert watch.pointers[0] == tensors[0].data_ptr() != old.data_ptr()
    assert (watch.present.tolist(), watch.found) == ([1, 0, 1], 2)
