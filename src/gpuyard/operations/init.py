"""`gpuyard init` and `gpuyard advise --write`: write a profile to start from."""

from __future__ import annotations

import tempfile
from pathlib import Path

from gpuyard.profile import ProfileError
from gpuyard.profile.loader import load_with_warnings
from gpuyard.profile.starter import starter_profile
from gpuyard.util.errors import InputError


def write_starter(file: Path, *, name: str, region: str, instance_type: str, nodes: int, zone: str | None) -> None:
    """Writes a valid profile to a new file. If the values do not give one, the error names the options at fault."""
    text = starter_profile(name=name, region=region, instance_type=instance_type, nodes=nodes, zone=zone)
    with tempfile.TemporaryDirectory() as folder:
        draft = Path(folder, "draft.yaml")
        draft.write_text(text, encoding="utf-8")
        try:
            load_with_warnings(draft)
        except ProfileError as error:
            # The zone is derived from the type and the region, so a missing zone is not reported if those are wrong.
            findings = [f for f in error.findings if f.rule != "one-network"] or error.findings
            lines = (f"--{str(f.path[-1]).replace('_', '-')}: {f.problem}. {f.fix}" for f in findings)
            raise InputError("\n".join(lines)) from None
    try:
        with file.open("x", encoding="utf-8") as stream:
            stream.write(text)
    except OSError as error:
        raise InputError(f"Cannot write {file}: {error.strerror}. Name another file.") from None
