"""What a weight is, and where its true bytes live."""
