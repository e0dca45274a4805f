"""What CHANGELOG.md says that a stored run does differently, applied to what was recorded."""

import copy

# The `init_scale` of each run with a dynamic loss scale.
FIRST_SCALES = {"dynamic_scale": 1024.0, "monitor": 2.0**16}


def state_dict(name, recorded):
    """A dynamic scale of format 1 resumes at no less than `init_scale`."""
    expected = without_origin(recorded)
    for progress in (group["gradweld"] for group in expected["param_groups"]):
        progress.update(format=2, loss_scale=max(progress["loss_scale"], FIRST_SCALES.get(name, 0)))
    return expected


def without_origin(saved):
    """Format 2 says more of what made it, in place of these."""
    saved = copy.deepcopy(saved)
    for record in (group["gradweld_rule"] for group in saved["param_groups"]):
        del record["int8"]
        record.pop("extra_steps", None)
    return saved


def counts(name, recorded, later):
    """The updates, the skips and the loss scale after the run has gone on."""
    old, new = (
        each["param_groups"][0]["gradweld"]["loss_scale"]
        for each in (recorded, state_dict(name, recorded))
    )
    return [*later["counts"][:2], later["counts"][2] * new / old]
