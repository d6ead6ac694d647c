"""Shared libraries that carry their own signatures."""
