"""What every stage uses: the budget, the limits, the log of reading, and bit masks."""
