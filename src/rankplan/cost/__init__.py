"""What a layout costs: memory, compute, and traffic on links."""
