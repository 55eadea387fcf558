defaults:
  - shared/in_place
  - _self_
  - dataset: synthetic_log
  - override hydra/job_logging: none

output: ???
format: null
follow_up: null

hydra:
  help:
    header: |
      defcvr simulate output=clicks.csv dataset.rows=200000 dataset.days=90
        follow_up=30   conversions are recorded for this many days after the last click
        format=criteo  the fields and format of the Criteo Conversion Logs
