"""Copies a study's code at submit, so that later edits don't reach its trials."""
