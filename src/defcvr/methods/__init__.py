"""The LightningModules, the DataModule that feeds them, and the callbacks of a stack of trials."""

from defcvr.methods.base import Method
from defcvr.methods.datamodule import CVRDataModule
from defcvr.methods.tri_training import TriTraining

__all__ = ["CVRDataModule", "Method", "TriTraining"]
