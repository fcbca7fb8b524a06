"""Intervals and folds."""
