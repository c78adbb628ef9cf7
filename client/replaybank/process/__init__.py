"""What the client must know of its own process: forks, signals and its command line."""
