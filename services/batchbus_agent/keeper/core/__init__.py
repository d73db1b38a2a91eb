"""The keeper's decisions: events in and instructions out, with no I/O and no clock."""
