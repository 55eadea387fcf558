# One trial, at each method's defaults.
