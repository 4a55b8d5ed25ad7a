"""Jobs on a pool's own EC2 nodes, one at a time, run by the nodes' agents."""
