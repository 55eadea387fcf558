# @package _global_
defaults:
  - /shared/yasui
  - _self_
  - override /dataset: criteo
  - override /grid: quick

study:
  name: fsiw
  description: The offline experiments of Yasui et al. (2020).
  methods: [logreg, logreg_dfm, logreg_fsiw, ffm, ffm_fsiw]
  ours: [logreg_fsiw, ffm_fsiw]
  published_source: Yasui et al. (2020), the authors' slides
  published:
    criteo:
      logreg: {test/log_loss: 0.4076, test/pr_auc: 0.6345, test/normalized_log_loss: 25.21}
      logreg_dfm: {test/log_loss: 0.3989, test/pr_auc: 0.6481, test/normalized_log_loss: 27.33}
      logreg_fsiw: {test/log_loss: 0.3928, test/pr_auc: 0.6482, test/normalized_log_loss: 28.02}
