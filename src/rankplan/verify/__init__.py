"""Judges what somebody has, and what was measured, against a plan."""
