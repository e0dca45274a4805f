"""Building a step program: every decision about a step, made once."""
