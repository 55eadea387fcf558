"""Questions about a click log: what is wrong with it, what pays, and what is still to come."""
