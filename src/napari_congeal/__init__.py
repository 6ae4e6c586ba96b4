"""Joint alignment of image stacks."""
