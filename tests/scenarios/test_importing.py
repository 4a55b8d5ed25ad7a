"""No node starts before Lustre has imported the list of files from S3."""

import pytest

from tests.support.commands import eventually

pytestmark = pytest.mark.full

IMPORTING = "Waiting: Lustre is importing"


def test_a_first_deploy_leaves_the_start_to_the_lambda(site):
    finish = site.fault("hold/import")
    site.gpuyard("deploy")
    site.await_passes(2)
    assert (site.nodes, "when Lustre has imported" in " ".join(site.gpuyard("status").report.split())) == (0, True)
    finish()
    eventually(lambda: site.nodes == 1)


@pytest.mark.parametrize("verb", ["up", "run"])
def test_after_a_release_a_command_waits_until_the_checkpoint_is_there(site, verb):
    site.start()
    site.gpuyard("release")
    finish = site.fault("hold/import")

    def after_some_passes():
        site.await_passes(2)
        assert (site.nodes, (site.fsx / "checkpoints/step-1").exists()) == (0, False)
        finish()

    site.gpuyard(verb, on={IMPORTING: after_some_passes})
    assert (site.nodes, (site.fsx / "checkpoints/step-1").read_text()) == (1, "weights")


@pytest.mark.parametrize("repaired", [True, False])
def test_a_failed_import_is_repeated_or_accepted(site, repaired):
    site.start()
    site.gpuyard("release")
    repair = site.fault("fail/import", "Access denied")
    refusal = site.gpuyard("up", expect=1).text
    assert ("Access denied" in refusal, site.nodes) == (True, 0)
    eventually(lambda: any("Files are missing on /fsx" in alert for alert in site.alerts))
    if repaired:
        repair()
        site.follow(site.problem("Access denied"))
    else:
        site.follow(refusal)
    assert (site.nodes, site.problems, (site.fsx / "checkpoints/step-1").exists()) == (1, [], repaired)
    site.destroy()


def test_a_release_waits_for_an_import_and_says_how_to_end_it(site):
    site.fault("hold/import")
    site.gpuyard("deploy")

    def cancel_the_tasks():
        for task in site.clients.file_systems.tasks(site.stack("lustre").outputs["FileSystemId"]):
            site.aws.fsx.cancel_data_repository_task(TaskId=task.id)

    site.gpuyard("destroy", on={"aws fsx cancel-data-repository-task": cancel_the_tasks})
    site.assert_gone()
