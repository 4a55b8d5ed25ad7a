"""The alert keys that the first release made out of its messages. They are a stored format, and are never reworded.

Its Lambda can take turns with a newer CLI on the same record of sent alerts. If the two disagreed about an event's
key, each would take the other's alert for unsent, and would send it again every minute.
"""

UNAVAILABLE_ASSOCIATION_KEY = "link/the link of /fsx/{folder} to S3 is {state}"
EXPORT_SWITCHED_ON_KEY = "link/automatic export of /fsx/{folder} was off, and is switched on again"
# By the first part of the prefix that the affected alerts' keys have.
_DAMAGE_KEYS = {
    "pool": "damage/the pool {name}",
    "job": "damage/the job of {name}",
    "training": "damage/the SageMaker job {name}",
    "cap": "damage/the month's spend",
    "release": "damage/the release",
}


def damage_key(alert_prefix: str) -> str:
    """The key of the alert about an unreadable record, given the prefix of the alerts that depend on the record."""
    kind, _, name = alert_prefix.rstrip("/").partition("/")
    return _DAMAGE_KEYS.get(kind, "damage/{kind}/{name}").format(kind=kind, name=name)


def release_problem_key(problem: str) -> str:
    """The key that the first release gives the alert about a release with this stored problem."""
    return f"release/problem/{' '.join(problem.split()[:5])}"
