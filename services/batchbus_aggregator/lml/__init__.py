"""The cluster as LML, for LLview and PTP."""
