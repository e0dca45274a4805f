"""Finding the leaves that a backward pass will give a gradient."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction

from gradweld.interop import torch_private


def below(roots: Iterable[Tensor]) -> tuple[list[Tensor], list[Any]]:
    """The leaves of these tensors' graph, and the nodes whose backward function is in Python."""
    leaves, nodes, in_python = list[Tensor](), list[Any](), list[Any]()
    for root in roots:
        if root.grad_fn is not None:
            nodes.append(root.grad_fn)
        elif root.requires_grad:
            leaves.append(root)
    seen = {None, *nodes}
    for node in nodes:
        edges = node.next_functions
        for child, _ in edges:
            if child not in seen:
                seen.add(child)
                nodes.append(child)
        if isinstance(node, BackwardCFunction):
            in_python.append(node)
        elif not edges and hasattr(node, "variable"):
            leaves.append(node.variable)
    return leaves, in_python


class Hidden:
    """Finds the leaves of the passes that a node runs itself, as a reentrant checkpoint does."""

    def __init__(self, found: Callable[[list[Tensor]], None]) -> None:
        self._found = found
        self._wrapped: list[tuple[Any, Any]] = []

    def search(self, nodes: Iterable[Any]) -> None:
        for node in nodes:
            # torch's checkpoint and its imitations keep the forward function under this name.
            if callable(function := getattr(node, "run_function", None)):
                self._wrapped.append((node, function))
                node.run_function = self._reporting(function)
            else:
                modules = _modules_in(list(vars(node).values()))
                self._found([p for module in modules for p in module.parameters()])

    def restore(self) -> None:
        for node, function in reversed(self._wrapped):
            node.run_function = function
        self._wrapped = []

    def _reporting(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def recompute(*args: Any, **kwargs: Any) -> Any:
            outputs, flattened = function(*args, **kwargs), torch_private.pytree().tree_leaves
            if torch.is_grad_enabled():
                leaves, nodes = below(t for t in flattened(outputs) if isinstance(t, Tensor))
                # The inputs are leaves only here. Their gradients go on into the outer graph.
                inputs = set(map(id, flattened((args, kwargs))))
                self._found([leaf for leaf in leaves if id(leaf) not in inputs])
                self.search(nodes)
            return outputs

        return recompute


def _modules_in(thing: Any, depth: int = 4) -> list[nn.Module]:
    """Those that a function keeps for its backward pass: as they are, listed, or in a callable."""
    if isinstance(thing, nn.Module):
        return [thing]
    inside: Iterable[Any] = ()
    if isinstance(thing, list | tuple):
        inside = thing
    elif isinstance(thing, functools.partial):
        inside = thing.func, *thing.args, *thing.keywords.values()
    elif inspect.ismethod(thing):
        inside = [thing.__self__]
    elif inspect.isfunction(thing) and thing.__closure__:
        with suppress(ValueError):
            inside = [cell.cell_contents for cell in thing.__closure__]
    return [module for each in inside for module in _modules_in(each, depth - 1)] if depth else []
