from datetime import datetime

import pytest

from gpuyard.profile import KeepWarm
from gpuyard.state.records import Spend
from gpuyard.teardown.spend import accrue, cap_time
from gpuyard.util.durations import duration_text, parse_duration


def utc(text):
    return datetime.fromisoformat(f"{text}Z").timestamp()


def hours(days, start, end, zone="Europe/Berlin"):
    return KeepWarm(days=days, from_=start, to=end, timezone=zone).hours


@pytest.mark.parametrize(
    ("warm", "moment", "ends"),
    [
        (hours("mon-fri", "08:00", "19:00"), "2027-01-04T06:59", None),
        (hours("mon-fri", "08:00", "19:00"), "2027-01-04T07:00", "2027-01-04T18:00"),
        (hours("mon-fri", "08:00", "19:00"), "2027-01-04T18:00", None),
        (hours("mon-fri", "08:00", "19:00"), "2027-07-05T06:00", "2027-07-05T17:00"),
        (hours("mon-fri", "08:00", "19:00"), "2027-01-09T12:00", None),
        # Friday night runs into Saturday, and Sunday night is not Monday's.
        (hours("mon-fri", "22:00", "06:00"), "2027-01-09T03:00", "2027-01-09T05:00"),
        (hours("mon-fri", "22:00", "06:00"), "2027-01-04T03:00", None),
        # The night on which 02:00 to 03:00 is skipped, and the one on which it is repeated.
        (hours("sat", "22:00", "06:00"), "2027-03-28T03:59", "2027-03-28T04:00"),
        (hours("sat", "22:00", "06:00"), "2027-10-31T04:59", "2027-10-31T05:00"),
        (hours("sun", "02:30", "04:00"), "2027-03-28T01:00", "2027-03-28T02:00"),
        (hours("sun", "00:00", "02:30"), "2027-10-31T00:45", "2027-10-31T01:30"),
        (hours("fri-mon", "0:00", "24:00", "Pacific/Auckland"), "2027-01-03T11:00", "2027-01-04T11:00"),
        (hours(["Tuesday", "thu"], "09:00", "10:00", "Asia/Kolkata"), "2027-01-05T03:30", "2027-01-05T04:30"),
    ],
)
def test_keep_warm_follows_the_local_clock(warm, moment, ends):
    assert warm.end_of_span(utc(moment)) == (ends and utc(ends))


def test_whole_days_join_up():
    monday = utc("2027-01-04T12:00")
    assert hours("mon-fri", "00:00", "24:00", "UTC").first_moment_outside(monday) == utc("2027-01-09T00:00")
    assert hours("mon-sun", "00:00", "24:00", "UTC").first_moment_outside(monday) is None


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("30m", 1800), ("1h30m", 5400), ("1h 30 min", 5400), ("1.5h", 5400), ("3 days", 259200), ("2W", 1209600)]
    + [(bad, None) for bad in ("", "30", "h", "1M", "1mo", "1,5h", "1.000h", "-5m", "5m ago")],
)
def test_lengths_of_time_are_read_or_refused(text, seconds):
    assert parse_duration(text) == seconds


def test_lengths_of_time_are_written_short():
    assert [duration_text(s) for s in (0, 45, 1800, 5400, 86460, 259200)] == ["0s", "45s", "30m", "1h 30m", "1d", "3d"]


def test_a_new_utc_month_starts_from_nothing():
    spend = accrue(Spend("cluster", "2026-12", 9000, 120, utc("2026-12-31T23:59:30")), 120, utc("2027-01-01T00:00:30"))
    assert (spend.month, spend.usd) == ("2027-01", 1)


@pytest.mark.parametrize(("before", "after", "counted"), [(100, 100, 1000), (100, 0, 0), (0, 100, 0)])
def test_an_outage_counts_only_what_surely_ran(before, after, counted):
    spend = Spend("cluster", "2027-01", 0, before, utc("2027-01-04T00:00"))
    assert accrue(spend, after, utc("2027-01-04T10:00")).usd == counted


def test_a_clock_that_is_behind_loses_nothing():
    spend = Spend("cluster", "2027-01", 50, 100, utc("2027-01-01T00:30"))
    assert accrue(spend, 100, utc("2026-12-31T23:00")) == spend


def test_a_cap_that_the_month_ends_before_is_not_due():
    assert cap_time(Spend("cluster", "2027-01", 900, 10, utc("2027-01-31T20:00")), 1000) is None
