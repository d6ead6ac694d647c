"""The version of Ferrule, for the modules below the package."""

VERSION = "0.1.0"
