"""Several machines, joined by Ray. Only `bridge`, in a process of its own, imports it."""
