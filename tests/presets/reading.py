"""What a recipe does with each parameter, and what a case expects of it."""

from fnmatch import fnmatchcase

import gradweld as gw
from gradweld.recipe.parameters import collect
from gradweld.recipe.resolve import Recipe
from gradweld.recipe.selectors import everything


def found_roles(model, recipe):
    """By name. A role of Muon's is ("hidden", rows, transposed) or "adapter"."""
    resolved = Recipe(recipe)
    assignment = resolved.assign(collect(model))
    resolved.judge(assignment.coverage)
    roles = {}
    for group in assignment.groups:
        rule = recipe[group.rule]
        for member in group.members:
            views = [recipe[i].arguments for i in member.chain if recipe[i].definition is gw.view]
            layout = (views[-1]["rows"], views[-1]["transposed"]) if views else (1, False)
            if rule.definition is not gw.muon:
                # Vectors are left to the last rule, and embeddings go by their size.
                is_table = any(recipe[i].definition is gw.relative for i in member.chain)
                role = "rest" if is_table or rule.on == everything else "outer"
            else:
                role = (
                    "adapter" if group.values["adjust_lr_fn"] == "unscaled" else ("hidden", *layout)
                )
            assert not views or role[0] == "hidden"
            roles[member.parameter.name] = role
    return roles


def expected_roles(case, model):
    """Of a model without wrappers. Each matrix must be listed once, and each glob be used."""
    listed = {name: ("hidden", *layout) for name, layout in case.views.items()}
    for names, role in [
        (case.hidden, ("hidden", 1, False)),
        (case.adapters, "adapter"),
        (case.outer, "outer"),
        (case.tables, "rest"),
    ]:
        listed |= dict.fromkeys(names.split(), role)
    roles, used = {}, set()
    for name, tensor in model.named_parameters():
        if tensor.ndim < 2:
            roles[name] = "rest"
            continue
        globs = [glob for glob in listed if fnmatchcase(f".{name}", f"*.{glob}")]
        assert len(globs) == 1, f"{name} is listed as {globs}"
        roles[name] = listed[globs[0]]
        used.update(globs)
    assert used == listed.keys()
    return roles
