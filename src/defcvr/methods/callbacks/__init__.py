"""One callback for each job of a fit. Unlike the stock ones, they treat each trial on its own."""
