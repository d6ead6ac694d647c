"""`check`: faults in a checkpoint's metadata and in its values."""
