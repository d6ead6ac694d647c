"""One adapter for each framework, imported when its first array arrives."""
