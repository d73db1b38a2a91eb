"""The keeper: the process that starts, watches and reaps one node's jobs, and outlives every service."""
