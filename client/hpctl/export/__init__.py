"""Writes a study to a file that other tools read: CSV, or an Optuna database."""
