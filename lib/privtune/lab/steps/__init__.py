"""Units that more than one notebook needs. Whichever notebook runs first computes them."""
