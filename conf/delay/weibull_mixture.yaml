_target_: defcvr.delays.WeibullMixture
components: 3
features: true
