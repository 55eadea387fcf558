"""Speed and accuracy beside baselines and peers. Run `python -m benchmarks --help`."""
