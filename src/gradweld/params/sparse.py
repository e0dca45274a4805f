"""Choosing how kernels see a sparse gradient: as its listed rows, or as a dense tensor."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import torch

from gradweld.compiler.ir.node import Node
from gradweld.compiler.plan import idle_rows
from gradweld.params.groups import TransformValues
from gradweld.params.param import TrainedParam
from gradweld.params.traces import Traces


class RowProofs:
    """Remembers, which of the latest programs leave idle rows alone."""

    def __init__(self) -> None:
        self._traces: Traces | None = None
        self._known: dict[tuple[int, int, bytes], bool] = {}

    def rows_suffice(
        self,
        traces: Traces,
        param: TrainedParam,
        owners: Mapping[int, TransformValues],
        arguments: np.ndarray,
    ) -> bool:
        """`owners` has the transforms by position. A decay of 0 may decide the answer."""
        if traces is not self._traces:
            self._traces, self._known = traces, {}
        signs = np.sign(arguments)

        def sign_of(argument: Node) -> float:
            _, position, name, index = argument.attr
            return float(signs[owners[position].places[name, index]])

        if (key := (id(param.signature), param.group, signs.tobytes())) not in self._known:
            programs = traces.programs_of(param.signature)
            self._known[key] = all(idle_rows.stay(program, sign_of) for program in programs)
        return self._known[key]


def lists_rows(gradient: torch.Tensor, param: TrainedParam) -> bool:
    """Whether the gradient is sparse in whole rows, and the weight's rows can be copied."""
    weight, format = param.tensor, param.format
    if not (gradient.is_sparse and gradient.sparse_dim() == 1 < weight.ndim and weight.numel()):
        return False
    fits = (gradient.shape, gradient.device) == (weight.shape, weight.device)
    return fits and format is not None and not (format.is_distributed or format.is_complex)
