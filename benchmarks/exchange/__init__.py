"""The exchange workload: clients pull the model, add 0.001 and push it back, with no training."""
