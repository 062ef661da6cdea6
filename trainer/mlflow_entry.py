"""The script that MLflow stores as the model. It is logged as code, so nothing is pickled."""

import os
from pathlib import Path
from typing import Any

import pandas as pd
from mlflow.exceptions import MlflowException
from mlflow.models import set_model
from mlflow.protos.databricks_pb2 import BAD_REQUEST
from mlflow.pyfunc import PythonModel, PythonModelContext

from features.runtime.errors import RecmillError
from trainer.serving.scorer import Scorer


class Refusal(MlflowException, RecmillError):
    pass


class RecmillModel(PythonModel):
    def load_context(self, context: PythonModelContext) -> None:
        self.scorer = Scorer(Path(context.artifacts["recmill"])).for_raw_rows()

    # It has no signature on purpose: MLflow would refuse null integers, and an id that is text one day.
    def predict(self, context: PythonModelContext, model_input: pd.DataFrame, params: Any = None) -> pd.DataFrame:
        try:
            return self.scorer.predict(self._as_sent(model_input)).to_pandas()
        except RecmillError as error:
            # MLflow's server shows the message of its own exception alone.
            raise Refusal(str(error), BAD_REQUEST) from None

    def _as_sent(self, rows: Any) -> Any:
        """MLflow's server makes NaN of a field that only other rows bring. Such a row is to have it looked up."""
        if not (os.environ.get("_MLFLOW_IS_IN_SERVING_ENVIRONMENT") and isinstance(rows, pd.DataFrame)):
            return rows
        optional = self.scorer.inputs.optional.intersection(rows.columns)
        if not any(rows[name].isna().any() for name in optional):
            return rows
        return [
            {k: own for k, own in row.items() if k not in optional or own == own} for row in rows.to_dict("records")
        ]


set_model(RecmillModel())
