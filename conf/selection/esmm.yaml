_target_: defcvr.selection.ESMM
