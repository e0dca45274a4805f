"""The limits that keep a huge but finite gradient from overflowing a rule's state.

To cap a second moment alone would leave a huge first moment over it, so rules bound the gradient.
"""

from gradweld import ops
from gradweld.compiler.trace.value import Value

# fp32 holds the squared norm of a matrix of up to 2^31 such elements.
IN_MATRIX = 2.0**48


def mean_square(g: Value, dim: int) -> Value:
    """Bounded after the sum, which is fp64, so that it can share its pass with a clip's norm."""
    return ops.bounded(ops.mean(g * g, over="axis", dim=dim), 2.0**120)
