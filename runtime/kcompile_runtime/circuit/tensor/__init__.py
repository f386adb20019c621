"""The torch kernel, which runs on any device."""
