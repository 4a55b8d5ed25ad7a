"""Machine images, which a profile gives as a preset's name, an AMI id or an SSM path."""

from __future__ import annotations

import re
from dataclasses import dataclass

_DEEP_LEARNING = "/aws/service/deeplearning/ami/x86_64/{}/latest/ami-id"

# A preset's release notes must list boto3 and Python 3.10 or later, which the node agent needs.
PRESETS = {
    "base-ubuntu-24.04": _DEEP_LEARNING.format("base-oss-nvidia-driver-gpu-ubuntu-24.04"),
    "base-ubuntu-22.04": _DEEP_LEARNING.format("base-oss-nvidia-driver-gpu-ubuntu-22.04"),
}
DEFAULT_IMAGE = "base-ubuntu-24.04"
# The presets' snapshots are this large, and EC2 refuses a smaller root volume.
PRESET_SNAPSHOT_GIB = 75
DEFAULT_ROOT_VOLUME_GIB = 200


@dataclass(frozen=True)
class Image:
    """A machine image, given by either its AMI id or the SSM parameter that holds the id."""

    ami_id: str | None
    parameter: str | None

    @property
    def usual_root_device(self) -> str:
        amazon_linux = re.search("amazon-linux|al2023", self.parameter or "")
        return "/dev/xvda" if amazon_linux else "/dev/sda1"


def find_image(text: str) -> Image | None:
    """Returns the image that a preset's name, an AMI id or an SSM path stands for, or None for any other text."""
    if text in PRESETS:
        return Image(None, PRESETS[text])
    if re.fullmatch(r"ami-([0-9a-f]{8}|[0-9a-f]{17})", text):
        return Image(text, None)
    if len(text) <= 1011 and re.fullmatch(r"(/[A-Za-z0-9_.-]+)+", text):
        return Image(None, text)
    return None
