"""The rules as written, evaluated on tensors: fuzzy truth, numeric violation and crisp truth."""
