# The cluster that scripts/demo deploys. Its teardown limits are the shortest that are allowed.
name: demo
region: us-east-1
network:
  zone: use1-az6
compute:
  instance_type: p5.48xlarge
  nodes: 2
storage:
  lustre: {capacity_gib: 1200}
teardown:
  idle_after: 5m
  release_after: 5m
  monthly_cap_usd: 10000
alerts:
  email: [ml-platform@example.com]
