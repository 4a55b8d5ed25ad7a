"""The ways of running a job. Each has a `scheduler` for teardown and a `client` for commands."""
