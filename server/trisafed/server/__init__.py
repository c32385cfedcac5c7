"""The federation's server. `trisafed.server.daemon.serve` runs one."""
