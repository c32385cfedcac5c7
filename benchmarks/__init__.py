"""Measurements of TrisaFed. Each is run as `python -m benchmarks.NAME`."""
