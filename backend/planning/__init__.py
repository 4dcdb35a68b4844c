"""What to hold where: pure functions over sizes, with no tensors."""
