"""From the backward pass to the gradients that a step reads."""
