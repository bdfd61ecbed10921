"""Measures a cluster from inside a job. Only `runner` touches torch or the network."""
