"""Hooks for Lightning's Trainer, which serve `lightning` and `pytorch_lightning` alike."""
