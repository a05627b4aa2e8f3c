"""Measures what trials use, and predicts what the next will need."""
