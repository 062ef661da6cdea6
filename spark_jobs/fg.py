"""Features and ZCH into daily partitions: spark-submit spark_jobs/fg.py --config pipeline.yaml [--date D]"""

import argparse
import json
import os
import sys
from contextlib import suppress
from functools import partial


def restore_stderr() -> None:
    """spark-submit merges a script's stderr into its stdout. Where it can be had, this takes spark-submit's own."""
    if "PYSPARK_GATEWAY_PORT" in os.environ:
        with suppress(OSError):
            os.dup2(os.open(f"/proc/{os.getppid()}/fd/2", os.O_WRONLY | os.O_APPEND), 2)


def main() -> int:
    parser = argparse.ArgumentParser(prog="spark-submit fg.py", description="Features and ZCH into daily partitions.")
    parser.add_argument("--config", required=True, help="the pipeline file")
    parser.add_argument("--date", help="one day, as YYYY-MM-DD")
    parser.add_argument("--start", help="the first day")
    parser.add_argument("--end", help="the last day, inclusive")
    parser.add_argument("--rebuild", action="store_true", help="build days again even if they are done")
    parser.add_argument("--refit", action="store_true", help="fit vocabularies and constants again, and rebuild")
    parser.add_argument("--dry-run", action="store_true", help="list what would be built and why, and stop")
    parser.add_argument("--check", action="store_true", help="try imports and store access on the executors, and stop")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="override a key")
    parser.add_argument("--json", action="store_true", help="print the result as one JSON object")
    parser.add_argument("--verbose", action="store_true", help="keep Spark's own log")
    arguments = parser.parse_args()
    if arguments.json:
        restore_stderr()

    try:
        from features.errors import RecmillError
        from features.pipeline import DataPipeline
        from features.pipeline_file import PipelineFile
        from features.times import Days
        from spark_jobs.cluster_check import check_cluster
        from spark_jobs.job import build_days
        from spark_jobs.session import submitted_session
    except ImportError as error:
        print(
            f"Error: {sys.executable} cannot import recmill ({error}). Activate the environment that has it, or set "
            "PYSPARK_PYTHON to its Python. No other package named `features` may come first on the path.",
            file=sys.stderr,
        )
        return 2
    try:
        pipeline = DataPipeline.of(PipelineFile.read(arguments.config, arguments.set))
        days = Days.parse(arguments.date, arguments.start, arguments.end)
        session = partial(submitted_session, arguments.verbose)
        if arguments.check:
            result = check_cluster(pipeline, session)
        else:
            result = build_days(pipeline, days, session, arguments.rebuild, arguments.refit, arguments.dry_run)
    except (RecmillError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        return 2
    if arguments.json:
        print(json.dumps(result))
    return 0


if __name__ == "__main__":
    sys.exit(main())
