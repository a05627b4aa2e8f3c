"""Draws a study's charts, as one HTML file that needs no network."""
