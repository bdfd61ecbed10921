"""Memory and collective time of one serving replica."""
