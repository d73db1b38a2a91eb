"""The batchbus command, the PBS commands and the one-machine launcher."""
