"""Rules on the `sagemaker` section, which catch what CreateTrainingJob would reject."""

from __future__ import annotations

from collections.abc import Iterator

from gpuyard.hardware import sagemaker as facts
from gpuyard.profile.findings import Finding
from gpuyard.profile.model import Profile
from gpuyard.profile.prices import sagemaker_price
from gpuyard.util.durations import duration_text, parse_duration

_SECTION = "sagemaker"


def training_plan(profile: Profile) -> Iterator[Finding]:
    """Checks that a training plan is given exactly when `purchase` needs one, and is in the cluster's region."""
    if (settings := profile.sagemaker) is None:
        return
    arn, where = settings.training_plan_arn, (_SECTION, "training_plan_arn")
    if settings.prepaid and arn is None:
        yield Finding(where, "purchase: training-plan needs the plan", "Add its ARN.")
    elif arn and not settings.prepaid:
        yield Finding(where, f"this has no effect with purchase: {settings.purchase}", "Set purchase: training-plan.")
    elif arn and (region := arn.split(":")[3]) != profile.region:
        yield Finding(where, f"the plan is in {region}, and the cluster in {profile.region}", "Use one region.")


def warm_pool(profile: Profile) -> Iterator[Finding]:
    if (settings := profile.sagemaker) is None or settings.warm_pool is None:
        return
    where = (_SECTION, "warm_pool")
    if settings.purchase == "spot":
        yield Finding(where, "SageMaker keeps no warm pool of spot instances", "Remove it, or use on-demand.")
    elif (parse_duration(settings.warm_pool) or 0) > facts.SURE_WARM_POOL:
        problem = "SageMaker's API takes this, but its guide has given an hour as the most"
        yield Finding(where, problem, "If a job is refused, use 1h.", level="warning")


def training_runtime(profile: Profile) -> Iterator[Finding]:
    if profile.sagemaker and (parse_duration(profile.sagemaker.max_runtime) or 0) > facts.USUAL_RUNTIME_QUOTA:
        problem = f"an account allows {duration_text(facts.USUAL_RUNTIME_QUOTA)} until its quota is raised"
        fix = 'Raise SageMaker\'s quota "Longest run time for a training job".'
        yield Finding((_SECTION, "max_runtime"), problem, fix, level="warning")


def training_image(profile: Profile) -> Iterator[Finding]:
    """Checks that the job's image is in the ECR of the cluster's region."""
    if (settings := profile.sagemaker) is None:
        return
    where, region = (_SECTION, "image"), profile.region
    if settings.image is None and facts.pytorch_image(region) is None:
        yield Finding(where, f"gpuyard does not know where AWS keeps its PyTorch image in {region}", "Name an image.")
    elif settings.image and not facts.is_in_ecr(settings.image, region):
        yield Finding(where, f"SageMaker pulls only from ECR in {region}", "Push the image there, and name that copy.")


def cap_counts_training(profile: Profile) -> Iterator[Finding]:
    """Checks that the monthly cap has a price for SageMaker's instances."""
    if (settings := profile.sagemaker) is None or profile.teardown.cap_usd is None:
        return
    where, fix = ("teardown", "monthly_cap_usd"), "Set sagemaker.usd_per_node_hour."
    unknown = f"{settings.instance_type}, which has no known price in {profile.region}"
    if (each := sagemaker_price(settings, profile.region)) is None:
        yield Finding(where, f"the cap cannot count {settings.purchase} {unknown}", fix)
    elif each.is_lower_bound:
        problem = f"the cap will count EC2's lower price for {unknown}; SageMaker has charged 15% to 40% more"
        yield Finding(where, problem, fix, level="warning")


RULES = (training_plan, warm_pool, training_runtime, training_image, cap_counts_training)
