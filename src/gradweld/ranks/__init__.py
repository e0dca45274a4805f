"""Ranks: shards, parallel wrappers and process groups, all from torch.distributed."""
