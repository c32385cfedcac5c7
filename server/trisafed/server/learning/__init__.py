"""The arithmetic on the global model."""
