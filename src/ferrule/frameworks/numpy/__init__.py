"""NumPy, with ml_dtypes for the types that it lacks."""
