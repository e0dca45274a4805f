"""The formula of each transform for one tensor, in eager torch. Nothing here imports gradweld.

A rule takes the gradient, the weight, the parameter's state and the count t of its updates from 1,
and returns the new weight. State that is not there yet is 0. The defaults are the documented ones.
"""

import math

import torch

_EPSILON = torch.finfo(torch.float64).eps


def _unit_sum(x, dim):
    """The sum over each index along `dim`. A vector is one unit."""
    if x.ndim < 2:
        return x.sum()
    return x.sum([d for d in range(x.ndim) if d != dim % x.ndim], keepdim=True)


def _unit_norm(x, dim):
    return _unit_sum(x * x, dim).sqrt()


def _centered(x, dim):
    return x - _unit_sum(x, dim) / _unit_sum(torch.ones_like(x), dim)


def _limited(x, limit, dim):
    norm = _unit_norm(x, dim)
    return torch.where(norm > limit, x / norm * limit, x)


def _rms(x):
    return x.square().mean().sqrt()


def _moved(s, key, x, kept):
    """Moves the running mean `key` towards x."""
    s[key] = kept * s[key] + (1 - kept) * x
    return s[key]


def _coupled(g, p, weight_decay, maximize):
    return (-g if maximize else g) + weight_decay * p


def norm_of(tensors):
    return math.sqrt(sum(tensor.square().sum().item() for tensor in tensors))


def clip_norm(gradients, max_norm, per="global"):
    """Unlike the others, this takes and returns all its gradients, by name."""
    whole, clipped = norm_of(gradients.values()), {}
    for name, g in gradients.items():
        norm = whole if per == "global" else norm_of([g])
        clipped[name] = g * min(1, max_norm / (norm + 1e-6))
    return clipped


def adaptive_clip(g, p, ratio, eps=1e-3, dim=0):
    return _limited(g, ratio * _unit_norm(p, dim).clamp(min=eps), dim)


def sgd(
    g, p, s, t, lr=1e-3, momentum=0, dampening=0, weight_decay=0, nesterov=False, maximize=False
):
    g = _coupled(g, p, weight_decay, maximize)
    if momentum:
        s["b"] = g if t == 1 else momentum * s["b"] + (1 - dampening) * g
        g = g + momentum * s["b"] if nesterov else s["b"]
    return p - lr * g


def _adam_direction(g, s, t, betas, eps, amsgrad=False):
    m, v = _moved(s, "m", g, betas[0]), _moved(s, "v", g * g, betas[1])
    if amsgrad:
        v = s["largest v"] = v.clamp(min=s["largest v"])
    return m / (1 - betas[0] ** t) / ((v / (1 - betas[1] ** t)).sqrt() + eps)


def adam(
    g,
    p,
    s,
    t,
    lr=1e-3,
    betas=(0.9, 0.999),
    eps=1e-8,
    weight_decay=0,
    amsgrad=False,
    maximize=False,
    decoupled_weight_decay=False,
):
    inside, outside = (0, weight_decay) if decoupled_weight_decay else (weight_decay, 0)
    direction = _adam_direction(_coupled(g, p, inside, maximize), s, t, betas, eps, amsgrad)
    return p - lr * (direction + outside * p)


def adamw(g, p, s, t, weight_decay=1e-2, **others):
    return adam(g, p, s, t, weight_decay=weight_decay, decoupled_weight_decay=True, **others)


def rmsprop(
    g,
    p,
    s,
    t,
    lr=1e-2,
    alpha=0.99,
    eps=1e-8,
    weight_decay=0,
    momentum=0,
    centered=False,
    maximize=False,
):
    g = _coupled(g, p, weight_decay, maximize)
    v = _moved(s, "v", g * g, alpha)
    if centered:
        v = (v - _moved(s, "m", g, alpha) ** 2).clamp(min=0)
    s["b"] = momentum * s["b"] + g / (v.sqrt() + eps)
    return p - lr * s["b"]


def adagrad(
    g,
    p,
    s,
    t,
    lr=1e-2,
    lr_decay=0,
    weight_decay=0,
    initial_accumulator_value=0,
    eps=1e-10,
    maximize=False,
):
    g = _coupled(g, p, weight_decay, maximize)
    s["sum"] = s.get("sum", initial_accumulator_value) + g * g
    return p - lr / (1 + (t - 1) * lr_decay) * g / (s["sum"].sqrt() + eps)


def adadelta(g, p, s, t, lr=1.0, rho=0.9, eps=1e-6, weight_decay=0, maximize=False):
    g = _coupled(g, p, weight_decay, maximize)
    delta = g * (s["u"] + eps) ** 0.5 / (_moved(s, "v", g * g, rho) + eps).sqrt()
    _moved(s, "u", delta * delta, rho)
    return p - lr * delta


def adamax(g, p, s, t, lr=2e-3, betas=(0.9, 0.999), eps=1e-8, weight_decay=0, maximize=False):
    g = _coupled(g, p, weight_decay, maximize)
    s["u"] = (g.abs() + eps).clamp(min=betas[1] * s["u"])
    return p - lr / (1 - betas[0] ** t) * _moved(s, "m", g, betas[0]) / s["u"]


def nadam(
    g,
    p,
    s,
    t,
    lr=2e-3,
    betas=(0.9, 0.999),
    eps=1e-8,
    weight_decay=0,
    momentum_decay=4e-3,
    decoupled_weight_decay=False,
    maximize=False,
):
    inside, outside = (0, weight_decay) if decoupled_weight_decay else (weight_decay, 0)
    g = _coupled(g, p, inside, maximize)
    m, v = _moved(s, "m", g, betas[0]), _moved(s, "v", g * g, betas[1]) / (1 - betas[1] ** t)
    now, coming = (betas[0] * (1 - 0.5 * 0.96 ** (n * momentum_decay)) for n in (t, t + 1))
    s["product"] = product = s.get("product", 1) * now
    blend = coming * m / (1 - product * coming) + (1 - now) * g / (1 - product)
    return p - lr * (blend / (v.sqrt() + eps) + outside * p)


def radam(
    g,
    p,
    s,
    t,
    lr=1e-3,
    betas=(0.9, 0.999),
    eps=1e-8,
    weight_decay=0,
    decoupled_weight_decay=False,
    maximize=False,
):
    inside, outside = (0, weight_decay) if decoupled_weight_decay else (weight_decay, 0)
    g, beta = _coupled(g, p, inside, maximize), betas[1]
    m, v = _moved(s, "m", g, betas[0]) / (1 - betas[0] ** t), _moved(s, "v", g * g, beta)
    limit = 2 / (1 - beta) - 1
    rho = limit - 2 * t * beta**t / (1 - beta**t)
    if rho > 5:
        r = math.sqrt((rho - 4) * (rho - 2) * limit / ((limit - 4) * (limit - 2) * rho))
        m = m * r * math.sqrt(1 - beta**t) / (v.sqrt() + eps)
    return p - lr * (m + outside * p)


def asgd(g, p, s, t, lr=1e-2, lambd=1e-4, alpha=0.75, t0=1e6, weight_decay=0, maximize=False):
    """Without the mean, which no step reads."""
    eta, s["eta"] = s.get("eta", lr), lr * (1 + lambd * lr * t) ** -alpha
    return p * (1 - lambd * eta) - eta * _coupled(g, p, weight_decay, maximize)


def rprop(g, p, s, t, lr=1e-2, etas=(0.5, 1.2), step_sizes=(1e-6, 50), maximize=False):
    g = -g if maximize else g
    same, flipped = g * s["last"] > 0, g * s["last"] < 0
    size = s.get("size", torch.full_like(g, lr))
    s["size"] = (
        (size * etas[1]).where(same, (size * etas[0]).where(flipped, size)).clamp(*step_sizes)
    )
    s["last"] = g.where(~flipped, 0)
    return p - s["last"].sign() * s["size"]


def adafactor(
    g, p, s, t, lr=1e-2, beta2_decay=-0.8, eps=(None, 1e-3), d=1.0, weight_decay=0, maximize=False
):
    tiny, kept = _EPSILON if eps[0] is None else eps[0], 1 - t**beta2_decay
    if g.ndim < 2:
        v = _moved(s, "v", g * g, kept)
    else:
        rows = _moved(s, "rows", (g * g).mean(-1, keepdim=True), kept)
        columns = _moved(s, "columns", (g * g).mean(-2, keepdim=True), kept)
        v = rows * columns / rows.mean(-2, keepdim=True).clamp(min=tiny)
    u = (-g if maximize else g) / v.clamp(min=tiny * tiny).sqrt()
    size = _rms(p).clamp(min=eps[1]) * min(lr, t**-0.5)
    return p - lr * weight_decay * p - size * u / (_rms(u) / d).clamp(min=1)


def lion(g, p, s, t, lr=1e-4, betas=(0.9, 0.99), weight_decay=0):
    direction = (betas[0] * s["m"] + (1 - betas[0]) * g).sign()
    _moved(s, "m", g, betas[1])
    return p - lr * (direction + weight_decay * p)


def lamb(g, p, s, t, lr=1e-3, betas=(0.9, 0.999), eps=1e-6, weight_decay=0, trust_ratio=True):
    u = _adam_direction(g, s, t, betas, eps) + weight_decay * p
    if trust_ratio and p.any() and u.any():
        u = u * norm_of([p]) / norm_of([u])
    return p - lr * u


def lars(
    g,
    p,
    s,
    t,
    lr,
    momentum=0.9,
    weight_decay=0,
    trust_coefficient=1e-3,
    eps=0,
    nesterov=False,
    trust_ratio=True,
):
    u = g + weight_decay * p
    if trust_ratio and p.any() and u.any():
        u = u * trust_coefficient * norm_of([p]) / (norm_of([u]) + eps)
    s["b"] = momentum * s["b"] + lr * u
    return p - (lr * u + momentum * s["b"] if nesterov else s["b"])


def schedule_free_adamw(
    g, y, s, t, lr=2.5e-3, betas=(0.9, 0.999), eps=1e-8, weight_decay=0, weight_lr_power=2.0
):
    # Until the first rate above 0, the three sequences are one.
    s["z"], s["beta"] = s["z"] if s["mass"] else y, betas[0]
    x = schedule_free_mean(y, s)
    v = _moved(s, "v", g * g, betas[1]) / (1 - betas[1] ** t)
    s["z"] = s["z"] - lr * (g / (v.sqrt() + eps) + weight_decay * y)
    s["peak"] = max(s["peak"], lr)
    s["mass"] += s["peak"] ** weight_lr_power
    share = s["peak"] ** weight_lr_power / s["mass"] if s["mass"] else 0
    return (1 - betas[0]) * s["z"] + betas[0] * ((1 - share) * x + share * s["z"])


def schedule_free_mean(y, s):
    """The paper's x. It is solved for and not kept, since a constraint on y moves it too."""
    return (y - (1 - s["beta"]) * s["z"]) / s["beta"] if s["mass"] else y


def muon(
    g,
    p,
    s,
    t,
    lr=1e-3,
    weight_decay=0.1,
    momentum=0.95,
    nesterov=True,
    ns_coefficients=(3.4445, -4.7750, 2.0315),
    eps=1e-7,
    ns_steps=5,
    adjust_lr_fn=None,
    stacked=None,
):
    if not g.numel():
        return p
    m = _moved(s, "m", g, momentum)
    u = (1 - momentum) * g + momentum * m if nesterov else m
    stack = g.ndim > 2 and (g.ndim == 3 if stacked is None else stacked)
    u = u.reshape(-1, *g.shape[-2:]) if stack else u.reshape(len(g), -1)
    rows, columns = u.shape[-2:]

    x = u / u.norm(dim=(-2, -1), keepdim=True).clamp(min=eps)
    a, b, c = ns_coefficients
    for _ in range(ns_steps):
        gram = x @ x.mT
        x = a * x + (b * gram + c * gram @ gram) @ x
    direction = x.reshape(g.shape)

    like_adamw = adjust_lr_fn == "match_rms_adamw"
    gain = 0.2 * max(rows, columns) ** 0.5 if like_adamw else max(1, rows / columns) ** 0.5
    return p - lr * (gain * direction + weight_decay * p)


def ademamix(
    g,
    p,
    s,
    t,
    lr=1e-3,
    weight_decay=0,
    betas=(0.9, 0.999, 0.9999),
    alpha=2.0,
    eps=1e-8,
    alpha_warmup=0,
):
    fast = _moved(s, "m", g, betas[0]) / (1 - betas[0] ** t)
    second = _moved(s, "v", g * g, betas[1]) / (1 - betas[1] ** t)
    slow = _moved(s, "slow", g, betas[2]) * alpha * min(t / (alpha_warmup or 1), 1)
    return p - lr * ((fast + slow) / (second.sqrt() + eps) + weight_decay * p)


def fast_weights(g, p, s, t, lr, slow=None, momentum=0, weight_decay=0, decay=0.95):
    """`slow` is given for the fast one of a pair."""
    s["u"] = momentum * s["u"] - lr * (g + weight_decay * (p if slow is None else slow))
    return (p if slow is None else decay * p) + s["u"]


def standardize(p, dim=0):
    centered = _centered(p, dim)
    norm = _unit_norm(centered, dim)
    return torch.where(norm > 0, centered / norm, 0)


def next_mask(mask, p, g, update, method="rigl", every=100, drop=0.3, until=None, block=1):
    """The mask after the update of this number, counted from 1. Ties go to the first block."""
    if method == "static" or update % every or update >= (until or math.inf) or not mask.numel():
        return mask
    assert method == "rigl", "random growth has no formula"

    def blocks(x):
        rows = len(x) if block > 1 else 1
        return x.reshape(rows // block, block, -1, block)

    active, sizes, scores = (
        blocks(x.double().abs()).sum((1, 3)).flatten().tolist() for x in (mask, p, g)
    )
    on = sorted((i for i, a in enumerate(active) if a), key=lambda i: sizes[i])
    off = sorted((i for i, a in enumerate(active) if not a), key=lambda i: -scores[i])
    fade = (1 + math.cos(math.pi * (update / until))) / 2 if until else 1
    count = min(math.ceil(fade * math.ceil(drop * len(on))), len(off))
    new = torch.zeros_like(blocks(mask)[:, :1, :, :1], memory_format=torch.contiguous_format)
    new.view(-1)[on[count:] + off[:count]] = True
    return new.expand_as(blocks(mask)).reshape(mask.shape)


def ema(before, p, s, decay, start=None, debias=None):
    debias = start is None if debias is None else debias
    if "ema" not in s and start != "zero" and not debias:
        s["ema"] = before
    _moved(s, "ema", p, decay)
    # The share of the average that the updated weights have.
    s["ema share"] = _moved(s, "ema share", 1, decay) if debias else 1


GRADIENTS = {
    "scale_grad": lambda g, p, factor: factor * g,
    "clip_value": lambda g, p, bound: g.clamp(-bound, bound),
    "adaptive_clip": adaptive_clip,
    "centralize": lambda g, p, dim=0: _centered(g, dim),
    "l2": lambda g, p, coefficient: g + coefficient * p,
    "monitor": lambda g, p: g,
}
RULES = {
    rule.__name__: rule
    for rule in (
        *(
            sgd,
            adam,
            adamw,
            rmsprop,
            adagrad,
            adadelta,
            adamax,
            nadam,
            radam,
            asgd,
            rprop,
            adafactor,
        ),
        *(lion, lamb, lars, schedule_free_adamw, muon, ademamix, fast_weights),
    )
}
CONSTRAINTS = {
    "clamp": lambda p, bound: p.clamp(-bound, bound),
    "max_norm": lambda p, limit, dim=0: _limited(p, limit, dim),
    "standardize": standardize,
}
# Without `on=`, these take the tensors of two or more dimensions.
FOR_MATRICES = {"centralize", "muon", "max_norm", "standardize", "sparse"}
WITHOUT_DECAY = {"rprop", "sparse_adam"}
# State that has no element for each weight, so that a mask leaves it alone.
FACTORS = {"rows", "columns"}
