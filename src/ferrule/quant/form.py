"""Version 1 of the saved format names `Layout` by this module."""

from ferrule.quant.storage import Layout

__all__ = ["Layout"]
