_target_: defcvr.backbones.LogisticRegression
