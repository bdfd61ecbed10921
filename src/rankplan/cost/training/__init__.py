"""Memory and step time of training, for many layouts at once."""
