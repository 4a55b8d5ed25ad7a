"""Words the warning that a profile differs from its deployed cluster."""

from __future__ import annotations

import shlex
from pathlib import Path
from typing import TYPE_CHECKING

from gpuyard.profile.findings import printable
from gpuyard.profile.update_policy import Effect
from gpuyard.util.wording import listing

if TYPE_CHECKING:
    from gpuyard.operations.deploy_edits import Edits

_MOST_KEYS = 6
# These commands take some edits straight from the file. Naming them makes the warning true for every command.
_WITHOUT_A_DEPLOY = {
    Effect.UP: "`up` takes `nodes` from the file",
    Effect.NEXT_JOB: "`run` takes a SageMaker job's settings from the file",
}


def edits_warning(file: Path, edits: Edits) -> str | None:
    """Returns the warning for the result of a comparison, or None if there is nothing to say."""
    name, argument = printable(str(file)), printable(shlex.quote(str(file)))
    if edits == "invalid profile":
        return f"warning: {name} has errors, so it only names the cluster here. See `gpuyard validate {argument}`."
    if edits == "timed out":
        return f"warning: AWS was too slow to compare {name} with what is deployed. See `gpuyard diff {argument}`."
    if not edits:
        return None
    keys = [change.key for change in edits]
    if len(keys) > _MOST_KEYS:
        keys[_MOST_KEYS - 1 :] = [f"{len(keys) - _MOST_KEYS + 1} more keys"]
    exceptions = [text for effect, text in _WITHOUT_A_DEPLOY.items() if any(each.effect is effect for each in edits)]
    but = f", except that {listing(exceptions, 'and')}" if exceptions else ""
    return (
        f"warning: {name} differs from what is deployed in {listing(keys, 'and')}. "
        f"Edits have no effect until they are deployed{but}. See `gpuyard diff {argument}`."
    )
