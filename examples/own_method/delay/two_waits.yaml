_target_: gamma_delay.TwoWaits
features: true
