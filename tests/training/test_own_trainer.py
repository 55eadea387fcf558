"""A method and the DataModule under a user's own Trainer."""

import pickle
import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
from pytorch_lightning import Callback, Trainer
from pytorch_lightning.callbacks import EarlyStopping, LearningRateMonitor, ModelCheckpoint
from pytorch_lightning.loggers import CSVLogger

import defcvr
from defcvr.data.logs import SyntheticLogSource
from defcvr.methods import CVRDataModule, Method, TriTraining
from defcvr.metrics.scores import log_losses
from samples import displays, ratings

ROOT = Path(__file__).parents[2]
pytestmark = pytest.mark.filterwarnings("ignore:::pytorch_lightning")


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def trainer(**settings):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    return Trainer(**quiet | {"accelerator": "cpu", "max_epochs": 3} | settings)


def cvr(method, data):
    return method.predictor().cvr(data.data.test.codes)


def test_the_documented_recipe_runs_and_its_model_scores_as_it_tested():
    script = ROOT / "examples" / "own_trainer.py"
    assert script.read_text() in (ROOT / "docs" / "lightning.md").read_text()
    names = runpy.run_path(str(script))
    test = names["data"].data.test
    predicted = defcvr.load("model").predict(test.identity)
    tested = names["trainer"].callback_metrics["test/log_loss"].item()
    assert log_losses(predicted, test.label).mean() == pytest.approx(tested, rel=1e-5)
    assert predicted.mean() == pytest.approx(test.true_cvr.mean(), rel=0.08)


@pytest.mark.parametrize("preset", ["ipsdef", "drjldef", "asips", "logreg_fsiw", "escm2_dr"])
def test_stock_callbacks_stop_a_fit_and_its_best_checkpoint_reloads(preset):
    data = CVRDataModule(displays())
    method, best = Method.from_preset(preset, data), ModelCheckpoint(monitor="val/log_loss")
    callbacks = [best, EarlyStopping("val/log_loss", patience=1), LearningRateMonitor()]
    own = trainer(max_epochs=99, callbacks=callbacks, logger=CSVLogger("."))
    own.fit(method, datamodule=data)
    assert 1 < own.current_epoch < 99
    header = Path(own.logger.log_dir, "metrics.csv").read_text().splitlines()[0]
    assert {"train/loss", "val/log_loss", "lr-StackedAdam"} <= set(header.split(","))

    loaded = Method.load_from_checkpoint(best.best_model_path)
    assert type(loaded) is type(method)
    [scores] = trainer().validate(loaded, datamodule=CVRDataModule(displays()), verbose=False)
    assert scores["val/log_loss"] == pytest.approx(best.best_model_score.item(), rel=1e-6)
    predicted = torch.cat(trainer().predict(loaded, datamodule=data))
    np.testing.assert_allclose(predicted, cvr(loaded, data), atol=1e-6)


def test_tri_training_leaves_its_pretraining(monkeypatch):
    risk, epochs = TriTraining.risk, set()

    def noting(method, batch, epoch):
        epochs.add(epoch)
        return risk(method, batch, epoch)

    monkeypatch.setattr(TriTraining, "risk", noting)
    data = CVRDataModule(ratings())
    trainer(max_epochs=8).fit(Method.from_preset("asips", data), datamodule=data)
    assert epochs == set(range(8))


def test_each_epoch_has_other_batches_and_a_fit_resumes_exactly():
    class FirstRows(Callback):
        def on_train_batch_start(self, trainer, module, batch, index):
            firsts.add(str(batch.codes[:9]) if index == 0 else "")

    firsts, data = set(), CVRDataModule(ratings())
    whole, resumed = (Method.from_preset("drjldef", data) for _ in range(2))
    every = ModelCheckpoint("all", "{epoch}", save_top_k=-1)
    trainer(max_epochs=4, callbacks=[every, FirstRows()]).fit(whole, datamodule=data)
    assert len(firsts - {""}) == 4
    trainer(max_epochs=4).fit(resumed, datamodule=data, ckpt_path="all/epoch=1.ckpt")
    np.testing.assert_array_equal(cvr(resumed, data), cvr(whole, data))


def test_training_further_starts_from_the_trained_weights():
    data, first = CVRDataModule(displays()), trainer()
    method = Method.from_preset("logreg_dfm", data)
    first.fit(method, datamodule=data)
    loaded = Method.load_from_checkpoint(first.checkpoint_callback.best_model_path)
    before = cvr(method, data)
    for one in (method, loaded):
        trainer(max_epochs=0).fit(one, datamodule=CVRDataModule(displays()))
        np.testing.assert_array_equal(cvr(one, data), before)


def test_two_methods_take_turns_on_one_data_module():
    data = CVRDataModule(displays())
    weighted, plain = (Method.from_preset(name, data) for name in ("logreg_fsiw", "logreg"))
    for method in (weighted, plain, weighted):
        trainer(max_epochs=1).fit(method, datamodule=data)
        assert ("fsiw_weight" in data.table.columns) == (method is weighted)


class StockAdam(Method):
    def configure_optimizers(self):
        optimiser = torch.optim.AdamW(self.parameters(), 0.05)
        return [optimiser], [torch.optim.lr_scheduler.StepLR(optimiser, 1, 0.5)]


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        (Method, {"precision": "64-true"}),
        (Method, {"precision": "bf16-mixed"}),
        (Method, {"gradient_clip_val": 1.0, "accumulate_grad_batches": 2}),
        (Method, {"val_check_interval": 0.5}),
        (StockAdam, {}),
    ],
)
def test_trainer_arguments_and_stock_optimisers_work_on_large_tables(kind, settings):
    data = CVRDataModule(SyntheticLogSource(rows=6000, crosses=True, hash_bits=17))
    for backbone in ("logreg", "mlp"):
        method = kind.from_preset("logreg_dfm", data, {"backbone": backbone})
        trainer(**settings).fit(method, datamodule=data)
        assert type(method) is kind
        assert np.corrcoef(cvr(method, data), data.data.test.true_cvr)[0, 1] > 0.6


def test_mistakes_are_named():
    data = CVRDataModule(ratings())
    with pytest.raises(defcvr.DefcvrError, match="auto is an estimator"):
        Method.from_preset("auto", data)
    method = Method.from_preset("mf", data)
    with pytest.raises(defcvr.DefcvrError, match="as datamodule="):
        trainer().fit(method, data.train_dataloader())
    with pytest.raises(defcvr.DefcvrError, match="other codes"):
        trainer().test(method, datamodule=CVRDataModule(displays()))
    long, short = (CVRDataModule(SyntheticLogSource(rows=999, window=w)) for w in ("9d", "5d"))
    with pytest.raises(defcvr.DefcvrError, match="another window"):
        trainer().fit(Method.from_preset("logreg", long), datamodule=short)
    with pytest.raises(defcvr.DefcvrError, match="to your own Trainer"):
        Method.from_preset("mf", data, {"trainer.batch_size": 7})
    with pytest.raises(defcvr.DefcvrError, match="derive your class from TriTraining"):
        StockAdam.from_preset("asips", data)
    with pytest.raises(defcvr.DefcvrError, match="batch_size=0 is not valid"):
        CVRDataModule(ratings(), batch_size=0)


def test_stock_callbacks_do_not_act_on_the_warm_up():
    data = CVRDataModule(ratings())
    method = Method.from_preset("asips", data, {"method.pretrain_epochs": 12})
    best = ModelCheckpoint("best", "{epoch:02}", monitor="val/log_loss")
    own = trainer(max_epochs=99, callbacks=[best, EarlyStopping("val/log_loss", patience=1)])
    own.fit(method, datamodule=data)
    [kept] = Path("best").iterdir()
    assert 12 <= int(kept.stem.removeprefix("epoch=")) < own.current_epoch < 99


def test_loaded_weights_and_a_tuned_rate_are_what_a_fit_starts_from():
    data = CVRDataModule(displays())
    trained, copy = (Method.from_preset("logreg_dfm", data) for _ in range(2))
    trainer().fit(trained, datamodule=data)
    copy.load_state_dict(trained.state_dict())
    copy.lr = 1e-9
    trainer(max_epochs=1).fit(copy, datamodule=data)
    np.testing.assert_allclose(cvr(copy, data), cvr(trained, data), atol=1e-6)


def test_a_method_can_be_sent_to_a_spawned_process():
    method = Method.from_preset("drjldef", CVRDataModule(ratings()))
    sent = pickle.loads(pickle.dumps(method))
    assert not sent.stack._generators
    assert set(sent.stack.decays) == set(sent.parameters())
