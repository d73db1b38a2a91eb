"""batchbus usage: totals, PBS accounting logs and traces, all from the history."""
