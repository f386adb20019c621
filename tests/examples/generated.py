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
