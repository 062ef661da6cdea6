"""The script that every export stores as its MLflow model, so that nothing is pickled.

It scores with the installed recmill. Only where there is none does it use the copy that the export carries.
"""

import importlib.util
import sys
from typing import Any

import pandas as pd
from mlflow.models import set_model
from mlflow.pyfunc import PythonModel, PythonModelContext


class RecmillModel(PythonModel):
    """Hands MLflow's calls to `trainer.mlflow_entry`."""

    def load_context(self, context: PythonModelContext) -> None:
        """Opens the export as `self.scorer`."""
        installed = importlib.util.find_spec("trainer")
        if not (installed and installed.origin):  # a plain folder of that name has no origin
            sys.path.append(context.artifacts["code"])  # last, so that it hides no other package
        try:
            self.entry = importlib.import_module("trainer.mlflow_entry")
        except ModuleNotFoundError as error:
            if str(error.name).partition(".")[0] not in ("features", "trainer"):
                raise
            raise ImportError(
                f"This model needs recmill's {error.name}, but an older recmill or another package named `features` or "
                "`trainer` is in its place. Upgrade recmill, or load the model where that package is not installed."
            ) from error
        self.scorer = self.entry.load(context.artifacts["recmill"])

    # The model has no signature on purpose: MLflow would refuse null integers, and an id that is text one day.
    def predict(self, context: PythonModelContext, model_input: pd.DataFrame, params: Any = None) -> pd.DataFrame:
        """Returns the scores of raw rows."""
        return self.entry.predict(self.scorer, model_input)


set_model(RecmillModel())
