"""Worlds of real processes, on gloo over loopback, that stay up between tests."""

import datetime
import faulthandler
import functools
import importlib
import inspect
import multiprocessing
import os
import socket
import tempfile
import time
import traceback
import warnings
from contextlib import nullcontext
from multiprocessing.connection import wait

import pytest
import torch
import torch.distributed as dist

from tests import host_route

TIMEOUT = 60
# Once a rank has failed, the others are most likely waiting for it.
GRACE = 1

# Keeps all tests that need a world in one of pytest-xdist's workers.
shares_worlds = pytest.mark.xdist_group("distributed")

# The ranks are forked from a server that has paid for these imports once.
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(
    ["gradweld", "pytest", "torch._dynamo"]
    + [f"torch.distributed.{part}" for part in ("checkpoint", "fsdp", "pipelining", "tensor")]
)


def on_ranks(size, spoils=False):
    """Makes the body of a test run on every rank of a world. Its arguments must pickle.

    `size` is a number, or a function of the arguments. With `spoils`, the test closes or replaces
    the process group, so the next one gets new processes.
    """

    def decorate(body):
        @functools.wraps(body)
        def test(worlds, **arguments):
            world = worlds[size(**arguments) if callable(size) else size]
            world.run(body, **arguments)
            if spoils:
                world.stop()

        own = inspect.signature(body).parameters.values()
        fixture = inspect.Parameter("worlds", inspect.Parameter.POSITIONAL_OR_KEYWORD)
        test.__signature__ = inspect.Signature([fixture, *own])
        return shares_worlds(test)

    return decorate


def slow(*values):
    """A case that is left to `make test-slow`, since every step of a world takes a while."""
    return pytest.param(*values, marks=pytest.mark.slow)


def loopback():
    return next(name for _, name in socket.if_nameindex() if name.startswith("lo"))


class World:
    def __init__(self, size):
        self.size = size
        self._processes = {}

    def run(self, function, *args, **kwargs):
        """Calls a module's function on every rank. A failure or a hang ends the processes."""
        if not self._processes:
            self._start()
        try:
            for pipe in self._processes:
                pipe.send(
                    (function.__module__, function.__name__, args, kwargs, host_route.setting)
                )
            problems = self._collect()
        except BaseException:
            self.stop()
            raise
        if problems:
            self.stop()
            pytest.fail("\n".join(problems), pytrace=False)

    def stop(self):
        if self._processes:
            for pipe, process in self._processes.items():
                process.kill()
                process.join()
                pipe.close()
            self._processes = {}
            self._folder.cleanup()

    def _start(self):
        self._folder = tempfile.TemporaryDirectory()
        for rank in range(self.size):
            ours, theirs = _context.Pipe()
            arguments = rank, self.size, self._folder.name, theirs
            process = _context.Process(target=_serve, args=arguments, name=f"rank {rank}")
            process.start()
            theirs.close()
            self._processes[ours] = process

    def _collect(self):
        waiting, problems, deadline = dict(self._processes), [], time.monotonic() + TIMEOUT
        while waiting and (ready := wait(list(waiting), max(deadline - time.monotonic(), 0))):
            for pipe in ready:
                name = waiting.pop(pipe).name
                try:
                    problem = pipe.recv()
                except (EOFError, ConnectionError):
                    problem = "it died"
                if problem:
                    problems.append(f"{name}: {problem}")
                    deadline = min(deadline, time.monotonic() + GRACE)
        return problems + [f"{process.name}: it did not finish" for process in waiting.values()]


def join_world(rank, size, folder):
    dist.init_process_group(
        "gloo",
        store=dist.FileStore(os.path.join(folder, "store"), size),
        rank=rank,
        world_size=size,
        timeout=datetime.timedelta(seconds=2 * TIMEOUT),
    )


def _serve(rank, size, folder, pipe):
    os.environ["GLOO_SOCKET_IFNAME"] = loopback()
    torch.set_num_threads(1)
    join_world(rank, size, folder)
    while True:
        try:
            module, name, args, kwargs, route = pipe.recv()
        except EOFError:
            return
        # Shows where a rank hangs, just before it is ended.
        faulthandler.dump_traceback_later(TIMEOUT - 2)
        try:
            function = inspect.unwrap(getattr(importlib.import_module(module), name))
            torch.manual_seed(0)
            with warnings.catch_warnings(), host_route.enabled(**route) if route else nullcontext():
                warnings.filterwarnings("error", module="gradweld|tests")
                function(*args, **kwargs)
            problem = None
        except BaseException:
            problem = traceback.format_exc()
        faulthandler.cancel_dump_traceback_later()
        pipe.send(problem)
