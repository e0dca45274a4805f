"""Where the groups and the state of a drop-in follow `torch.optim`, and not a recipe's rules."""
