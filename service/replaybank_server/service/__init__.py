"""Names, waiting, and the order in which a change is logged and applied."""
