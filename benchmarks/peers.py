"""torch's Muon at its best on this machine."""

from unittest import mock

import torch

from gradweld.compiler.products import has_native_bf16


class MuonInFp32(torch.optim.Muon):
    """torch's Muon without its conversion to bf16."""

    def step(self) -> None:
        with mock.patch.object(torch.Tensor, "bfloat16", torch.Tensor.clone):
            super().step()


def fastest_muon(device: str) -> type[torch.optim.Muon]:
    """Where a CPU emulates bf16, the stock class would lose any comparison on that alone."""
    return MuonInFp32 if device == "cpu" and not has_native_bf16() else torch.optim.Muon
