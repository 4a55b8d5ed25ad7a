"""FSx imports what a link's bucket already holds in a task of its own."""

import pytest
from botocore.exceptions import ClientError

from tests.support.accounts import unique_name
from tests.support.commands import aws_in, eventually

IMPORT = "IMPORT_METADATA_FROM_REPOSITORY"


class Lustre:
    def __init__(self, sandbox, *keys):
        aws = aws_in(sandbox)
        self.fsx, self.s3, self.bucket = aws.fsx, aws.s3, unique_name()
        self.s3.create_bucket(Bucket=self.bucket)
        for key in keys:
            self.put(key)
        self.id = self.fsx.create_file_system(
            FileSystemType="LUSTRE",
            StorageCapacity=1200,
            SubnetIds=[aws.ec2.describe_subnets()["Subnets"][0]["SubnetId"]],
            LustreConfiguration={"DeploymentType": "PERSISTENT_2"},
        )["FileSystem"]["FileSystemId"]
        self.root = sandbox.folder / "lustre" / self.id

    def put(self, key):
        self.s3.put_object(Bucket=self.bucket, Key=key, Body=b"x")

    def link(self, folder, **more):
        return self.fsx.create_data_repository_association(
            FileSystemId=self.id,
            FileSystemPath=f"/{folder}",
            DataRepositoryPath=f"s3://{self.bucket}/{folder}/",
            S3={"AutoImportPolicy": {"Events": ["NEW", "CHANGED", "DELETED"]}},
            **({"BatchImportMetaDataOnCreate": True} | more),
        )["Association"]

    def tasks(self, *filters):
        named = [{"Name": name, "Values": [value]} for name, value in (("file-system-id", self.id), *filters)]
        found, request = [], {"Filters": named, "MaxResults": 1}
        while True:
            answer = self.fsx.describe_data_repository_tasks(**request)
            found += answer["DataRepositoryTasks"]
            if "NextToken" not in answer:
                return found
            request["NextToken"] = answer["NextToken"]

    def task_that_is(self, lifecycle):
        return eventually(lambda: self.tasks(("task-lifecycle", lifecycle)), pause=0.05)[-1]

    def start_import(self, *paths):
        request = {"Type": IMPORT, "FileSystemId": self.id, "Paths": list(paths), "Report": {"Enabled": False}}
        return self.fsx.create_data_repository_task(**request)["DataRepositoryTask"]

    @property
    def files(self):
        return sorted(str(each.relative_to(self.root)) for each in self.root.rglob("*") if each.is_file())


def test_the_import_starts_after_the_link_is_available_and_takes_time(paced_sandbox):
    lustre = Lustre(paced_sandbox, "data/a", "data/b")
    link = lustre.link("data")
    assert (link["Lifecycle"], link["BatchImportMetaDataOnCreate"]) == ("AVAILABLE", True)
    task = lustre.task_that_is("SUCCEEDED")
    assert link["CreationTime"] < task["CreationTime"] < task["StartTime"] < task["EndTime"]
    assert (task["EndTime"] - link["CreationTime"]).total_seconds() * paced_sandbox.clock.pace >= 299.9
    assert (task["Type"], task["Paths"], task["Status"]["SucceededCount"]) == (IMPORT, [link["DataRepositoryPath"]], 2)
    assert lustre.files == ["data/a", "data/b"]
    lustre.fsx.delete_file_system(FileSystemId=lustre.id)


def test_a_file_system_is_deleting_before_it_is_gone(paced_sandbox):
    lustre = Lustre(paced_sandbox)
    before = paced_sandbox.clock.now()
    lustre.fsx.delete_file_system(FileSystemId=lustre.id)

    def is_gone():
        found = [
            each for each in lustre.fsx.describe_file_systems()["FileSystems"] if each["FileSystemId"] == lustre.id
        ]
        assert all(each["Lifecycle"] == "DELETING" for each in found)
        return not found

    eventually(is_gone, pause=0.05)
    assert paced_sandbox.clock.now() - before >= 120


def test_a_running_import_hides_older_objects_and_blocks_other_tasks_and_deletion(shared_sandbox, inject):
    lustre = Lustre(shared_sandbox, "data/old", "more/old")
    release = inject("hold/import")
    first, second = lustre.link("data"), lustre.link("more")
    lustre.put("data/new")
    assert eventually(lambda: lustre.files) == ["data/new"]
    for link, lifecycle in ((first, "EXECUTING"), (second, "PENDING")):
        (task,) = lustre.tasks(("data-repository-association-id", link["AssociationId"]))
        assert task["Lifecycle"] == lifecycle
    with pytest.raises(ClientError, match="DataRepositoryTaskExecuting"):
        lustre.start_import()
    with pytest.raises(ClientError, match="pending or executing"):
        lustre.fsx.delete_file_system(FileSystemId=lustre.id)
    release()
    eventually(lambda: [t["Lifecycle"] for t in lustre.tasks()] == ["SUCCEEDED"] * 2)
    assert lustre.files == ["data/new", "data/old", "more/old"]
    lustre.fsx.delete_file_system(FileSystemId=lustre.id)


def test_a_failed_import_can_be_repeated_for_a_part_of_a_link(shared_sandbox, inject):
    lustre = Lustre(shared_sandbox, "data/train/a", "data/test/a")
    repair = inject("fail/import", "Access denied")
    lustre.link("data")
    assert lustre.task_that_is("FAILED")["FailureDetails"] == {"Message": "Access denied"}
    assert lustre.files == []
    repair()
    lustre.start_import(f"s3://{lustre.bucket}/data/train/")
    lustre.task_that_is("SUCCEEDED")
    assert lustre.files == ["data/train/a"]
    lustre.fsx.delete_file_system(FileSystemId=lustre.id)


def test_an_import_can_be_cancelled_until_it_has_ended(shared_sandbox, inject):
    lustre = Lustre(shared_sandbox, "data/a")
    inject("hold/import")
    lustre.link("data")
    task = {"TaskId": lustre.task_that_is("EXECUTING")["TaskId"]}
    assert lustre.fsx.cancel_data_repository_task(**task)["Lifecycle"] == "CANCELING"
    lustre.task_that_is("CANCELED")
    assert lustre.files == []
    with pytest.raises(ClientError, match="DataRepositoryTaskEnded"):
        lustre.fsx.cancel_data_repository_task(**task)
    lustre.fsx.delete_file_system(FileSystemId=lustre.id)


def test_a_key_that_is_no_file_name_fails_the_task_but_not_the_other_files(shared_sandbox):
    lustre = Lustre(shared_sandbox, "data/a", "data/b//c", "data/folder/")
    lustre.link("data")
    status = lustre.task_that_is("FAILED")["Status"]
    assert (status["TotalCount"], status["SucceededCount"], status["FailedCount"], lustre.files) == (
        2,
        1,
        1,
        ["data/a"],
    )
    lustre.fsx.delete_file_system(FileSystemId=lustre.id)


def test_nothing_is_imported_unasked_and_a_path_outside_the_links_fails(shared_sandbox):
    lustre = Lustre(shared_sandbox, "data/a")
    lustre.link("data", BatchImportMetaDataOnCreate=False)
    assert lustre.tasks() == []
    lustre.start_import(f"s3://{lustre.bucket}/elsewhere/")
    assert "elsewhere" in lustre.task_that_is("FAILED")["FailureDetails"]["Message"]
    assert lustre.files == []
    lustre.fsx.delete_file_system(FileSystemId=lustre.id)


def test_an_imported_file_has_the_permissions_in_its_objects_metadata(shared_sandbox):
    lustre = Lustre(shared_sandbox, "data/plain")
    lustre.s3.put_object(Bucket=lustre.bucket, Key="data/run.sh", Body=b"x", Metadata={"file-permissions": "0100750"})
    lustre.link("data")
    lustre.task_that_is("SUCCEEDED")
    assert (lustre.files, (lustre.root / "data/run.sh").stat().st_mode) == (["data/plain", "data/run.sh"], 0o100750)
    lustre.fsx.delete_file_system(FileSystemId=lustre.id)
