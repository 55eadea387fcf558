"""Files and frames to Arrow batches of typed columns, and back to files."""
