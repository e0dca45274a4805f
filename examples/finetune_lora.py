"""Fine-tunes a language model with LoRA, with no rate to choose.

The model is downloaded from the Hugging Face Hub on first use. This needs peft.
"""

import argparse
import tempfile
from pathlib import Path

import corpus
import peft
import torch
import transformers
from finetune_distilgpt2 import PASSAGE_BYTES, collate, evaluate

from gradweld.integrations.transformers import Trainer

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="distilbert/distilgpt2", help="by name or path")
parser.add_argument("--text", type=Path, help="a UTF-8 file; default: Python's help topics")
parser.add_argument("--steps", type=int, default=30, help="default: %(default)s")
parser.add_argument("--save", type=Path, metavar="FOLDER", help="where to keep the adapter")
options = parser.parse_args()
if options.steps < 1:
    parser.error("--steps must be at least 1")
try:
    parts = corpus.split(corpus.read_text(options.text), PASSAGE_BYTES)
except corpus.TextError as error:
    parser.error(str(error))

tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
training, held_out = (
    # A very long word may have been cut inside a character.
    [
        torch.tensor([tokenizer.eos_token_id, *tokenizer.encode(text.decode(errors="ignore"))])
        for text in part
    ]
    for part in parts
)
model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
model = peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear"))
before = evaluate(model, held_out[:64])

with tempfile.TemporaryDirectory() as folder:
    args = transformers.TrainingArguments(
        folder,
        max_steps=options.steps,
        per_device_train_batch_size=4,
        save_strategy="no",
        use_cpu=True,
    )
    Trainer(model, args, collate, training, recipe="finetune").train()

print(f"held-out loss: {before:.4f} before, {evaluate(model, held_out[:64]):.4f} after")
if options.save:
    model.save_pretrained(options.save)
