"""The fine-tuning preset against AdamW with a tuned rate, on pretrained models."""
