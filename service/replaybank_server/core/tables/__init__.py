"""What a buffer holds, and what leaves it."""
