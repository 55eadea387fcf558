"""Sources of training data and the types that they share. Nothing here imports torch."""
