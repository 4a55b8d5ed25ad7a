"""The profile as it is kept in a deployed stack's template, setup scripts included."""

from __future__ import annotations

import base64
import json
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from pydantic import ValidationError

from gpuyard.profile.model import Profile
from gpuyard.profile.setup_script import read_setup_script
from gpuyard.util.errors import OperationError

METADATA_KEY = "gpuyard:profile"
FORMAT = 1


def encode_sections(profile: Profile, sections: Collection[str] | None = None, *, scripts: bool = False) -> str:
    """One JSON string, so that CloudFormation cannot mistake a key of the user's for a function."""
    data = profile.model_dump(mode="json", exclude_unset=True, exclude_none=True)
    files = {}
    for pool, dumped in zip(profile.compute, data.get("compute", []), strict=True):
        if pool.setup:
            dumped["setup"] = f"{pool.name}-setup"
            files[dumped["setup"]] = base64.b64encode(read_setup_script(pool.setup)).decode()
    kept = {key: value for key, value in data.items() if sections is None or key in sections}
    return json.dumps({"format": FORMAT, "profile": kept, "files": files if scripts else {}}, sort_keys=True)


@dataclass(frozen=True)
class StoredProfile:
    profile: Profile
    files: dict[str, bytes]

    @classmethod
    def decode(cls, whole: str, *overriding_sections: str) -> StoredProfile:
        try:
            parts = [json.loads(text) for text in (whole, *overriding_sections)]
            if any(part["format"] != FORMAT for part in parts):
                raise ValueError("unknown format")
            profile = Profile.model_validate({k: v for part in parts for k, v in part["profile"].items()})
            return cls(profile, {Path(n).name: base64.b64decode(text) for n, text in parts[0]["files"].items()})
        except (ValueError, KeyError, TypeError, ValidationError) as error:
            message = "The profile stored with this cluster cannot be read. If a newer gpuyard deployed it, upgrade."
            raise OperationError(message) from error

    def write(self, folder: Path) -> Path:
        for name, content in self.files.items():
            (folder / name).write_bytes(content)
        file = folder / "profile.json"
        file.write_text(self.profile.model_dump_json(exclude_unset=True, exclude_none=True), encoding="utf-8")
        return file
