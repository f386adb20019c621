"""Long sums: the distribution of a total, as the convolution of its terms."""
