"""Checking a step's gradients, and giving them the form that kernels read."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from gradweld.interop.tensors import sparse
from gradweld.interop.tensors.pairs import read_as_pairs
from gradweld.params.memory import Gradients
from gradweld.params.param import TrainedParam
from gradweld.params.rows import ListedRows
from gradweld.params.sparse import RowProofs, lists_rows
from gradweld.params.state import StateStore


class Binder:
    def __init__(self, store: StateStore, on_new_format: Callable[[], None]) -> None:
        """`on_new_format` is called when a gradient needs other programs than the last did."""
        self._table, self._store = store.table, store
        self._on_new_format = on_new_format
        self._proofs = RowProofs()

    def bind(self, gradients: Gradients, first: int = 0, whole: bool = False) -> Gradients:
        """Checks the gradients of the parameters from number `first` on, after `check_tensors`.

        Returns the gradients as kernels read them, and stores their pointers in `store.tensors`.
        With `whole`, a sparse gradient is not reduced to its listed rows.
        """
        if self._table.has_complex:
            gradients = list(map(read_as_pairs, gradients))
        stop, tensors = (
            first + len(gradients),
            self._store.tensors or self._store.conform(needed=()),
        )
        if not tensors.gradients.compare(gradients, first, first, stop):
            return gradients
        numbers = (first + np.flatnonzero(tensors.gradients.changed[first:stop])).tolist()
        # If a check below raises, the next step must check these gradients again.
        tensors.gradients.forget(numbers)
        changed = [self._table.params[n] for n in numbers]
        if unready := [param for param in changed if param.format is None]:
            self._store.conform(unready)
            return self.bind(gradients, first, whole)
        gradients, replaced = list(gradients), []
        for n in numbers:
            given = gradients[n - first]
            gradients[n - first] = self._without_gaps(self._table.params[n], given, whole)
            replaced += [n] * (gradients[n - first] is not given)
        if tensors.admit(gradients, first, numbers):
            self._on_new_format()
        # Otherwise a dense gradient in the next step would pass as already checked.
        tensors.gradients.forget(replaced)
        self._store.publish(changed)
        return gradients

    def _without_gaps(self, param: TrainedParam, gradient: Any, whole: bool) -> torch.Tensor:
        """A sparse gradient as its listed rows if they suffice, and marked if its rule asks."""
        marks = not self._table.recipe.needs_sparse.isdisjoint(param.chain)
        param.had_sparse_gradient = gradient.layout is not torch.strided
        # In a tuple, one parameter's update reads the whole weight of another.
        if lists_rows(gradient, param) and not (whole or param.members):
            group = self._table.groups[param.group]
            owners = self._table.others | {group.position: group}
            if self._proofs.rows_suffice(self._store.traces, param, owners, self._table.arguments):
                param.rows = param.rows or ListedRows()
                return param.rows.take(gradient, marks)
        found = sparse.marked(gradient, param.name) if marks else gradient
        param.rows = None
        return found
