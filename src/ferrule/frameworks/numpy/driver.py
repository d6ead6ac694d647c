"""NumPy in `testing.check`."""

from ferrule.frameworks.driver import Driver


class NumpyDriver(Driver):
    name = "numpy"


DRIVER = NumpyDriver()
