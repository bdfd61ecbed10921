"""Files that start a plan in its planned order."""
