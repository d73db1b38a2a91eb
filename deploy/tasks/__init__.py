"""The Makefile's tasks for the Compose deployment. They run on its host, with only the standard library."""
