"""Tests the parts of scripts/smoke-aws that need no cluster, or that the sandbox cannot show.

test_smoke.py tests the rest.
"""

import json
import signal
import sys
import tempfile
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest

from gpuyard.aws.metrics import Load
from gpuyard.operations.status_report import NodeStatus
from gpuyard.state.records import PoolState, Release
from gpuyard.util.errors import InputError
from scripts.smoke import clean_up, main, probe
from scripts.smoke.commands import Outcome
from scripts.smoke.observations import Observations, Step
from scripts.smoke.questions import answers
from scripts.smoke.report import redacted, report_text
from tests.support.accounts import answer_with
from tests.support.boto3_only import oldest_python
from tests.support.commands import run

ACCOUNT = "210987654321"
READY = NodeStatus("i-1", "ready", activity="idle")
TRAINED = "starting afresh on 2 ranks (cuda)\nfinal weights: abc\n"
CHECKED = {"problems": [], "groups": [{"gb_per_second": 2.5}]}
NO_CUDNN = CHECKED | {"problems": ["a convolution failed on i-1: CUDNN_STATUS_SUBLIBRARY_VERSION_MISMATCH"]}
TOO_LONG = '{"errorCode": "PathSizeTooLong"}'
OUTSIDE = '{"message": "scratch/outside is in no repository"}'
PASSED, FAILED = Step(True, 1), Step(False, 1)
ON_SAGEMAKER = {"sagemaker": PASSED}


@pytest.mark.parametrize("denied", ["ListBuckets", "GetBucketTagging"])
def test_a_bucket_that_cannot_be_looked_for_fails_the_clean_up(aws, denied, monkeypatch, capsys, tmp_path):
    answers = {"ListBuckets": {"Buckets": [{"Name": "smoke-1-base-x", "CreationDate": 0}]}, denied: "AccessDenied"}
    for operation, answer in answers.items():
        answer_with(aws.s3, operation, answer)
    monkeypatch.setattr(clean_up, "Aws", lambda region: aws)
    monkeypatch.setattr(clean_up, "gpuyard", lambda *arguments, **options: Outcome(True))
    monkeypatch.setattr(signal, "signal", lambda number, handler: None)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    assert not clean_up.clean_up("smoke.json", "smoke-1", "us-east-1")
    assert "The bucket of smoke-1 is left" in capsys.readouterr().err


def test_under_nohup_a_hang_up_is_ignored():
    code = "from scripts.smoke.commands import *; on_signals(give_up); os.kill(os.getpid(), 1); print('on')"
    assert run("nohup", sys.executable, "-c", code).stdout == "on\n"


@pytest.mark.parametrize("arguments", [["--sagemaker"], ["--report", "report.md"]])
def test_the_options_of_the_full_test_are_refused_without_it(arguments, capsys):
    with pytest.raises(SystemExit, match="2"):
        main.read_options(arguments)
    assert "no effect without --full" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["mine.md", "no-folder/report.md"])
def test_a_report_that_could_not_be_written_is_refused_before_anything_is_deployed(name, tmp_path):
    (tmp_path / "mine.md").write_text("mine")
    with pytest.raises(InputError, match="Name another file"):
        main.smoke_test(main.read_options(["--full", "--yes", "--report", str(tmp_path / name)]))
    assert (tmp_path / "mine.md").read_text() == "mine"


@pytest.mark.parametrize(("arguments", "hours_left"), [([], 1), (["--full"], 4)])
def test_credentials_that_would_end_before_the_clean_up_are_refused(arguments, hours_left, monkeypatch):
    expiry = datetime.now(UTC) + timedelta(hours=hours_left)
    monkeypatch.setenv("AWS_CREDENTIAL_EXPIRATION", expiry.isoformat(timespec="seconds"))
    with pytest.raises(InputError, match="Export ones that last longer"):
        main.smoke_test(main.read_options([*arguments, "--yes"]))


def test_temporary_credentials_get_a_warning_unless_they_are_known_to_last(monkeypatch, capsys):
    monkeypatch.setenv("AWS_SESSION_TOKEN", "testing")
    main.check_that_credentials_last(main.read_options(["--full"]))
    assert "must last 6 hours" in capsys.readouterr().err
    monkeypatch.setenv("AWS_CREDENTIAL_EXPIRATION", (datetime.now(UTC) + timedelta(hours=7)).isoformat())
    main.check_that_credentials_last(main.read_options(["--full"]))
    assert capsys.readouterr().err == ""


def test_lustre_counts_towards_the_price_limit(tmp_path):
    def price(*arguments):
        options = main.read_options(["--region", "us-east-1", "--max-usd", "4.2", *arguments])
        settings = main.profile_settings("smoke-1", main.cheapest("us-east-1"), options)
        (profile := tmp_path / "smoke.json").write_text(json.dumps(settings))
        return main.price_sentence(profile, options)

    assert "$4.14 an hour" in price()
    with pytest.raises(InputError, match=r"\$4\.4\d an hour.*higher --max-usd"):
        price("--full")


def test_a_crash_in_a_step_still_cleans_up_and_reports(tmp_path, monkeypatch):
    cleaned = []
    monkeypatch.setattr(main, "clean_up", lambda *arguments: cleaned.append(arguments) is None)
    monkeypatch.setattr(main.Trial, "run_full", lambda *arguments, **options: 1 / 0)
    options = main.read_options(["--full", "--report", str(tmp_path / "report.md")])
    with pytest.raises(ZeroDivisionError):
        main.try_it("smoke.json", "smoke-1", Observations("g6.8xlarge", "us-east-1"), options)
    report = options.report.read_text()
    assert (len(cleaned), "| clean-up | passed |" in report, "ZeroDivisionError" in report) == (1, True, True)


@pytest.mark.parametrize(
    ("failing", "later_steps"),
    [
        ({"unattended park"}, ["manual park", "unattended release", "up"]),
        ({"unattended release"}, ["manual release", "up", "checkpoint read back"]),
        ({"unattended release", "manual release"}, ["manual release"]),
        ({"boot"}, []),
    ],
)
def test_the_user_takes_over_what_the_lambda_cannot_do(failing, later_steps, monkeypatch):
    taken = []
    monkeypatch.setattr(main.Trial, "_step", lambda _, name, action: taken.append(name) or name not in failing)
    for reading in ("_read_prices_and_quotas", "_read_lambda_errors"):
        monkeypatch.setattr(main.Trial, reading, lambda _: None)
    main.Trial("smoke.json", "smoke-1", Observations("g6.8xlarge", "us-east-1")).run_full(sagemaker=False)
    first_failure = min(map(taken.index, failing))
    assert taken[first_failure + 1 :][:3] == later_steps


def test_the_probe_runs_on_the_oldest_python_and_leaves_a_path_that_s3_cannot_take(tmp_path, monkeypatch):
    for folder in ("checkpoints/smoke", "scratch", "work"):
        (tmp_path / folder).mkdir(parents=True)
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("GPUYARD_CHECKPOINT_DIR", str(tmp_path / "checkpoints/smoke"))
    printed = run(oldest_python(), "-I", "-S", probe.__file__, "provoke", "--seconds", 0.01).stdout
    assert json.loads(printed.removeprefix(probe.MARK))["python"].startswith("3.10.")
    (file,) = (path for path in (tmp_path / "work").rglob("*") if path.is_file())
    assert len(str(file.relative_to(tmp_path))) > 1024


@pytest.mark.parametrize(
    ("text", "left"),
    [
        (f"User: arn:aws:sts::{ACCOUNT}:assumed-role/Admin/jo is not authorized", "User: [ARN] is not authorized"),
        (f'{{"role":"arn:aws-cn:iam::{ACCOUNT}:role/x","code":403}}', '{"role":"[ARN]","code":403}'),
        (f"Deploy smoke-1 to {ACCOUNT} in us-east-1?", "Deploy smoke-1 to [ACCOUNT] in us-east-1?"),
        ("the account 2109-8765-4321", "the account [ACCOUNT]"),
        (f"cdk-hnb659fds-assets-{ACCOUNT}-us-east-1 is gone", "[ACCOUNT] is gone"),
        (f"pull {ACCOUNT}.dkr.ecr.us-east-1.amazonaws.com/train:1", "pull [HOST]/train:1"),
        ("go to s3://our-bucket/smoke/ now", "go to [URL] now"),
        ("the bucket smoke-0a1b2c-base-checkpointsbucket1-xyz is kept", "the bucket [BUCKET] is kept"),
        ("i-0abcdef01234abcde and datarepo_fs-0abcdef01234abcde", "[ID] and datarepo_[ID]"),
        ("ip-10-0-3-4:77 [0] NCCL INFO Using ens5:10.0.3.4<0>.", "[HOST]:77 [0] NCCL INFO Using ens5:[ADDRESS]<0>."),
        ("from 203.0.113.9.", "from [ADDRESS]."),
        ("AROAEXAMPLEEXAMPLEAAA:jo by jo@example.com", "[KEY] by [EMAIL]"),
        (f"{Path.home()}/gpuyard/examples", "~/gpuyard/examples"),
    ],
)
def test_whatever_identifies_an_account_is_redacted(text, left):
    assert redacted(text) == left


def test_the_facts_that_the_report_is_for_are_not_redacted():
    text = (
        "6.8.0-1021-aws, 2.15.6, NVIDIA L4, 570.172.08, g6.8xlarge in us-east-1, L-7212CCBC, AccessDenied, 2026-06-15"
    )
    assert redacted(text) == text


def test_every_text_of_the_report_is_redacted_also_where_it_is_cut_and_stays_text():
    secret = f"{'.. ' * 164}{ACCOUNT}"
    seen = Observations(
        "g6.8xlarge",
        "us-east-1",
        steps={"deploy": Step(False, 1, f"{secret}\n# \x1b[31m"), "unattended release": FAILED},
        errors=[secret],
        booted_nodes=[NodeStatus("i-1", "failed", secret)],
        lambda_errors=[secret],
        event_log=[secret],
    )
    report = report_text(seen)
    assert (ACCOUNT[:4] in report, "[ACCOUN" in report, "\n    # \\x1b[31m\n" in report) == (False, True, True)


def answer(words, **observed):
    found = answers(Observations("g6.8xlarge", "us-east-1", **observed))
    (word,) = (each.word for question, each in found.items() if words in question)
    return word


def test_a_run_that_saw_nothing_answers_nothing_and_says_why():
    found = answers(Observations("g6.8xlarge", "us-east-1")).values()
    assert {(each.word, bool(each.evidence)) for each in found} == {("not answered", True)}


def failed_node(detail):
    return {"booted_nodes": [NodeStatus("i-1", "failed", detail)]}


def release(phase, **more):
    return {"release": Release("cluster", phase, 0, 0, **more)}


def not_parked(activity):
    nodes = [NodeStatus("i-1", "ready", activity=activity)]
    return {"steps": {"unattended park": FAILED}, "idle_nodes": nodes, "pool": PoolState("main", "up", 0, "")}


def logged(events, failures):
    return {"steps": {"event log": PASSED}, "event_log": events, "export_failures": failures}


def import_task(lifecycle):
    return {"import_tasks": [{"Type": "IMPORT_METADATA_FROM_REPOSITORY", "Lifecycle": lifecycle}]}


def container(ecc):
    return {"steps": {"container": PASSED}, "container": {"gpus": "", "ecc": ecc, "open_files": 1, "locked_memory": 1}}


def read_back(output):
    return {"training": TRAINED, "resumed_training": output}


@pytest.mark.parametrize(
    ("words", "observed", "expected"),
    [
        ("Lustre module", {"booted_nodes": [READY]}, "yes"),
        ("Lustre module", failed_node("the Lustre client cannot be loaded: modprobe ended with status 1"), "NO"),
        ("Lustre module", failed_node("found 0 of 1 GPUs"), "not answered"),
        ("boto3", failed_node("found 0 of 1 GPUs"), "yes"),
        ("boto3", {"booted_nodes": [NodeStatus("i-1", "launching")]}, "not answered"),
        ("CUDA", {"training": TRAINED}, "yes"),
        ("CUDA", {"training": TRAINED.replace("cuda", "cpu")}, "NO"),
        ("NCCL", {"network_check": CHECKED, "training": "NCCL INFO NET/OFI Selected provider is efa"}, "yes"),
        ("NCCL", {"network_check": CHECKED, "training": "NCCL INFO in other words"}, "not answered"),
        ("NCCL", {"network_check": CHECKED | {"problems": ["NCCL runs over TCP"]}}, "NO"),
        ("NCCL", {"network_check": NO_CUDNN, "training": "NCCL INFO NET/OFI Selected provider is efa"}, "yes"),
        ("cuDNN", {"network_check": NO_CUDNN, "training": TRAINED}, "NO"),
        ("cuDNN", {"network_check": CHECKED, "training": TRAINED}, "yes"),
        ("cuDNN", {"network_check": CHECKED, "training": TRAINED.replace("cuda", "cpu")}, "not answered"),
        ("without a warning", {"booted_nodes": [READY]}, "yes"),
        ("without a warning", {"booted_nodes": [NodeStatus("i-1", "ready", warnings=["Lustre may be slower"])]}, "NO"),
        ("image use EFA", {"sagemaker_training": "NCCL INFO Using network Socket", "steps": ON_SAGEMAKER}, "NO"),
        ("image use EFA", {"sagemaker_training": "", "steps": ON_SAGEMAKER}, "not answered"),
        ("SageMaker upload", {"sagemaker_uploaded": False}, "NO"),
        ("Containers", container("0, 0\n1, [N/A]"), "yes"),
        ("Containers", container("Failed to initialize NVML: Unknown Error"), "NO"),
        ("Containers", {"steps": {"container": FAILED}}, "NO"),
        ("Run Command", {"steps": {"shell": FAILED}}, "NO"),
        ("Run Command", {"steps": {"shell": PASSED}}, "yes"),
        ("own metrics", {"idle_loads": [Load(0.4, 0.09), Load(0, 0)]}, "yes"),
        ("own metrics", {"idle_loads": [Load(0.4, 0.09), Load(0, 0.1)]}, "NO"),
        ("own metrics", {"idle_loads": []}, "not answered"),
        ("thresholds", not_parked("active"), "NO"),
        ("thresholds", not_parked("idle"), "yes"),
        ("park an idle pool", not_parked("active"), "not answered"),
        ("park an idle pool", not_parked("idle"), "NO"),
        ("export queue", {"export_queue": {1: 0, 14: 0}}, "yes"),
        ("export queue", {"export_queue": {}}, "NO"),
        ("empty list", release("done", task_id="task-1"), "yes"),
        ("empty list", release("blocked", problem="it timed out", problem_kind="export-not-paused"), "NO"),
        ("empty list", release("blocked", problem="it timed out", problem_kind="no-queue-metric"), "not answered"),
        ("import tasks", import_task("SUCCEEDED"), "yes"),
        ("import tasks", import_task("EXECUTING"), "NO"),
        ("import tasks", {"import_tasks": []}, "NO"),
        ("read back", read_back("resumed from step 20 on 2 ranks\nfinal weights: abc"), "yes"),
        ("read back", read_back("resumed from step 20 on 2 ranks\nfinal weights: def"), "NO"),
        # Training again gives the same weights, and is no proof.
        ("read back", read_back(TRAINED), "NO"),
        ("read back", read_back("pip failed"), "not answered"),
        ("logging on", logged([], []), "NO"),
        ("logging on", logged([TOO_LONG], []), "yes"),
        ("harmless events", logged([TOO_LONG, OUTSIDE], [TOO_LONG]), "yes"),
        ("harmless events", logged([TOO_LONG, OUTSIDE], []), "NO"),
        ("harmless events", logged([TOO_LONG, OUTSIDE], [TOO_LONG, OUTSIDE]), "NO"),
        ("Pricing", {"prices_found": {"ebs gp3": True, "s3 standard": False}}, "NO"),
        ("spot quota", {"spot_quotas": ["L-C4BD4855: All P5 Spot Instance Requests"]}, "yes"),
        ("spot quota", {"spot_quotas": ["L-7212CCBC: All P Spot Instance Requests"]}, "NO"),
    ],
)
def test_an_answer_follows_from_what_was_observed(words, observed, expected):
    assert answer(words, **observed) == expected
