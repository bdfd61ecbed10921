"""The search for a training layout."""
