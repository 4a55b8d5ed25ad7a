"""Emulates STS's answer to "who am I?", so that several people can share a sandbox."""

from __future__ import annotations

import re
from dataclasses import dataclass

from gpuyard.sandbox.context import Json
from gpuyard.sandbox.protocol import PASS_TO_MOTO
from gpuyard.sandbox.settings import ACCOUNT

# moto knows the users and roles to which it has given such a key.
_ISSUED_KEY = re.compile(r"A[KS]IA[A-Z0-9]+")


@dataclass(frozen=True)
class Sts:
    """Takes any other access key id for an IAM user's name, as with `AWS_ACCESS_KEY_ID=ana`."""

    access_key: str

    def get_caller_identity(self, region: str, request: Json) -> object:
        if _ISSUED_KEY.fullmatch(self.access_key):
            return PASS_TO_MOTO
        return {"Account": ACCOUNT, "Arn": f"arn:aws:iam::{ACCOUNT}:user/{self.access_key}", "UserId": self.access_key}
