defaults:
  - shared/hydra
  - _self_
  - shared/fit
  - dataset: log
  - trainer: cpu
  - method: auto
  - experiment: none
  - override hydra/job_logging: none

by: null

hydra:
  help:
    header: |
      defcvr forecast dataset=log dataset.path=clicks.csv ...
        by=COLUMN  a row for each of its values, not for each click day
