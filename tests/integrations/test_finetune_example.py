"""The examples that fine-tune distilgpt2, on a tiny GPT-2 in its place."""

import re
import runpy
import sys
from pathlib import Path

import pytest
import transformers as hf
from tokenizers.pre_tokenizers import ByteLevel

EXAMPLES = Path(__file__).parents[2] / "examples"


def save_tiny_gpt2(folder):
    words = {word: n for n, word in enumerate(["<|endoftext|>", *sorted(ByteLevel.alphabet())])}
    hf.GPT2Tokenizer(vocab=words, merges=[]).save_pretrained(folder)
    sizes = {"vocab_size": len(words), "n_embd": 16, "n_layer": 2, "n_head": 2}
    config = hf.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)
    hf.GPT2LMHeadModel(config).save_pretrained(folder)


@pytest.fixture(autouse=True)
def tiny_model(tmp_path, monkeypatch):
    save_tiny_gpt2(tmp_path)
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.setattr(sys, "argv", ["finetune", "--model", str(tmp_path), "--steps", "10"])
    monkeypatch.setattr("corpus.MAX_HELD_OUT", 8)


def test_the_lora_example_learns_and_keeps_its_adapter(tmp_path, capsys):
    sys.argv += ["--save", str(tmp_path / "adapter")]
    runpy.run_path(str(EXAMPLES / "finetune_lora.py"), run_name="__main__")

    before, after = map(float, re.findall(r"\d\.\d{4}", capsys.readouterr().out)[-2:])
    assert after < before
    assert (tmp_path / "adapter" / "adapter_model.safetensors").exists()


def test_a_short_run_learns_as_the_stock_trainer_does(capsys):
    runpy.run_path(str(EXAMPLES / "finetune_distilgpt2.py"), run_name="__main__")

    output, table = capsys.readouterr().out.split("held-out loss")
    before, stock, live, averaged = map(float, re.findall(r"\d\.\d{4}", table))
    assert live == pytest.approx(stock, abs=0.02 * (before - stock))
    assert live < averaged < before
    assert len(re.findall(r"\d ms", table)) == 4
    assert "Frozen: 14 tensors" in output
