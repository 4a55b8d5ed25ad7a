import dataclasses
import json

import pytest

from gpuyard.state.history import HistoryEntry
from gpuyard.state.records import PoolState
from gpuyard.state.table import ConflictError, StateTable, UnreadableRecordError
from gpuyard.util.codec import encode
from tests.support.accounts import make_table, unique_name

STATE = PoolState("main", "up", 1000.0, "first deployed")


@pytest.fixture
def table(aws):
    make_table(aws, name := unique_name())
    return StateTable(aws, name)


def put_raw(table, body, version="1"):
    item = {"pk": {"S": "control"}, "sk": {"S": "pool/main"}, "format": {"N": version}, "body": {"S": body}}
    table.aws.dynamodb.put_item(TableName=table.name, Item=item)


def test_a_record_in_format_one_opens_even_with_keys_from_a_later_release(table):
    put_raw(table, '{"name":"main","mode":"up","since":1000,"reason":"first deployed","added_later":1}')
    assert table.read("control").get(PoolState, "main") == STATE


@pytest.mark.parametrize(
    ("body", "version"),
    [
        ("{", "1"),
        ("[]", "1"),
        ('{"name":"main"}', "1"),
        ('{"name":"main","mode":"up","since":"soon","reason":""}', "1"),
        ("{}", "2"),
    ],
)
def test_a_damaged_or_newer_record_is_an_error_and_never_a_default(table, body, version):
    put_raw(table, body, version)
    with pytest.raises(UnreadableRecordError, match="pool/main"):
        table.read("control").get(PoolState, "main")


@pytest.mark.parametrize("exists", [False, True])
def test_of_two_writers_the_second_loses(table, exists):
    if exists:
        table.put(STATE)
    first, second = table.read("control"), table.read("control")
    first.save(dataclasses.replace(STATE, reason="first"))
    with pytest.raises(ConflictError):
        second.save(dataclasses.replace(STATE, reason="second"))
    first.save(dataclasses.replace(STATE, reason="first again"))
    assert table.read("control").get(PoolState, "main").reason == "first again"


def test_records_that_are_saved_together_change_together_or_not_at_all(table):
    other = dataclasses.replace(STATE, name="other")
    table.put(doomed := HistoryEntry("doomed"))
    late, records = table.read("control"), table.read("control")
    records.save_together([STATE, HistoryEntry("first")])
    with pytest.raises(ConflictError):
        late.save_together([other, STATE.parked(2000, "hand", "late"), HistoryEntry("late")], deleted=[doomed])
    assert (table.read("control").readable(PoolState), late.names(PoolState)) == ([STATE], [])
    records.save_together([other, parked := STATE.parked(2000, "hand", "in time")], deleted=[doomed])
    assert table.read("control").readable(PoolState) == [parked, other]
    assert table.read("history").names(HistoryEntry) == ["first"]


def test_a_write_that_is_repeated_is_no_conflict(table):
    first, repeat = table.read("control"), table.read("control")
    first.save(STATE)
    repeat.save(STATE)
    assert repeat.get(PoolState, "main") == STATE


def test_what_a_later_release_has_added_survives_a_rewrite(table):
    stop = {"id": "1", "deadline": 1, "reason": "", "signal": "USR1"}
    put_raw(table, json.dumps(json.loads(encode(STATE)) | {"stop": stop, "queue": {"depth": 3}}))
    records = table.read("control")
    records.save(dataclasses.replace(records.get(PoolState, "main"), reason="held"))
    body = json.loads(table.read("control").items["pool/main"]["body"]["S"])
    assert (body["stop"], body["queue"], body["reason"]) == (stop, {"depth": 3}, "held")
    records.save(records.get(PoolState, "main").parked(2000, "hand", "parked manually"))
    assert json.loads(table.read("control").items["pool/main"]["body"]["S"])["queue"] == {"depth": 3}


def test_a_later_releases_decision_is_only_for_show_and_leaves_the_record_readable(table):
    put_raw(table, json.dumps(json.loads(encode(STATE)) | {"decision": {"action": "drain", "reason": ""}}))
    assert table.read("control").get(PoolState, "main") == STATE
