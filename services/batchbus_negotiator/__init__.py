"""The negotiator: decides what runs where. The only writer of job and node state."""
