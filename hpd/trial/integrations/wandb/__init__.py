"""Hooks for Weights & Biases."""
