defaults:
  - shared/hydra
  - _self_
  - dataset: log
  - override hydra/job_logging: none

hydra:
  help:
    header: |
      defcvr audit dataset=log dataset.path=clicks.csv dataset.click_time=clicked_at \
          dataset.conversion_time=bought_at 'dataset.categorical=[campaign,device]'
