"""What depends on torch's release: its private names, its tracers and torch-geometric."""
