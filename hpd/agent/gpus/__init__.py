"""Snapshots of a machine: its cards, through NVML or simulated, and its cores and RAM."""
