"""Random processes whose truth is known: click logs, and delays for ratings."""
