"""Back ends: each turns a kernel into something that runs. They know ops, never rules."""
