"""The cohort model: how a log moves in time, per segment, and how sure that is. No torch.

`clicks` and `counts` tabulate a log, `priors` and `inference` fit any such table, `common` and
`segments` say what is fitted, and `model` joins them. `level` and `pending` are the answers.
Nothing is imported here, so that a stored model can use `clicks` and `level` without the rest.
"""
