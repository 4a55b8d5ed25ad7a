"""gpuyard's internal modules by today's names, whichever of the release and today's code is installed.

The scripts that describe gpuyard run under both, and these modules have moved since the release.
"""

import importlib
import importlib.util

_IS_THE_RELEASE = importlib.util.find_spec("gpuyard.state") is None


def _module(today, in_the_release):
    return importlib.import_module(f"gpuyard.{in_the_release if _IS_THE_RELEASE else today}")


aws_clients = _module("aws.clients", "cluster.aws")
codec = _module("util.codec", "cluster.codec")
contract = _module("runtime.contract", "jobs.contract")
job_records = _module("state.job_records", "jobs.records")
preflight_result = _module("operations.preflight.result", "cluster.check")
records = _module("state.records", "cluster.records")
sagemaker_records = _module("backends.sagemaker.records", "jobs.sagemaker.records")
status = _module("operations.status_report", "cluster.status")
sweep = _module("operations.sweep", "cluster.sweep")
table = _module("state.table", "cluster.state")
