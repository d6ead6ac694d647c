"""The `ferrule` command: arguments, progress and tables."""
