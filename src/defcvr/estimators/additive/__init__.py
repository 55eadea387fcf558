"""The additive model: an effect for each value, shrunk by a prior that each field finds itself."""
