"""The router: checks, routes and numbers jobs, and takes every command that changes something."""
