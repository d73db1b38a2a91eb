"""The node's end of the channels that carry bytes between users and their processes."""
