"""A tiny log with a folder for each day, for the tests of which days a job builds."""

from tests.support.project import DAY1_START, nth_day

USER_FEATURE = {"user": {"type": "id", "zch": {"size": 64}}}
LIFETIME_COUNT_FEATURE = {"ever": {"type": "count", "by": "user"}}
DATED_FOLDER_PATH = "events/{dt}"
BY_TIME = "events"
"""With this `source.path`, the same files are read, but a row's time decides its day."""
LAYOUTS = [DATED_FOLDER_PATH, BY_TIME]


def write_day(project, number, users="ab", file_name="part"):
    """Writes a row for each user on the day `number`, which is also the rows' price."""
    time = DAY1_START + number * 86_400 + 60
    lines = "".join(f"{time},{user},{row % 2},{number}\n" for row, user in enumerate(users))
    project.write(f"events/{nth_day(number)}/{file_name}.csv", "ts,user,clicked,price\n" + lines)


def write_days(project, numbers, features=USER_FEATURE, path=DATED_FOLDER_PATH):
    """Writes these days, each with the users a and b, and a pipeline that reads them. Returns the project."""
    for number in numbers:
        write_day(project, number)
    return project.configure(source={"path": path, "time": "ts"}, features=features)


def day_names(*numbers):
    return list(map(nth_day, numbers))
