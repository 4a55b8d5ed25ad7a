"""The operation record, with which a command that changes stacks makes releases and other commands wait."""

import signal
import time

import pytest

from gpuyard.state.operation import EXPIRES_AFTER, begin_operation, current_operation, kept_in_force
from gpuyard.state.table import StateTable
from gpuyard.util.errors import OperationError
from tests.support.accounts import make_table, unique_name
from tests.support.commands import eventually


@pytest.fixture
def table(aws):
    make_table(aws, name := unique_name())
    return StateTable(aws, name)


@pytest.fixture
def ignoring_ctrl_c():
    """Ignores SIGINT, like a command that a script has started in the background."""
    earlier = signal.signal(signal.SIGINT, signal.SIG_IGN)
    yield
    signal.signal(signal.SIGINT, earlier)


def in_force(table, later=0):
    return current_operation(table.read("control"), time.time() + later) is not None


def test_it_lapses_by_itself_and_one_from_a_wrong_clock_does_not_count(table):
    begin_operation(table.read("control"), "up", time.time())
    assert [in_force(table, later) for later in (0, EXPIRES_AFTER, -86400)] == [True, False, False]


def test_it_is_renewed_while_the_command_works_and_ends_with_it(table):
    records = table.read("control")
    with pytest.raises(ZeroDivisionError), kept_in_force(records, begin_operation(records, "up", time.time() - 20)):
        1 / (not eventually(lambda: in_force(table, later=EXPIRES_AFTER - 15)))
    assert not in_force(table)


def test_a_command_whose_record_has_lapsed_is_stopped(table, ignoring_ctrl_c):
    records = table.read("control")
    operation = begin_operation(records, "deploy", time.time() - EXPIRES_AFTER)
    with (
        pytest.raises(OperationError, match="`gpuyard deploy` lost contact with AWS"),
        kept_in_force(records, operation),
    ):
        time.sleep(120)
