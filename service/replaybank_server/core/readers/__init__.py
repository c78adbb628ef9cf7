"""What comes with each drawn row."""
