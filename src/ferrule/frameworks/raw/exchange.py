"""`RawArray` as a source, which NumPy's exchange reads."""

from ferrule.frameworks.numpy.exchange import EXCHANGE

__all__ = ["EXCHANGE"]
