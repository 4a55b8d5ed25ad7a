"""The same job, as a SageMaker training job."""
