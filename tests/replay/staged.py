"""Configs of tensorpack and optax, which list stages for the gradient and then a rule."""

import re

import gradweld as gw
from tests.replay.config import Translation, Unsupported, adam_arguments, only


def tensorpack(config, record):
    stages = _Stages(config, record)
    lr = stages.rate(config("learning_rate"), config("lr_divisor", 1))
    match config("rule"):
        case "momentum":
            stages.recipe.append(_sgd(config, lr))
        case "adam":
            stages.recipe.append(gw.compat.tf_adam(lr, **adam_arguments(config)))
        case kind:
            raise Unsupported(f"rule {kind!r}")
    if clip := config.section("param_clip"):
        regex = re.compile(clip("regex", ".*"))
        stages.recipe += only(filter(regex.fullmatch, stages.live), gw.clamp, abs(clip("bound")))
    return stages.translation


def optax(config, record):
    stages = _Stages(config, record)
    schedule = config.section("schedule")
    lr = stages.rate(config("learning_rate")) if schedule is None else _warmup_cosine(schedule)
    stages.recipe += [
        _optax_rule(config, lr),
        only(config("no_decay", []), gw.override, weight_decay=0.0),
        only(config("no_trust_ratio", []), gw.override, trust_ratio=False),
    ]
    if ema := config.section("param_ema"):
        stages.recipe.append(gw.ema(ema("decay"), start="zero", debias=ema("debias", False)))
    return stages.translation


def _sgd(config, lr):
    momentum = config("momentum", 0)
    return gw.sgd(lr, momentum=momentum, nesterov=config("nesterov", False) and momentum != 0)


def _optax_rule(config, lr):
    kind = config("rule")
    if kind == "sgd":
        return _sgd(config, lr)
    shared = {"lr": lr, "weight_decay": config("weight_decay", 0)}
    match kind:
        case "adamw":
            return gw.adamw(**shared, **adam_arguments(config))
        case "lamb":
            return gw.lamb(**shared, **adam_arguments(config))
        case "lion":
            return gw.lion(**shared, betas=(config("beta1"), config("beta2")))
        case "lars":
            return gw.lars(
                **shared,
                momentum=config("momentum", 0),
                nesterov=config("nesterov", False),
                trust_coefficient=config("trust_coefficient"),
                eps=config("epsilon", 0),
            )
        case "schedule_free_adamw":
            if config("warmup_steps", 0):
                raise Unsupported("a warm-up: optax weighs each step by the rate of the next")
            power = config("weight_lr_power", 2.0)
            return gw.schedule_free_adamw(**shared, **adam_arguments(config), weight_lr_power=power)
    raise Unsupported(f"rule {kind!r}")


def _warmup_cosine(schedule):
    if schedule("kind") != "warmup_cosine":
        raise Unsupported(f"schedule {schedule('kind')!r}")
    return gw.schedules.warmup_cosine(
        schedule("peak_value"),
        warmup=schedule("warmup_steps", 0),
        total=schedule("decay_steps"),
        start=schedule("init_value", 0.0),
        end=schedule("end_value", 0.0),
    )


def _matches(regex, name):
    """As tensorpack matches: its end anchor reaches only the last branch of `a|b`."""
    return re.match(regex + "$", name) is not None


class _Stages:
    """The recipe for `stages`. `live` holds the tensors that no stage has removed so far."""

    def __init__(self, config, record):
        self.recipe, self.live, self._seen = [], list(record["params"]), set()
        self.translation = Translation(self.recipe)
        # Only the detection recipe has this key. Its gradients are summed over devices already.
        self._detection = config("devices", None) is not None
        for stage in map(config.adopt, config("stages", [])):
            self.recipe += self._entries(stage)
            self._seen.add(stage("op"))

    def rate(self, lr, divisor=1):
        if not isinstance(lr, list):
            return lr / divisor
        self.translation.rates = [value / divisor for value in lr]
        return self.translation.rates[0]

    def _entries(self, stage):
        chosen = [name for name in self.live if _matches(stage("regex", ".*"), name)]
        match op := stage("op"):
            case "scale":
                return self._scale(stage("rules"))
            case "clip_global_norm" | "clip_tensor_norm":
                per = "global" if op == "clip_global_norm" else "tensor"
                limit = stage("max_norm", None)
                if self._detection and limit == 0:
                    return []  # That recipe alone takes 0 for "off".
                return _limit(chosen, gw.compat.tf_clip_norm, limit, per=per)
            case "clip_value":
                bound = stage("bound", None)
                return _limit(chosen, gw.clip_value, bound and abs(bound))
            case "add_decay":
                return only(chosen, gw.l2, stage("coefficient"))
            case "adaptive_clip":
                return only(chosen, gw.adaptive_clip, stage("clipping"), stage("epsilon"), dim=-1)
            case "centralize":
                return [gw.centralize()]
            case "ema":
                return only(chosen, gw.gradient_ema, stage("decay"), stage("debias", False))
            case "drop":
                return self._remove(chosen)
            case "filter_none":
                return []
            case "accumulate":
                return [gw.accumulate(stage("count"), average=stage("mean", False))]
            case "skip_nonfinite" if "accumulate" not in self._seen:
                self.translation.options = {"max_skips": stage("max_consecutive")}
                return []
        raise Unsupported(f"op {op!r} at this place")

    def _scale(self, rules):
        entries, left = [], self.live
        for regex, factor in rules:
            chosen = [name for name in left if _matches(regex, name)]
            left = [name for name in left if name not in chosen]
            entries += only(chosen, gw.scale_grad, factor) if factor else self._remove(chosen)
        return entries

    def _remove(self, names):
        self.live = [name for name in self.live if name not in names]
        if "clip_global_norm" in self._seen or not self.live:
            # `freeze` would take them out of that earlier norm too, or leave the rule with nothing.
            return only(names, gw.override, lr_scale=0.0)
        return only(names, gw.freeze)


def _limit(names, make, limit, **options):
    if limit == 0:
        return only(names, gw.scale_grad, 0.0)  # The formula leaves nothing of the gradient.
    return [] if limit is None else only(names, make, limit, **options)
