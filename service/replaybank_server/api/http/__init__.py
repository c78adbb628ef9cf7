"""From a connection to a route: who gets in, and how much at once."""
