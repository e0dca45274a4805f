"""Other ranks: parallel wrappers, process groups and pipelines, all from torch.distributed."""
