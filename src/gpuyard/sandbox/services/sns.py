"""Emulates publishing to SNS."""

from __future__ import annotations

import json
import uuid

from gpuyard.sandbox.context import Json, SandboxContext, print_notice


class Sns:
    """Prints each message that would have been sent by email, and appends it to alerts.jsonl."""

    def __init__(self, context: SandboxContext) -> None:
        self._context = context

    def publish(self, region: str, request: Json) -> Json:
        self._context.client("sns", region).get_topic_attributes(TopicArn=request["TopicArn"])
        with (self._context.folder / "alerts.jsonl").open("a", encoding="utf-8") as file:
            file.write(json.dumps(request) + "\n")
        print_notice(
            f"alert to {request['TopicArn'].rpartition(':')[2]}\n    " + request["Message"].replace("\n", "\n    ")
        )
        return {"MessageId": str(uuid.uuid4())}
