defaults:
  - shared/hydra
  - _self_
  - schema/metrics
  - schema/study
  - dataset: synthetic
  - trainer: cpu
  - logger: csv
  - grid: standard
  - study: leaderboard
  - override hydra/job_logging: none

workers: null # by default one process per core, as memory allows

hydra:
  run:
    dir: multirun/${now:%Y-%m-%d_%H-%M-%S-%f}
