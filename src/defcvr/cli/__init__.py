"""The command line. Only this package and the launcher plugin know Hydra."""
