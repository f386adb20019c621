"""Users' tensors: checked, turned into one matrix, and turned back."""
