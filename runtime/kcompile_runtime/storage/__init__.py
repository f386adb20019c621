"""Files and checkpoints: the `.pt` container, atomic writes and migrations."""
