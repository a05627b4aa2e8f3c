"""Reads the state of a node's cards, through NVML or from a simulation."""
