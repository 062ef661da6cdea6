"""`fit` trains and checkpoints, and `publish` registers the result as a separate step."""

from trainer.jobs.fit import fit
from trainer.jobs.publish import publish
from trainer.tracking.registry import Registry


def test_fitting_registers_nothing_until_it_is_published(shop):
    pipeline = shop.load()
    fitted = fit(pipeline)
    result = fitted.as_json()
    assert result["trained_rows"] > 0 and result["metrics"]["auc"] > 0.6
    assert not Registry(pipeline).versions() and not list(shop.folder.glob("mlartifacts/*/*"))

    published = publish(fitted)
    assert (published["version"], published["metrics"]) == (1, result["metrics"])
    repeated = shop.train()
    assert (repeated["version"], repeated["trained_rows"]) == (1, 0)


def test_train_registers_a_fitted_checkpoint_without_training_again(shop):
    fitted = fit(shop.load()).as_json()
    result = shop.train()
    assert (result["version"], result["trained_rows"], result["metrics"]) == (1, 0, fitted["metrics"])
