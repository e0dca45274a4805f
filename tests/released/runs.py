"""The runs behind the committed checkpoints. Add runs freely, but never edit one."""

from dataclasses import dataclass, field
from pathlib import Path

import torch

import gradweld as gw

FOLDER = Path(__file__).parent / "format-1"
FOLDER_2 = FOLDER.with_name("format-2")
# Steps before the checkpoint and after it.
BEFORE, AFTER = 5, 4


@gw.gradient(state=["mean"])
def smoothed(g, p, s, share=0.5):
    s.mean = gw.ops.lerp(s.mean, g, share)
    return s.mean


@gw.rule(state=["velocity"])
def heavy_ball(g, p, s, *, beta=0.8):
    s.velocity = beta * s.velocity + g / s.step
    return s.velocity


@gw.constraint(state=["slow"])
def tethered(p, s):
    s.slow = gw.ops.lerp(s.slow, p, 0.25)
    return gw.ops.lerp(p, s.slow, 0.125)


@dataclass
class Run:
    recipe: list
    dtype: torch.dtype = torch.float32
    options: dict = field(default_factory=dict)
    named: bool = True
    # Of the change in the weights. Another processor may round otherwise in the last bit, which
    # now and then tips a rounding to 16 or 8 bits.
    tolerance: float = 1e-5

    def build(self, weights, backend="auto"):
        parameters = {name: torch.nn.Parameter(w.clone()) for name, w in weights.items()}
        given = parameters if self.named else list(parameters.values())
        return parameters, gw.Optimizer(given, self.recipe, backend=backend, **self.options)

    def first_weights(self):
        shapes = {"weight": (3, 16), "bias": (4,), "gain": (4,)}
        return {name: _values(shape, len(name)).to(self.dtype) for name, shape in shapes.items()}

    def train(self, parameters, opt, steps):
        for step in steps:
            terms = (p * _values(p.shape, 7 * step + i) for i, p in enumerate(parameters.values()))
            loss = sum(term.sum() for term in terms)
            overflows = "loss_scale" in self.options and step == 2
            opt.backward(loss * torch.inf if overflows else loss, weight=2 ** (step % 3))
            opt.step()
            opt.zero_grad()


class OnSparse(Run):
    def train(self, parameters, opt, steps):
        for step in steps:
            loss = 0
            for i, p in enumerate(parameters.values()):
                rows = torch.tensor([step % 3, step % 2]).expand(*p.shape[1:], 2).movedim(-1, 0)
                taken = p.gather(0, rows, sparse_grad=True)
                loss = loss + (taken * _values(taken.shape, 7 * step + i)).sum()
            opt.backward(loss, weight=2 ** (step % 3))
            opt.step()
            opt.zero_grad()


class OnFactors(Run):
    def first_weights(self):
        return {
            "lora_A": _values((2, 16), 1).to(self.dtype),
            "lora_B": _values((5, 2), 2).to(self.dtype),
        }


def _values(shape, seed):
    """Distinct numbers that every dtype holds exactly, from no library's random generator."""
    index = torch.arange(torch.Size(shape).numel()).view(shape)
    return ((index * 37 + seed * 53 + index * seed) % 127 - 63.5) / 64


def narrow(dtype, **options):
    return Run([gw.adamw(lr=0.05)], dtype, options, tolerance=1e-2)


RUNS = {
    "sgd": Run([gw.sgd(lr=0.1, momentum=0.9, dampening=0.1)]),
    "adam": Run([gw.adam(lr=0.05, betas=(0.9, 0.5), weight_decay=0.1, amsgrad=True)]),
    "adamw": Run([gw.adamw(lr=0.05)]),
    "rmsprop": Run([gw.rmsprop(lr=0.01, momentum=0.5, centered=True)]),
    "adagrad": Run([gw.adagrad(lr=0.1, lr_decay=0.1, initial_accumulator_value=0.1)]),
    "adadelta": Run([gw.adadelta(eps=1e-2)]),
    "adamax": Run([gw.adamax(lr=0.05)]),
    "nadam": Run([gw.nadam(lr=0.05, weight_decay=0.1, momentum_decay=0.5)]),
    "radam": Run([gw.radam(lr=0.1, betas=(0.8, 0.9))]),
    "asgd": Run([gw.asgd(lr=0.1, lambd=0.1, t0=2)]),
    "rprop": Run([gw.rprop(lr=0.05)]),
    "sparse_adam": OnSparse([gw.accumulate(2), gw.sparse_adam(lr=0.05)]),
    "rowwise_adagrad": Run([gw.rowwise_adagrad(lr=0.1)]),
    "lazy": OnSparse([gw.sgd(lr=0.1, momentum=0.5), gw.lazy()]),
    "adafactor": Run([gw.adafactor(lr=0.1)]),
    # Its matrix products are in bf16.
    "muon": Run([gw.muon(lr=0.1), gw.sgd(lr=0.01)], tolerance=5e-2),
    "normuon": Run(
        [
            gw.view(columns=(3, 5)),
            gw.muon(lr=0.1, normuon=0.9, precision="float64"),
            gw.sgd(lr=0.01),
        ],
        torch.float64,
    ),
    "soap": Run([gw.soap(lr=0.05, start=3, every=2, on="*")], torch.float64),
    "shampoo": Run([gw.shampoo(lr=0.05, start=3, every=2, block=8, on="*")], torch.float64),
    "galore": Run([gw.galore(lr=0.1, rank=2, every=3, on="*")], torch.float64),
    "ademamix": Run([gw.ademamix(lr=0.05, beta3_warmup=7)]),
    "prodigy": Run([gw.prodigy(d0=0.05, d_coef=4.0)]),
    "gradient_ema": Run([gw.gradient_ema(0.8, debias=True), gw.sgd(lr=0.3)]),
    "torch_optimizer": Run([gw.torch_optimizer(torch.optim.Adamax, lr=0.05)]),
    "lion": Run([gw.lion(lr=0.05, weight_decay=0.1)]),
    "lamb": Run([gw.lamb(lr=0.1, weight_decay=0.1)]),
    "lars": Run([gw.lars(lr=1.0, trust_coefficient=0.05, weight_decay=0.01)]),
    "schedule_free_adamw": Run([gw.schedule_free_adamw(lr=lambda n: 0.02 * min(n + 1, 7))]),
    "fast_weights": Run([gw.fast_weights(lr=0.1, pairs={"gain": "bias"}, momentum=0.5, on="*")]),
    **{
        f"compat.{name}": Run([getattr(gw.compat, name)(lr=0.05, **values)])
        for name, values in {
            "graphcore_adamw": {},
            "graphcore_sgd": {},
            "neon_adagrad": {},
            "neon_adam": {},
            "neon_rmsprop": {},
            "neon_rmsprop_nesterov": {},
            "neon_sgd": {"momentum": 0.9},
            "neon_shift_adamax": {"epoch": 1},
            "tf_adam": {},
        }.items()
    },
    "accumulate": Run([gw.accumulate(3), gw.sgd(lr=0.5)]),
    "ema": Run([gw.sgd(lr=0.1), gw.ema(0.9, on="weight"), gw.ema(0.8, debias=True, on="bias")]),
    "named_averages": Run([gw.sgd(lr=0.1), gw.power_ema(0.2, name="a"), gw.ema(0.9, name="b")]),
    "rigl": Run([gw.sgd(lr=0.13, momentum=0.9), gw.sparse(0.5, every=3)]),
    "set": Run([gw.sgd(lr=0.13, momentum=0.9), gw.sparse(0.5, "set", every=3)]),
    "dynamic_scale": Run(
        [gw.sgd(lr=0.1)], options={"loss_scale": gw.DynamicScale(1024.0, growth_interval=3)}
    ),
    "groups_and_schedule": Run(
        [
            gw.freeze("gain"),
            gw.adamw(lr=gw.schedules.warmup_cosine(0.1, warmup=2, total=12)),
            gw.override(lr_scale=0.5, weight_decay=0.0, on=gw.vectors),
        ]
    ),
    "user_written": Run([smoothed(), smoothed(0.25), heavy_ball(lr=0.3), tethered()]),
    "unnamed": Run([gw.adamw(lr=0.05)], named=False),
    "fp64": Run([gw.adamw(lr=0.05)], torch.float64, tolerance=1e-10),
    "stochastic_bf16": narrow(torch.bfloat16),
    "exact_bf16": narrow(torch.bfloat16, rounding="exact"),
    "exact_fp16": narrow(torch.float16, rounding="exact"),
    "state_bf16": narrow(torch.float32, state_dtype=torch.bfloat16),
    "state_int8": narrow(torch.float32, state_dtype=torch.int8),
}


# Those of transforms that format 1 did not have.
RUNS_2 = {
    "updates": Run(
        [
            gw.clip_history(warmup=2),
            gw.adamw(lr=0.05),
            gw.cautious(),
            gw.hyperball(),
            gw.lookahead(3, momentum=0.5),
        ]
    ),
    "skip_spikes": Run([gw.skip_spikes(0.5, 6), gw.sgd(lr=0.1)]),
    "graft": Run([gw.graft(gw.sgd(momentum=0.9), gw.adamw(lr=0.05))]),
    "dion2": Run([gw.dion2(lr=0.1, fraction=0.5), gw.sgd(lr=0.01)], torch.float64),
    "whitened_muon": Run(
        [gw.muon(lr=0.1, whiten=0.25, slow_momentum=0.98), gw.sgd(lr=0.01)], torch.float64
    ),
    "whitened": Run(
        [gw.whitened(gw.adamw(lr=0.05), whiten_every=2), gw.sgd(lr=0.01)], torch.float64
    ),
    "kl_soap": Run([gw.soap(lr=0.05, start=3, every=2, kl=True, on="*")], torch.float64),
    "polora": OnFactors([gw.polora(lr=0.1)], torch.float64),
}


def outcome(parameters, opt):
    """What the steps after the checkpoint must come to."""
    found = {"weights": {name: p.detach().clone() for name, p in parameters.items()}}
    try:
        with opt.averaged():
            found["averaged"] = {name: p.detach().clone() for name, p in parameters.items()}
    except gw.RecipeError:
        pass
    report = opt.report
    return found | {"counts": [report.updates, report.skips, report.loss_scale]}
