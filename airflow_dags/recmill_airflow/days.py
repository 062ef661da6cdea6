"""Which day a run means. Every task asks here, whatever started the run."""

from datetime import UTC, date, datetime, time, timedelta
from zoneinfo import ZoneInfo


def day_of_run(named: str | None, logical_date: datetime | None, run_after: datetime, zone: str) -> date:
    """The day that is named. Else the one that the logical date is the midnight of, as for scheduled and backfill runs.

    Any other time, such as that of a click on Trigger, means the last day that had ended by then.
    """
    if named:
        return date.fromisoformat(str(named))
    for own in (ZoneInfo(zone), UTC) if logical_date else ():  # the command line takes a bare date as UTC
        assert logical_date
        day = logical_date.astimezone(own).date()
        if datetime.combine(day, time(), own).timestamp() == logical_date.timestamp():
            return day
    return (logical_date or run_after).astimezone(ZoneInfo(zone)).date() - timedelta(1)
