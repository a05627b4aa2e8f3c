"""The shim: one small process that owns an attempt, and outlives the daemon if need be."""
