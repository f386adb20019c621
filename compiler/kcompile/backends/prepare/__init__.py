"""Independent components, simplified before any method compiles them."""
