"""Emulates Cost Explorer."""

from __future__ import annotations

from gpuyard.sandbox.context import Json


class CostExplorer:
    """An account that has never been billed, and that remembers the status of its cost allocation tags."""

    def __init__(self) -> None:
        self._statuses: dict[str, str] = {}

    def list_cost_allocation_tags(self, region: str, request: Json) -> Json:
        keys = (key for key in request.get("TagKeys", self._statuses) if key in self._statuses)
        return {
            "CostAllocationTags": [
                {"TagKey": key, "Type": "UserDefined", "Status": self._statuses[key]} for key in keys
            ]
        }

    def update_cost_allocation_tags_status(self, region: str, request: Json) -> Json:
        self._statuses |= {tag["TagKey"]: tag["Status"] for tag in request["CostAllocationTagsStatus"]}
        return {"Errors": []}

    def get_cost_and_usage(self, region: str, request: Json) -> Json:
        return {"ResultsByTime": []}
