"""The parameters that an optimizer trains, with their groups, state and placement."""
