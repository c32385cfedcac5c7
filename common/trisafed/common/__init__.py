"""What server and client share: tensors, wire formats, settings and data."""
