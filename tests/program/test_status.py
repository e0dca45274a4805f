"""A device judges the ranks' first message as the host does."""

import math
import random
from types import SimpleNamespace

import numpy as np
import torch

import gradweld as gw
from gradweld.runtime.consensus import MessageSize, RankStatus
from gradweld.runtime.execute import eager
from gradweld.runtime.program.commands import StatusInputs, StatusRow
from gradweld.runtime.program.status import DeviceStatus
from gradweld.runtime.program.values import Values
from gradweld.runtime.scaling import GradientScale
from gradweld.runtime.sequences import Sequences

RANKS, WIDTH = 3, len(StatusRow._fields)
CHECKSUMS = [0.0, 1.00001, 1.01, math.inf, math.nan]


def random_rows(draw):
    """Ranks that are alike, but for a few entries."""
    declared, arrived, needs_weight, was_local = (draw.random() < 0.6 for _ in range(4))
    flags = declared, arrived, True, needs_weight, draw.random() < 0.1, False
    usual = StatusRow(0, *flags, 0, 77, 1.0, was_local, 0)
    rows = [usual] * RANKS
    for _ in range(draw.randrange(3)):
        name = draw.choice(["declared", "scaled", "needs_weight", "fault", "match", "checksum"])
        value = draw.choice(CHECKSUMS if name == "checksum" else [0, 1])
        rank = draw.randrange(RANKS)
        rows[rank] = rows[rank]._replace(**{name: value})
    return [row._replace(weight=row.declared * draw.choice([0, 0, 3, 12])) for row in rows]


def on_the_host(rows, scale):
    status = RankStatus(SimpleNamespace(), MessageSize(0), [], Sequences())
    status.scale = scale
    try:
        status.hear_group(np.array(rows, float))
        return scale.factors(RANKS)
    except gw.RecipeError:
        return None


def test_the_verdict_and_the_factors_are_the_hosts():
    values, draw, refused = Values(), random.Random(0), 0
    step, message = values.new(3), values.new(RANKS * WIDTH)
    status = DeviceStatus(values, RANKS, step)
    status.hear(message)
    values.emit()
    numbers = values.initial()
    ops = [eager.op(op, torch.from_numpy(numbers)) for op in values.commands[0].ops]

    for _ in range(200):
        rows = random_rows(draw)

        def scale(arrived=rows[0].arrived):
            return GradientScale(None, 96.0, 1 / 96, True, False, arrived)

        numbers[message.range] = np.ravel(rows)
        numbers[status.inputs.range] = rows[0] + StatusInputs(0, RANKS, scale().factor, False)
        for op in ops:
            op()

        wanted = on_the_host(rows, scale())
        refused += wanted is None
        assert numbers[status.agreed.start] == (wanted is not None), rows
        late = on_the_host(numbers[status.heard].reshape(2, WIDTH), scale())
        assert (late is None) == (wanted is None)
        if wanted is not None:
            np.testing.assert_array_equal(numbers[step.range], wanted)

    assert 40 < refused < 160
