"""The cluster's state table in DynamoDB."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, TypeVar

from botocore.exceptions import ClientError

from gpuyard.aws.clients import Aws, error_code
from gpuyard.state.records import FORMAT, HISTORY_PARTITION, Record
from gpuyard.util import codec
from gpuyard.util.errors import OperationError
from gpuyard.util.names import EXPIRY_ATTRIBUTE, PARTITION_KEY, SORT_KEY

R = TypeVar("R", bound=Record)
Item = dict[str, Any]

_PARALLEL_READS = 8


class UnreadableRecordError(OperationError):
    """A record is damaged, or in a format from a later release."""


class MissingTableError(OperationError):
    """The state table has been deleted."""


class ConflictError(OperationError):
    """Someone else wrote the record after it was read."""


@contextlib.contextmanager
def explaining_a_missing_table(name: str) -> Iterator[None]:
    """Turns DynamoDB's error for a missing table into one that says how to recover."""
    try:
        yield
    except ClientError as error:
        if error_code(error) != "ResourceNotFoundException":
            raise
        raise MissingTableError(
            f"The state table {name} has been deleted, so nothing parks this cluster. `gpuyard park CLUSTER --now` "
            "terminates its nodes; `gpuyard up CLUSTER`, `deploy`, `release` and `destroy` create the table again."
        ) from None


def _sort_key(kind: type[Record], name: str) -> str:
    return f"{kind.kind}/{name}"


def _key(kind: type[Record], name: str) -> Item:
    return {PARTITION_KEY: {"S": kind.partition}, SORT_KEY: {"S": _sort_key(kind, name)}}


def _item(record: Record) -> Item:
    return _key(type(record), record.name) | {"format": {"N": str(FORMAT)}, "body": {"S": codec.encode(record)}}


def _named(kind: type[Record], prefix: str) -> Item:
    """Returns the arguments of a query for the records of this kind whose names begin with `prefix`."""
    return {
        "KeyConditionExpression": f"{PARTITION_KEY} = :partition AND begins_with({SORT_KEY}, :prefix)",
        "ExpressionAttributeValues": {":partition": {"S": kind.partition}, ":prefix": {"S": _sort_key(kind, prefix)}},
    }


@dataclass
class Records:
    """A snapshot of records. `save` succeeds only if the record has not changed since it was read."""

    table: StateTable
    items: dict[str, Item]

    def names(self, kind: type[Record]) -> list[str]:
        prefix = _sort_key(kind, "")
        return sorted(key.removeprefix(prefix) for key in self.items if key.startswith(prefix))

    def get(self, kind: type[R], name: str) -> R | None:
        """Returns the record, or None if there is none. Raises UnreadableRecordError if it cannot be decoded."""
        key = _sort_key(kind, name)
        if (item := self.items.get(key)) is None:
            return None
        try:
            if item["format"]["N"] != str(FORMAT):
                raise ValueError(f"it has format {item['format']['N']}, and this gpuyard reads {FORMAT}")
            return codec.decode(kind, item["body"]["S"])
        except (KeyError, ValueError) as error:
            raise UnreadableRecordError(f"The record {key} in {self.table.name} cannot be read: {error}") from error

    def get_if_readable(self, kind: type[R], name: str) -> R | None:
        """Like `get`, but returns None for an unreadable record. Use it only where assuming no record is safe."""
        try:
            return self.get(kind, name)
        except UnreadableRecordError:
            return None

    def readable(self, kind: type[R]) -> list[R]:
        """Returns every record of this kind that can be read."""
        return [record for name in self.names(kind) if (record := self.get_if_readable(kind, name))]

    def save(self, record: Record, *, expires_at: float | None = None) -> None:
        """Writes the record. Raises ConflictError if someone else has changed it since it was read."""
        key = _sort_key(type(record), record.name)
        self.items[key] = self.table.put(record, expires_at=expires_at, condition=self._unchanged(key))

    def save_together(self, saved: Sequence[Record], deleted: Sequence[Record] = ()) -> None:
        """Writes and deletes records in one transaction, so that either all of it happens or nothing does.

        Raises ConflictError as `save` does. Records of the history are not part of a snapshot, and are overwritten.
        """
        puts, written = [], {}
        for record in saved:
            put: Item = {"TableName": self.table.name, "Item": _item(record)}
            if record.partition != HISTORY_PARTITION:
                key = _sort_key(type(record), record.name)
                put |= self._unchanged(key)
                written[key] = put["Item"]
            puts.append({"Put": put})
        keys = (_key(type(record), record.name) for record in deleted)
        self.table.transact([*puts, *({"Delete": {"TableName": self.table.name, "Key": key}} for key in keys)])
        self.items |= written

    def _unchanged(self, key: str) -> Item:
        body = self.items.get(key, {}).get("body")
        if body is None:
            return {"ConditionExpression": "attribute_not_exists(body)"}
        return {"ConditionExpression": "body = :body", "ExpressionAttributeValues": {":body": body}}


@dataclass(frozen=True)
class StateTable:
    """The client of the state table. All its reads are strongly consistent."""

    aws: Aws
    name: str

    def read(self, partition: str) -> Records:
        values = {":partition": {"S": partition}}
        return self._query(KeyConditionExpression=f"{PARTITION_KEY} = :partition", ExpressionAttributeValues=values)

    def read_named(self, kind: type[Record], prefix: str) -> Records:
        """Reads the records of this kind whose names begin with `prefix`."""
        return self._query(**_named(kind, prefix))

    def read_last(self, kind: type[Record], prefix: str, number: int) -> Records:
        """Like `read_named`, but reads only the `number` records whose names sort last."""
        limits = {"MaxItems": number, "PageSize": number}
        return self._query(**_named(kind, prefix), ScanIndexForward=False, PaginationConfig=limits)

    def _query(self, **arguments: Any) -> Records:
        pages = self.aws.dynamodb.get_paginator("query").paginate(TableName=self.name, ConsistentRead=True, **arguments)
        return Records(self, {item[SORT_KEY]["S"]: item for page in pages for item in page["Items"]})

    def read_one(self, kind: type[Record], name: str) -> Records:
        answer = self.aws.dynamodb.get_item(TableName=self.name, Key=_key(kind, name), ConsistentRead=True)
        return Records(self, {_sort_key(kind, name): answer["Item"]} if "Item" in answer else {})

    def get(self, kind: type[R], name: str) -> R | None:
        return self.read_one(kind, name).get(kind, name)

    def get_if_readable(self, kind: type[R], name: str) -> R | None:
        return self.read_one(kind, name).get_if_readable(kind, name)

    def get_many(self, kind: type[R], names: Sequence[str]) -> list[R]:
        """Returns those of the named records that exist and can be read."""
        with ThreadPoolExecutor(_PARALLEL_READS) as threads:
            return list(filter(None, threads.map(lambda name: self.get_if_readable(kind, name), names)))

    def put(self, record: Record, *, expires_at: float | None = None, condition: Item | None = None) -> Item:
        """Writes the record and returns its item. Without a `condition`, it overwrites whatever is there."""
        item = _item(record)
        if expires_at is not None:
            item[EXPIRY_ATTRIBUTE] = {"N": str(int(expires_at))}
        try:
            self.aws.dynamodb.put_item(TableName=self.name, Item=item, **(condition or {}))
        except ClientError as error:
            if error_code(error) != "ConditionalCheckFailedException":
                raise
            # botocore retries a write whose response was lost, and the retry's condition then fails on the first write.
            key = _sort_key(type(record), record.name)
            if self.read_one(type(record), record.name).items.get(key, {}).get("body") != item["body"]:
                raise ConflictError(f"Someone else changed {key} at the same moment. Try again.") from None
        return item

    def transact(self, changes: Sequence[Any]) -> None:
        """Makes all of the changes or none. botocore adds a token, so its retry of a call changes nothing twice."""
        try:
            self.aws.dynamodb.transact_write_items(TransactItems=changes)
        except ClientError as error:
            reasons = {reason.get("Code") for reason in error.response.get("CancellationReasons", [])}
            if reasons & {"ConditionalCheckFailed", "TransactionConflict"}:
                raise ConflictError("Someone else changed the cluster's jobs at the same moment. Try again.") from None
            raise

    def delete(self, kind: type[Record], name: str) -> None:
        self.aws.dynamodb.delete_item(TableName=self.name, Key=_key(kind, name))
