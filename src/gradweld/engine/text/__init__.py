"""An optimizer in words and tables: `explain()` and `repr()`."""
