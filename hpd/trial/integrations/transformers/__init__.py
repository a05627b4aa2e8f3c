"""Hooks for the Trainer of Hugging Face Transformers."""
