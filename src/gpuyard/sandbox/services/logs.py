"""Emulates the logStreamNamePrefix parameter of FilterLogEvents, which moto ignores."""

from __future__ import annotations

from gpuyard.sandbox.context import Json, SandboxContext

PREFIX = "logStreamNamePrefix"


class Logs:
    """Gets the events from moto, and filters them by the names of their log streams."""

    def __init__(self, context: SandboxContext) -> None:
        self._context = context

    def filter_log_events(self, region: str, request: Json) -> Json:
        prefix = request.pop(PREFIX)
        response = self._context.client("logs", region).filter_log_events(**request)
        events = [event for event in response["events"] if event["logStreamName"].startswith(prefix)]
        return {"events": events, **({"nextToken": response["nextToken"]} if response.get("nextToken") else {})}
