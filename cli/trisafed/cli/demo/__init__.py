"""`trisafed demo`: a real federation on one machine."""
