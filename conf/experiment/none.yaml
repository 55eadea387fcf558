# @package _global_
# An experiment is a file of your own that holds a whole command line; see docs/sweeps.md.
