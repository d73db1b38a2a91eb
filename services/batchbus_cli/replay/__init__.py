"""batchbus replay: a recorded workload through the real scheduler, on a virtual clock."""
