"""One buffer as a service, for each kind of table."""
