"""Everything needed to load compiled rules and train with them."""

__version__ = "0.2.0"
