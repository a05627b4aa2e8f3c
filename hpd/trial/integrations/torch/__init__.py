"""Hooks for PyTorch, which serve a hand-written loop and any trainer alike."""
