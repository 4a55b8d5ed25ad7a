"""The layout of the network interfaces that a node is launched with."""

from __future__ import annotations

from typing import Literal, NamedTuple

from gpuyard.hardware.catalog import InstanceType


class Interface(NamedTuple):
    """One network interface: its network card index, its device index and its interface type."""

    card: int
    device: int
    kind: Literal["interface", "efa", "efa-only"]


def interface_layout(instance_type: InstanceType, *, efa: bool) -> list[Interface]:
    """Returns a node's interfaces: with `efa`, one EFA on every card that supports it. Only one has an IP address."""
    cards = instance_type.efa_cards if efa else []
    if 0 in cards:
        # Device 1 on the other cards is the layout that is known to launch in an Auto Scaling group.
        return [Interface(0, 0, "efa"), *(Interface(card, 1, "efa-only") for card in cards[1:])]
    # Where card 0 does not support EFA (p6-b300), the EC2 guide gives device 0 on each of the others.
    return [Interface(0, 0, "interface"), *(Interface(card, 0, "efa-only") for card in cards)]
