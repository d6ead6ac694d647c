"""The vocabulary: dtypes, devices, signatures, errors and the adapter protocol."""
