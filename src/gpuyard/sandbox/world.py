"""What the sandbox's parts share."""

from __future__ import annotations

import json
import secrets
import sys
import threading
import time
import traceback
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

import boto3
from botocore.config import Config

from gpuyard.sandbox.settings import ROLE_VARIABLE, Settings, sandbox_environment
from gpuyard.util.clock import Clock

Json = dict[str, Any]


def new_id(prefix: str) -> str:
    return f"{prefix}-{secrets.token_hex(9)[:17]}"


def note(message: str) -> None:
    print(f"sandbox: {message}", file=sys.stderr, flush=True)


@dataclass
class World:
    # What the sandbox signs its own calls with.
    ACCESS_KEY: ClassVar[str] = "sandbox"

    settings: Settings
    folder: Path
    port: int
    clock: Clock
    stopping: threading.Event = field(default_factory=threading.Event)
    # moto's backends are not safe for threads, and DynamoDB's conditional writes must be atomic.
    moto_lock: threading.Lock = field(default_factory=threading.Lock)
    _clients: dict[tuple[str, str], Any] = field(default_factory=dict)
    _session: Any = field(default_factory=lambda: boto3.Session(World.ACCESS_KEY, "testing"))
    _lock: threading.Lock = field(default_factory=threading.Lock)

    @property
    def endpoint(self) -> str:
        return f"http://127.0.0.1:{self.port}"

    def client(self, service: str, region: str) -> Any:
        with self._lock:
            if (service, region) not in self._clients:
                self._clients[service, region] = self._session.client(
                    service,
                    region_name=region,
                    endpoint_url=self.endpoint,
                    config=Config(max_pool_connections=50),
                )
            return self._clients[service, region]

    def call(self, service: str, region: str, operation: str, arguments: Mapping[str, Any]) -> Any:
        """Calls the API with a template's properties, whose numbers may be text. botocore refuses unknown ones."""
        client = self.client(service, region)
        shape = client.meta.service_model.operation_model(client.meta.method_to_api_mapping[operation]).input_shape
        return getattr(client, operation)(**_coerce(arguments, shape))

    def is_held(self, name: str) -> bool:
        """Whether the user holds up an operation, with the file hold/NAME."""
        return (self.folder / "hold" / name).exists()

    def injected_failure(self, name: str) -> str | None:
        """The message with which the user makes an operation fail, in the file fail/NAME."""
        try:
            return (self.folder / "fail" / name).read_text(errors="replace").strip() or f"Injected by fail/{name}"
        except FileNotFoundError:
            return None

    def wait_until(self, condition: Callable[[], object]) -> None:
        while not condition():
            time.sleep(0.05)

    def guest_environment(self, region: str, role: str) -> dict[str, str]:
        environment = sandbox_environment(self.port, region, self.clock)
        return environment | self.settings.guest_environment | {ROLE_VARIABLE: role}

    def repeat(self, seconds: float, step: Callable[[], object]) -> threading.Thread:
        def loop() -> None:
            while not self.stopping.wait(seconds):
                try:
                    step()
                except Exception:
                    if not self.stopping.is_set():
                        note(traceback.format_exc())

        thread = threading.Thread(target=loop, daemon=True)
        thread.start()
        return thread


def _coerce(value: Any, shape: Any) -> Any:
    match shape.type_name:
        case "structure":
            known = shape.members
            return {k: _coerce(v, known[k]) if k in known else v for k, v in value.items() if v is not None}
        case "list":
            return [_coerce(item, shape.member) for item in value]
        case "string":
            return json.dumps(value) if isinstance(value, dict) else str(value)
        case "integer" | "long":
            return int(value)
        case "double" | "float":
            return float(value)
        case "boolean":
            return str(value).lower() == "true"
    return value
