"""Starts attempts, warm or cold, and follows their shims."""
