"""What a pass does for the cluster's SageMaker jobs: follows them, counts their cost, and stops them at the cap."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from gpuyard.backends.sagemaker.records import TrainingJob
from gpuyard.state.records import Spend
from gpuyard.state.table import Records
from gpuyard.teardown.cloud import Cloud
from gpuyard.teardown.spend import month_start


def with_training(spend: Spend, earlier: Spend | None, jobs: Sequence[TrainingJob], on_record: Sequence[str]) -> Spend:
    """Adds what each job has cost since it was last counted, which is less than nothing when spot's saving is known.

    What was counted is in the same record as the sum, so a pass that ends early counts nothing twice. Pure.
    """
    counted = {name: usd for name, usd in (earlier.counted if earlier else {}).items() if name in on_record}
    is_new_month = earlier is None or earlier.month != spend.month
    carried = {
        name: usd
        for name, usd in (counted if is_new_month or not earlier else earlier.carried).items()
        if name in counted
    }
    usd = spend.usd
    for job in jobs:
        if job.name in counted or not job.is_settled or job.seen_at >= month_start(spend.at).timestamp():
            change = job.usd - counted.get(job.name, 0)
            # A saving on an earlier month's hours is not this month's to get back.
            usd += change if change >= 0 else change * max(1 - carried.get(job.name, 0) / counted[job.name], 0)
        counted[job.name] = job.usd
    hourly = sum(job.hourly_usd for job in jobs)
    rate = spend.hourly_usd - spend.training_hourly_usd + hourly
    return replace(
        spend, usd=max(usd, 0), hourly_usd=rate, training_hourly_usd=hourly, counted=counted, carried=carried
    )


def keep(cloud: Cloud, records: Records, job: TrainingJob, cap_usd: float | None) -> TrainingJob:
    """Records what was seen. `cap_usd` is given only when it is reached."""
    at_cap = cap_usd is not None and not job.prepaid
    if at_cap and job.result is None:
        job = replace(job, stop_reason=job.stop_reason or f"the monthly cap of ${cap_usd:,.0f} is reached")
    if job.result is None and job.max_wait is not None and job.waited_seconds >= job.max_wait:
        job = replace(job, stop_reason=job.stop_reason or "max_wait is reached")
    if job != records.get(TrainingJob, job.name):
        records.save(job)
    # Again in each pass until it shows, in case whoever asked first did not get as far as the call.
    if job.stop_reason and job.result is None and job.step not in ("", "Stopping"):
        cloud.stop_training_job(job.name)
    if at_cap and job.is_warm:
        cloud.end_warm_pool(job.name)
    return job
