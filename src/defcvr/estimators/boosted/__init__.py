"""Boosted trees: `method=lightgbm`, and the function that grows them."""
