"""A cluster as text: for people, for saving, and for schedulers."""
