"""Ways to watch a run. They all read its record through `record.read`, and none writes to it."""
