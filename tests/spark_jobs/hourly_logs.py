"""A small log with a folder for each hour."""

from tests.support.project import DAY1_START

HOURLY_SOURCE = {"path": "events/dt={dt}/hour={hour}", "time": "ts"}


def write_hours(project, day, marker="_SUCCESS", hours=range(24), folder="events"):
    """Writes five events for each of the hours, and the marker beside them. Returns the project."""
    start = DAY1_START + 86_400 * (int(day[-2:]) - 1)
    for hour in hours:
        lines = "".join(f"{start + 3600 * hour + n},{day}-{hour}-{n},{(hour * 5 + n) % 40},{n % 2}\n" for n in range(5))
        project.write(f"{folder}/dt={day}/hour={hour:02d}/part.csv", "ts,event,user,clicked\n" + lines)
        if marker:
            project.write(f"{folder}/dt={day}/hour={hour:02d}/{marker}", "")
    return project
