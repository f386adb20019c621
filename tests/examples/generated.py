"""Small data sets in the formats of the real ones."""

import numpy as np

TREE = ["01", "01/01", "01/02", "01/02/01", "02", "02/01"]


def write_hmc(folder, rows=80):
    """An ARFF set over TREE whose features give the label away, with one missing value."""
    random = np.random.default_rng(0)
    header = [f"@ATTRIBUTE x{at} numeric" for at in range(len(TREE))]
    header += [f"@ATTRIBUTE class hierarchical {','.join(TREE)}", "@DATA"]
    for part in ("train", "valid", "test"):
        labels = random.integers(len(TREE), size=rows)
        cells = (np.eye(len(TREE))[labels] + random.normal(0, 0.1, (rows, len(TREE)))).astype(str)
        cells[0, 0] = "?"
        records = [",".join([*row, TREE[label]]) for row, label in zip(cells, labels, strict=True)]
        (folder / f"{part}.arff").write_text("\n".join(["@RELATION tree", *header, *records]))
    return folder


def write_mnist(folder, rows=480):
    """IDX files in which digit d is a bright patch at the d-th of ten places."""
    random = np.random.default_rng(0)
    for part in ("train", "t10k"):
        digits = random.integers(10, size=rows, dtype=np.uint8)
        images = random.integers(30, size=(rows, 28, 28), dtype=np.uint8)
        for image, (row, column) in zip(images, zip(*divmod(digits, 4), strict=True), strict=True):
            image[3 + 8 * row : 9 + 8 * row, 2 + 6 * column : 8 + 6 * column] = 255
        (folder / f"{part}-images-idx3-ubyte").write_bytes(bytes(16) + images.tobytes())
        (folder / f"{part}-labels-idx1-ubyte").write_bytes(bytes(8) + digits.tobytes())
    return folder
