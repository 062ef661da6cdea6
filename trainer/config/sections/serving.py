"""The `export:` and `serve:` sections of the pipeline file."""

from typing import Literal

from pydantic import ByteSize, Field

from features.runtime.sections import Section

Precision = Literal["fp32", "fp16", "int8", "int4", "int2"]


class ExportSpec(Section):
    """How a checkpoint is turned into a model to serve, and how that is checked."""

    precision: Precision = "fp32"
    dense: Literal["module", "export", "aot"] = "module"
    check_rows: int = Field(100_000, gt=0)
    max_auc_drop: float | None = Field(None, ge=0, le=1)


class ServeSpec(Section):
    """The limits of the HTTP server, and how it follows new versions and deltas."""

    max_body: ByteSize = Field(ByteSize(4 * 2**20), gt=0)
    max_rows: int = Field(10_000, gt=0)
    max_values: int = Field(10_000_000, gt=0)
    max_requests: int = Field(64, gt=0)
    timeout_seconds: float = Field(10, gt=0)
    poll_seconds: float = Field(2, gt=0)
    deltas: bool = True
