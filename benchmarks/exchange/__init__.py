"""The exchange workload: clients pull the model, add about 0.001 and push it back."""
