"""The search for a serving layout, by the rules in docs/serving.md."""
