"""Real systems on hosts that are network namespaces, with no route out."""
