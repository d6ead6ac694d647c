"""`RawArray`: the bytes of NumPy arrays under Ferrule's own dtypes."""
