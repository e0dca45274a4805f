"""Every way in which a run gets from one optimizer to another."""

import copy
import tempfile

import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)

from tests.models import through_disk

PLAIN = {"memory": lambda saved: saved, "copy": copy.deepcopy, "file": through_disk}
# "own dict" gives `dcp.load` the new optimizer's `state_dict()`. "whole" uses no files.
DISTRIBUTED = "nested", "flat", "own dict", "whole"
WAYS = *PLAIN, *DISTRIBUTED


def carry(way, source, target, damage=lambda saved: None, strict=True):
    """Each of the two is (model, optimizer). `damage` edits what is saved."""
    if way in PLAIN:
        saved = PLAIN[way](source[1].state_dict())
        damage(saved)
        target[1].load_state_dict(saved, strict)
        return
    options = StateDictOptions(
        flatten_optimizer_state_dict=way == "flat", full_state_dict=way == "whole", strict=strict
    )

    def read(model, opt):
        if way == "own dict":
            return opt.state_dict()
        return get_optimizer_state_dict(model, opt, options=options)

    with source[1].register_state_dict_post_hook(lambda _, saved: damage(saved)):
        saved = read(*source)
    if way == "whole":
        loaded = through_disk(saved)
    else:
        with tempfile.TemporaryDirectory() as folder:
            dcp.save(saved, checkpoint_id=folder, no_dist=True)
            dcp.load(loaded := read(*target), checkpoint_id=folder, no_dist=True)
    if way == "own dict":
        target[1].load_state_dict(loaded, strict)
    else:
        set_optimizer_state_dict(*target, loaded, options=options)
