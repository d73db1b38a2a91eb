"""What an administrator does to a cluster: set it up, give out credentials, launch it, back it up and restore it."""
