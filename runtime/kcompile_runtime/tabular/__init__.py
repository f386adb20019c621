"""NumPy arrays and data frames, converted at the front of `Rules`."""
