"""Configs of neon and its forks."""

import gradweld as gw
from tests.replay.config import (
    Translation,
    Unsupported,
    adam_arguments,
    by_update,
    only,
    plain_rate,
)


def translate(config, record):
    epochs = config("epochs", [0])
    rules, constraints = _optimizer(config, list(record["params"]), epochs)
    return Translation(
        [gw.scale_grad(1 / config("batch_size")), rules, constraints],
        ignored=("fast/b_visible",) if config("rule") == "fast_weights" else (),
    )


def _optimizer(config, names, epochs):
    """The entries up to the rule, and the constraints, which a recipe wants after all rules."""
    kind = config("rule")
    if kind == "multi":
        return _multi(config, names, epochs)
    if kind in ("max_norm", "clip_after"):
        rules, constraints = _optimizer(config.section("inner"), names, epochs)
        after = (
            _max_norm(config, names) if kind == "max_norm" else _clamp(config("bound", 0), names)
        )
        return rules, [constraints, after]
    if kind == "fast_weights":
        return _fast_weights(config, names, _rate(config, epochs)), []
    make, arguments = _rule(config, epochs)
    bound = config("param_clip", 0)
    if kind == "momentum" and not arguments["momentum"]:
        bound = 0  # neon forgets the limit in its branch for plain SGD.
    return only(names, make, **arguments), _clamp(bound, names)


def _rule(config, epochs):
    kind = config("rule")
    if kind == "adadelta":
        return gw.adadelta, {"lr": 1.0, "rho": config("decay"), "eps": config("epsilon")}
    shared = {
        "lr": _rate(config, epochs),
        "clip_norm": config("clip_norm", 0),
        "clip_value": abs(config("clip_value", 0)),
    }
    match kind:
        case "momentum" | "nesterov_lookahead":
            momentum = config("momentum", 0)
            nesterov = config("nesterov", False) or (kind != "momentum" and momentum != 0)
            own = {"momentum": momentum, "nesterov": nesterov}
            return gw.compat.neon_sgd, shared | own | {"weight_decay": config("weight_decay", 0)}
        case "rmsprop" | "rmsprop_nesterov":
            shared |= {"alpha": config("decay"), "eps": config("epsilon")}
            if kind == "rmsprop":
                return gw.compat.neon_rmsprop, shared
            return gw.compat.neon_rmsprop_nesterov, shared | {"momentum": config("momentum", 0)}
        case "adagrad":
            return gw.compat.neon_adagrad, shared | {"eps": config("epsilon")}
        case "adam":
            return gw.compat.neon_adam, shared | adam_arguments(config)
    raise Unsupported(f"rule {kind!r}")


def _multi(config, names, epochs):
    mapping, classes = config("mapping"), config("layer_classes")
    labels = {n: mapping.get(n, mapping.get(classes[n], mapping["default"])) for n in names}
    parts = [
        _optimizer(config.adopt(inner), [n for n in names if labels[n] == label], epochs)
        for label, inner in config("optimizers").items()
    ]
    return [rules for rules, _ in parts], [constraints for _, constraints in parts]


def _clamp(bound, names):
    return only(names, gw.clamp, abs(bound)) if bound else []


def _max_norm(config, names):
    weights = [name for name in names if name.endswith("/W")]
    kernels = [name for name in weights if name.startswith("conv")]
    limits = [
        (kernels, config("max_kernel_norm", None), 1),
        ([name for name in weights if name not in kernels], config("max_row_norm", None), 0),
    ]
    return [only(on, gw.max_norm, limit, dim) for on, limit, dim in limits if limit is not None]


def _fast_weights(config, names, lr):
    slow = [name for name in names if not name.startswith("fast/")]
    decays, bound = config("weight_decay", 0), abs(config("clip_value", 0))
    decays = decays if isinstance(decays, list) else [decays] * len(slow)
    pairs = {f"fast/{name}": name for name in slow}
    return [
        only(names, gw.clip_value, bound) if bound else [],
        gw.fast_weights(lr=lr, pairs=pairs, momentum=config("momentum", 0)),
        [
            only(pair, gw.override, weight_decay=decay)
            for pair, decay in zip(pairs.items(), decays, strict=True)
        ],
    ]


def _rate(config, epochs):
    lr, schedule = plain_rate(config), config.section("schedule")
    if schedule is None:
        return lr
    schedule("class", None)  # The classes of one kind compute the same.
    match schedule("kind"):
        case "milestones":
            of_epoch = gw.schedules.milestones(lr, schedule("at"), schedule("factor"))
        case "every":
            of_epoch = gw.schedules.step(lr, schedule("interval"), schedule("factor"))
        case "shift":
            of_epoch = gw.schedules.step(
                lr, schedule("interval"), 2.0 ** -schedule("shift_size", 1)
            )
        case "inverse_time":
            of_epoch = gw.schedules.inverse_time(lr, schedule("decay"))
        case "polynomial":
            of_epoch = gw.schedules.polynomial(lr, schedule("total_epochs"), schedule("power"))
        case "values":
            at, values = zip(
                *sorted(zip(schedule("at"), schedule("values"), strict=True)), strict=True
            )
            # neon takes a value of 0 for "not yet", and misses an epoch that it is not called in.
            of_epoch = gw.schedules.piecewise([lr, *(value or lr for value in values)], at)
            epochs = _last_visited(epochs, at)
        case kind:
            raise Unsupported(f"schedule {kind!r}")
    return by_update([of_epoch(epoch) for epoch in epochs])


def _last_visited(epochs, listed):
    visited = [-1]
    for epoch in epochs:
        visited.append(epoch if epoch in listed else visited[-1])
    return visited[1:]
