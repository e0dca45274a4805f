"""Fine-tunes distilgpt2 twice: through gradweld's Trainer, and through the stock one with AdamW.

Both runs freeze the embeddings and the lower half of the blocks, exempt vectors from decay, clip,
and share the schedule, the batches and the dropout. Only gradweld's keeps an average of the
weights. The model is downloaded from the Hugging Face Hub on first use.
"""

import argparse
import copy
import tempfile
from collections.abc import Sequence
from pathlib import Path
from statistics import median
from time import perf_counter
from typing import Any

import corpus
import torch
import transformers
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedModel

import gradweld as gw
from gradweld.integrations.transformers import Trainer

PEAK_LR, WEIGHT_DECAY, MAX_NORM, EMA_DECAY = 3e-4, 0.1, 1.0, 0.9
PASSAGE_BYTES, BATCH, MICRO_BATCHES = 200, 4, 2

Passages = Sequence[torch.Tensor]


class Clock(transformers.TrainerCallback):
    """Times each step, and its update: from the last backward pass to the new weights."""

    def __init__(self) -> None:
        self.steps: list[float] = []
        self.updates: list[float] = []
        self.began = self.backward_ended = 0.0

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self.began = perf_counter()

    def on_optimizer_step(self, *_: Any, **__: Any) -> None:
        self.updates.append(perf_counter() - self.backward_ended)

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.steps.append(perf_counter() - self.began)


def collate(passages: Passages) -> dict[str, torch.Tensor]:
    labels = pad_sequence(list(passages), batch_first=True, padding_value=corpus.IGNORED)
    return {"input_ids": labels.clamp(min=0), "attention_mask": labels >= 0, "labels": labels}


def train(
    kind: type[transformers.Trainer],
    model: PreTrainedModel,
    passages: Passages,
    opt: gw.Optimizer | None = None,
    **arguments: Any,
) -> Clock:
    clock = Clock()

    # Trainer has no event between the backward pass and its clip.
    class Timed(kind):
        def training_step(self, *args: Any, **kwargs: Any) -> torch.Tensor:
            loss = super().training_step(*args, **kwargs)
            clock.backward_ended = perf_counter()
            return loss

    with tempfile.TemporaryDirectory() as folder:
        args = transformers.TrainingArguments(
            folder,
            per_device_train_batch_size=BATCH,
            gradient_accumulation_steps=MICRO_BATCHES,
            save_strategy="no",
            use_cpu=True,
            **arguments,
        )
        Timed(model, args, collate, passages, optimizers=(opt, None), callbacks=[clock]).train()
    return clock


def lower_layers(model: PreTrainedModel) -> list[str]:
    blocks = [f"transformer.h.{number}" for number in range(model.config.n_layer // 2)]
    return ["transformer.wte", "transformer.wpe", *blocks]


def with_stock_trainer(model: PreTrainedModel, passages: Passages, steps: int) -> Clock:
    for name in lower_layers(model):
        model.get_submodule(name).requires_grad_(False)
    # By default it takes torch's fused AdamW, and exempts biases and norms from decay.
    return train(
        transformers.Trainer,
        model,
        passages,
        max_steps=steps,
        max_grad_norm=MAX_NORM,
        learning_rate=PEAK_LR,
        lr_scheduler_type="cosine",
        warmup_steps=steps // 10,
        weight_decay=WEIGHT_DECAY,
    )


def gradweld_optimizer(model: PreTrainedModel, steps: int) -> gw.Optimizer:
    schedule = gw.schedules.warmup_cosine(PEAK_LR, warmup=steps // 10, total=steps)
    recipe = [
        gw.freeze([f"{name}.*" for name in lower_layers(model)], stop_gradient=True),
        gw.clip_norm(MAX_NORM),
        gw.adamw(lr=schedule, weight_decay=WEIGHT_DECAY),
        gw.override(weight_decay=0.0, on=gw.vectors),
        gw.ema(EMA_DECAY),
    ]
    return gw.Optimizer(model, recipe)


@torch.no_grad()
def evaluate(model: PreTrainedModel, passages: Passages) -> float:
    """The mean loss of a token, in nats. Trainer's own figure is a mean of the batches' means."""
    model.eval()
    ordered, total = sorted(passages, key=len), 0.0
    for start in range(0, len(ordered), 16):
        rows = ordered[start : start + 16]
        total += float(model(**collate(rows)).loss) * sum(len(row) - 1 for row in rows)
    return total / sum(len(row) - 1 for row in ordered)


def compare(model: PreTrainedModel, training: Passages, held_out: Passages, steps: int) -> None:
    def row(name: str, model: PreTrainedModel, clock: Clock | None = None) -> str:
        times = [median(clock.steps), median(clock.updates)] if clock else []
        cells = "".join(f"{1000 * seconds:>9,.0f} ms" for seconds in times)
        return f"{name:<28}{evaluate(model, held_out):>13.4f}{cells}"

    rows = [row("before fine-tuning", model)]
    stock = copy.deepcopy(model)
    rows.append(row("stock Trainer, AdamW", stock, with_stock_trainer(stock, training, steps)))
    del stock

    opt = gradweld_optimizer(model, steps)
    print(opt.explain())
    rows.append(row("gradweld", model, train(Trainer, model, training, opt, max_steps=steps)))
    with opt.averaged():
        rows.append(row("gradweld, averaged weights", model))

    print(f"\n{steps} steps on {torch.get_num_threads()} CPU threads; times are medians")
    print(f"{'':<28}{'held-out loss':>13}{'whole step':>12}{'update':>12}", *rows, sep="\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a GPT-2, by name or path")
    parser.add_argument("--text", type=Path, help="a UTF-8 file; default: Python's help topics")
    parser.add_argument("--steps", type=int, default=60, help="default: %(default)s")
    args = parser.parse_args()
    if args.steps < 1:
        parser.error("--steps must be at least 1")
    try:
        parts = corpus.split(corpus.read_text(args.text), PASSAGE_BYTES)
    except corpus.TextError as error:
        parser.error(str(error))

    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    if model.config.model_type != "gpt2":
        parser.error(f"{args.model} is a {model.config.model_type}, and this example needs a GPT-2")

    def tokens(passage: bytes) -> torch.Tensor:
        # A very long word may have been cut inside a character.
        ids = tokenizer.encode(passage.decode(errors="ignore"))
        return torch.tensor([model.config.bos_token_id, *ids])

    training, held_out = (list(map(tokens, part)) for part in parts)
    print(f"{len(training):,} passages to train on, {len(held_out):,} held out")
    compare(model, training, held_out, args.steps)


if __name__ == "__main__":
    main()
