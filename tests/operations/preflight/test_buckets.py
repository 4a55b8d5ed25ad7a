import pytest

from tests.support.accounts import answer_with
from tests.support.preflight import bucket_with, checks, deployed, results


@pytest.mark.parametrize(
    ("path", "result", "words"),
    [
        ("", "passed", "has files"),
        ("/corpora/books", "passed", "has files"),
        ("/corpora/books/", "passed", "has files"),
        ("/corpora/both", "passed", "has files"),
        ("/corpora/books/train.jsonl", "failed", "the folder that holds it, s3://{}/corpora/books/,"),
        ("/corpora/boks", "warning", "Did you mean s3://{}/corpora/books?"),
        ("/corpora/book", "warning", "Did you mean s3://{}/corpora/books?"),
        ("/Corpora", "warning", "Did you mean s3://{}/corpora?"),
        ("/corpora/unfilled", "warning", "there are no files"),
    ],
)
def test_a_dataset_must_be_a_folder_with_files(empty, path, result, words):
    files = ("corpora/books/train.jsonl", "corpora/books/train.jsonl.sha256", "corpora/both", "corpora/both/a")
    bucket = bucket_with(empty, *files, "corpora/unfilled/", "corpora/unfilled/inner/")
    (check,) = checks(empty, "dataset", storage__datasets={"text": f"s3://{bucket}{path}"})
    assert (check.result, check.detail.startswith("text: ")) == (result, True)
    assert words.format(bucket) in f"{check.detail} {check.fix}"


def test_a_dataset_is_checked_for_a_caller_who_may_list_only_its_folder(empty):
    answer_with(empty.s3, "HeadBucket", "403")
    answer_with(empty.s3, "ListObjectsV2", "AccessDenied", {}, "AccessDenied")
    datasets = {"closed": "s3://corp-data/closed", "empty": "s3://corp-data/empty"}
    assert results(checks(empty, "dataset", storage__datasets=datasets)) == ["unknown", "warning"]


def test_a_deployed_dataset_that_is_an_object_does_not_block_other_edits(empty):
    edits = deployed(empty, storage__datasets={"old": f"s3://{bucket_with(empty, 'a.jsonl')}/a.jsonl"})
    edits["storage__datasets"]["new"] = f"s3://{bucket_with(empty, 'b.jsonl')}/b.jsonl"
    assert results(checks(empty, "dataset", starting=(), **edits)) == ["warning", "failed"]
