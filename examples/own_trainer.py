"""A method under a Trainer of your own."""

from pytorch_lightning import Trainer, seed_everything
from pytorch_lightning.callbacks import EarlyStopping, LearningRateMonitor, ModelCheckpoint

from defcvr.data.logs import SyntheticLogSource
from defcvr.methods import CVRDataModule, Method

seed_everything(0)
data = CVRDataModule(SyntheticLogSource(rows=50_000))  # Or LogSource(path=..., as_of=..., ...).
method = Method.from_preset("logreg_dfm", data, {"lr": 0.02})

best = ModelCheckpoint(monitor="val/log_loss")
callbacks = [best, EarlyStopping("val/log_loss"), LearningRateMonitor()]
trainer = Trainer(max_epochs=30, callbacks=callbacks, log_every_n_steps=10)
trainer.fit(method, datamodule=data)

method = Method.load_from_checkpoint(best.best_model_path)
trainer.validate(method, datamodule=data)
trainer.test(method, datamodule=data)
method.save("model")  # For defcvr.load and `defcvr predict`.
