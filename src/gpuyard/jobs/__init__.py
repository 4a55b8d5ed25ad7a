"""What all backends share: a job's request, package, status and logs, and the `JobClient` interface."""
