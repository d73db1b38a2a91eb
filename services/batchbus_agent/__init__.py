"""The agent and its keeper: run jobs on one node."""
