"""Building circuits, and the passes that shrink them."""
