"""Encodes and decodes the copy of the profile, with its setup scripts, that a deployed stack's template stores."""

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
    """Encodes the named top-level sections, or all of them, and with `scripts` the setup scripts too.

    The result is one JSON string, so that CloudFormation cannot mistake a user's key for an intrinsic function.
    """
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
    """A profile that was read back from a stack, with the contents of its setup scripts by file name."""

    profile: Profile
    files: dict[str, bytes]

    @classmethod
    def decode(cls, complete: str, *overriding_sections: str) -> StoredProfile:
        """Decodes the base stack's complete profile, replacing the sections that another stack has stored."""
        try:
            parts = [json.loads(text) for text in (complete, *overriding_sections)]
            if any(part["format"] != FORMAT for part in parts):
                raise ValueError("unknown format")
            profile = Profile.model_validate({k: v for part in parts for k, v in part["profile"].items()})
            return cls(profile, {Path(n).name: base64.b64decode(text) for n, text in parts[0]["files"].items()})
        except (ValueError, KeyError, TypeError, ValidationError) as error:
            message = "The profile stored with this cluster cannot be read. If a newer gpuyard deployed it, upgrade."
            raise OperationError(message) from error

    def write(self, folder: Path) -> Path:
        """Writes the profile and its scripts into a folder, and returns the profile's path."""
        for name, content in self.files.items():
            (folder / name).write_bytes(content)
        file = folder / "profile.json"
        file.write_text(self.profile.model_dump_json(exclude_unset=True, exclude_none=True), encoding="utf-8")
        return file
