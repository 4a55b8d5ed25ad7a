"""Renders the user data script, which EC2 runs on a new node."""

from __future__ import annotations

from pathlib import Path

from gpuyard.node.config import NodeConfig
from gpuyard.util import codec


def render_user_data(config: NodeConfig) -> str:
    """Returns user_data.sh with the installer and the node's configuration filled in."""
    script = Path(__file__).with_name("user_data.sh").read_text(encoding="utf-8")
    installer = Path(__file__).with_name("install.py").read_text(encoding="utf-8").rstrip()
    # The configuration goes in last, so that nothing in it is taken for a placeholder.
    return script.replace("@INSTALLER@", installer).replace("@CONFIG@", codec.encode(config))
