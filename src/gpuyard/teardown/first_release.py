"""The alert keys that the first release made out of its messages. They are a stored format, and are never reworded.

Its Lambda can take turns with a newer CLI on the same record of sent alerts. If the two disagreed about an event's
key, each would take the other's alert for unsent, and would send it again every minute.
"""

UNAVAILABLE_ASSOCIATION_KEY = "link/the link of /fsx/{folder} to S3 is {state}"
EXPORT_SWITCHED_ON_KEY = "link/automatic export of /fsx/{folder} was off, and is switched on again"


def release_problem_key(problem: str) -> str:
    """The key that the first release gives the alert about a release with this stored problem."""
    return f"release/problem/{' '.join(problem.split()[:5])}"
