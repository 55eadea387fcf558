_target_: defcvr.selection.Selection
