"""The web page, with the metrics and health endpoints beside it."""
