"""The default preset against FedAvg and central training, given the same client work."""
