"""Backups, restores, and the recovery of a damaged store."""
