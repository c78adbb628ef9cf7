"""Which rows are drawn, and with what probability."""
