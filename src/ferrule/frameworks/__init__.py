"""One package for each framework, loaded in parts as its arrays arrive."""
