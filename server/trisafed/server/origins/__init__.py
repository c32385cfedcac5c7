"""Where a run's model comes from: the user's code, a built-in, or a file of weights."""
