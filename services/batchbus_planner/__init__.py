"""The planner: normalises requests."""
