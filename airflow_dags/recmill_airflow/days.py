"""Which day's data a DAG run is for, whether a schedule, a backfill or a person started it."""

from datetime import UTC, date, datetime, time, timedelta
from zoneinfo import ZoneInfo


def day_of_run(day_param: str | None, logical_date: datetime | None, run_after: datetime, zone: str) -> date:
    """Returns the run's `day` parameter if it has one, or else the day of a logical date that is a midnight.

    Scheduled and backfill runs have such dates. Any other time, such as that of a click on Trigger, means the last day
    that had ended by then.
    """
    if day_param:
        return date.fromisoformat(str(day_param))
    if logical_date:
        for timezone in (ZoneInfo(zone), UTC):  # Airflow's command line takes a bare date as UTC
            day = logical_date.astimezone(timezone).date()
            if datetime.combine(day, time(), timezone).timestamp() == logical_date.timestamp():
                return day
    return (logical_date or run_after).astimezone(ZoneInfo(zone)).date() - timedelta(1)
