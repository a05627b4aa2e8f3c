"""Joins several nodes through Ray. Only `ray_bridge`, in a process of its own, imports Ray."""
