"""The demo's rival: torch's fused AdamW, with a clip and a schedule, tuned for the demo's run.

The numbers are the best that `python -m benchmarks.race tune demo --rival adamw` found.
"""

from collections.abc import Callable

import torch
from byte_model import ByteModel

TUNED_STEPS = 200
LR, HEAD_LR, EMBEDDING_LR = 0.0033, 0.0047, 0.1
BETAS, DECAY = (0.7, 0.99), 0.0
# Shares of all steps, and of those after the warm-up.
WARMUP, COOLDOWN = 0.7, 0.75


def tuned_adamw(model: ByteModel, steps: int) -> Callable[[], None]:
    hidden = [p for p in model.blocks.parameters() if p.ndim == 2]
    head = model.head[-1].weight
    rest = [p for p in model.parameters() if p not in {head, *hidden}]
    groups = [
        {"params": hidden, "lr": LR, "weight_decay": DECAY},
        {"params": [head], "lr": HEAD_LR},
        {"params": rest, "lr": EMBEDDING_LR},
    ]
    opt = torch.optim.AdamW(groups, betas=BETAS, weight_decay=0.0, fused=True)
    rising = round(WARMUP * steps)
    falling = max(COOLDOWN * (steps - rising), 1)
    scheduler = torch.optim.lr_scheduler.LambdaLR(
        opt, lambda step: min((step + 1) / (rising + 1), 1, (steps - step) / falling)
    )

    def update() -> None:
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        opt.step()
        opt.zero_grad()
        scheduler.step()

    return update
