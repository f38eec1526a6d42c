"""Scores and error analysis, on NumPy alone."""
