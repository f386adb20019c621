"""What the compiler hands to the runtime. Imports numpy and nothing heavier."""
