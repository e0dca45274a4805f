"""Fine-tuning with bf16 weights: what stock AdamW loses, and what `low_memory=True` costs."""

import argparse
from pathlib import Path

import torch
import transformers

import gradweld as gw
from benchmarks.finetune import training
from benchmarks.finetune.tasks import TASKS
from benchmarks.finetune.training import Run
from benchmarks.footprint import isolated, reset_peak, resident
from benchmarks.harness import report

# A usual rate for full fine-tuning, and far below the spacing of most bf16 weights.
RATE = 2e-5


def losses(folder: Path) -> None:
    task = TASKS["decoder"]
    print(f"{task.name}: from {training.result(task, Run('untrained', 0, 0), folder).loss}")
    for contender in "adamw, bf16", "drop-in, bf16":
        found = training.result(task, Run(contender, RATE, task.steps), folder)
        print(f"{task.name}: {contender} at {RATE:g} ends at {found.loss}", flush=True)
    for task in (task for task in TASKS.values() if not task.rank):
        wide, narrow = (
            training.result(task, Run(contender, 1.0, task.steps), folder).loss
            for contender in ("preset", "preset, low_memory, bf16")
        )
        print(f"{task.name}: the preset ends at {wide}, and low_memory in bf16 at {narrow}")


def bytes_per_parameter() -> float:
    """The peak above the process's size after imports, less the largest gradient.

    A batch is 2 tokens, so that activations take next to nothing.
    """
    tokens = torch.tensor([[1, 2]])

    def train(model: torch.nn.Module) -> None:
        opt = gw.Optimizer(model, gw.presets.finetune(model, steps=40, low_memory=True))
        for _ in range(3):
            opt.backward(model(input_ids=tokens, labels=tokens).loss, weight=1, total=1)
            opt.step()
            opt.zero_grad()

    def llama(width: int) -> torch.nn.Module:
        sizes = {"hidden_size": width, "intermediate_size": 3 * width, "vocab_size": 8 * width}
        config = transformers.LlamaConfig(**sizes, num_hidden_layers=16, num_attention_heads=8)
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)

    # torch, transformers and the compiler import much of themselves at their first use.
    train(llama(64))
    reset_peak()
    before = resident()
    train(model := llama(1024))
    sizes = [p.numel() for p in model.parameters()]
    return (resident(peak=True) - before - 2 * max(sizes)) / sum(sizes)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.finetune.narrow", description=__doc__)
    parser.add_argument("--tried", type=Path, default=training.FOLDER, metavar="FOLDER")
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    report("low_memory: peak bytes a parameter", isolated(bytes_per_parameter), "B", at_most=5)
    losses(options.tried)


if __name__ == "__main__":
    main()
