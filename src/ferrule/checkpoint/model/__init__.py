"""A model's weights: what each is to a loader, and their values tile by tile."""
