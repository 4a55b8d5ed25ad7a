"""Reads the state and the dates of Capacity Reservations and Capacity Blocks."""

from __future__ import annotations

from dataclasses import dataclass

from botocore.exceptions import ClientError

from gpuyard.aws.clients import Aws, error_code
from gpuyard.util.durations import MINUTE

# EC2 starts terminating the nodes this long before the block's end.
_RECLAIM_SECONDS = 30 * MINUTE


@dataclass(frozen=True)
class Reservation:
    """A Capacity Reservation or a Capacity Block. `ends_at` is infinite if it has no end date."""

    state: str
    starts_at: float
    ends_at: float

    @property
    def reclaimed_at(self) -> float:
        return self.ends_at - _RECLAIM_SECONDS

    @property
    def ahead(self) -> bool:
        """Whether the reservation has yet to begin."""
        return self.state in ("scheduled", "payment-pending", "pending", "assessing", "delayed")

    @property
    def ended(self) -> bool:
        """Whether the reservation is over: nothing can launch into it, and remaining instances bill on demand."""
        return self.state not in ("active", "unavailable") and not self.ahead


# EC2 forgets a reservation some time after its end, and hides one that is no longer shared with the account.
_UNLISTED = Reservation("no longer listed", 0, float("inf"))


@dataclass(frozen=True)
class Reservations:
    """The client of EC2's Capacity Reservations, which include Capacity Blocks."""

    aws: Aws

    def find(self, reservation_id: str) -> Reservation:
        try:
            listed = self.aws.ec2.describe_capacity_reservations(CapacityReservationIds=[reservation_id])[
                "CapacityReservations"
            ]
        except ClientError as error:
            if not error_code(error).endswith("NotFound"):
                raise
            return _UNLISTED
        if not listed:
            return _UNLISTED
        found = listed[0]
        ends_at = found["EndDate"].timestamp() if "EndDate" in found else float("inf")
        return Reservation(found["State"], found["StartDate"].timestamp(), ends_at)
