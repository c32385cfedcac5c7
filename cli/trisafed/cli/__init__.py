"""The `trisafed` command."""
