"""Reads NVIDIA's Xid messages in the kernel's log. https://docs.nvidia.com/deploy/xid-errors/ explains the codes."""

from __future__ import annotations

import re

# EKS and PCS take a node out of service for these codes. Others, such as 13, 31 and 43, are the program's own errors.
FATAL_XIDS = frozenset((46, 48, 54, 62, 63, 64, 74, 79, 95, 109, 110, 119, 120, 136, 140, 142, 143, 151, 155, 156, 158))
# These are Blackwell's NVLink errors. Each message says whether it is "Fatal" or "Nonfatal".
_NVLINK_XIDS = range(144, 151)
# This code reports each change of the recovery action that the driver wants for a GPU, including a change to none.
_RECOVERY_XID = 154
_NO_ACTION, _DRAIN_PEER_TRAFFIC = 0, 3

_XID = re.compile(r"NVRM: Xid \(?(?P<gpu>.*?)\)?: (?P<code>\d+),(?P<text>.*)")
_NEW_ACTION = re.compile(r" to 0x(?P<number>[0-9a-fA-F]+) \((?P<name>[^)]*)\)")


def fatal_xid(kernel_log: str) -> str | None:
    """Describes the first message after which a GPU needs a reset, a reboot or a repair."""
    for message in _XID.finditer(kernel_log):
        code = int(message["code"])
        if code in FATAL_XIDS or (code in _NVLINK_XIDS and "Fatal" in message["text"].split()):
            return f"a GPU has reported Xid {code}"
    actions = _recovery_actions(kernel_log)
    return next((text for action, text in actions if action not in (_NO_ACTION, _DRAIN_PEER_TRAFFIC)), None)


def draining_xid(kernel_log: str) -> str | None:
    """Describes a GPU that has stopped its traffic with other GPUs, and may yet recover without a reset."""
    return next((text for action, text in _recovery_actions(kernel_log) if action == _DRAIN_PEER_TRAFFIC), None)


def _recovery_actions(kernel_log: str) -> list[tuple[int, str]]:
    """Returns each GPU's latest recovery action, as its number and a description."""
    latest = {}
    for message in _XID.finditer(kernel_log):
        if int(message["code"]) == _RECOVERY_XID and (action := _NEW_ACTION.search(message["text"])):
            text = f"a GPU has reported Xid {_RECOVERY_XID} ({action['name']})"
            latest[message["gpu"]] = int(action["number"], 16), text
    return list(latest.values())
