"""The actor's side: writers, and the way of their rows to the server."""
