defaults:
  - shared/in_place
  - _self_
  - shared/fit
  - dataset: log
  - trainer: cpu
  - method: logreg_fsiw
  - experiment: none
  - override hydra/job_logging: none

model: null
output: ???
horizon: null
elapsed: null
click_time: null

hydra:
  help:
    header: |
      defcvr export model=RUN/model output=model.onnx
        horizon=7d       adds the output cvr_horizon
        elapsed=NAME     adds an input of days since the click, and the output cvr_pending
        click_time=NAME  adds an input of click times, if the hour or the weekday matters
      defcvr export dataset=log dataset.path=clicks.csv ... output=weights.csv
        selection=ips  weights for selection bias too; with delay=none, for it alone
