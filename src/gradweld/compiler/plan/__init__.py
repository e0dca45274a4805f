"""Planning: cutting programs into the fewest passes over memory."""
