"""The errors that gradweld raises. Each is raised before anything is written."""


class RecipeError(ValueError):
    """A recipe, or a use of the optimizer, that cannot give a correct update."""


class CheckpointError(ValueError):
    """A checkpoint that does not fit this optimizer."""


class NonFiniteError(FloatingPointError):
    """A gradient holds inf or NaN, and the step may not be skipped."""
