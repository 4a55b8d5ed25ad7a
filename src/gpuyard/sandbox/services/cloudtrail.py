"""Emulates CloudTrail, which the CDK CLI searches for the cause of a failed deploy."""

from __future__ import annotations

from gpuyard.sandbox.context import Json


class CloudTrail:
    """An event history that is always empty."""

    def lookup_events(self, region: str, request: Json) -> Json:
        return {"Events": []}
