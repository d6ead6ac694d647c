"""TileLang programs."""
