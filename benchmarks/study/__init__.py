"""The simulated experiments of docs/results.md."""
