"""From a transform's formula to a kernel: `trace`, `ir`, `plan` and `lower`, in that order."""
