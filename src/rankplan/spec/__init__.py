"""Frozen, typed values that the stages pass to each other."""
