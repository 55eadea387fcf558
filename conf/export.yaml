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

hydra:
  help:
    header: |
      defcvr export model=RUN/model output=model.onnx
      defcvr export dataset=log dataset.path=clicks.csv ... output=weights.csv
        selection=ips  weights for selection bias too; with delay=none, for it alone
