"""The least load that counts as work, whether a node's agent measures it or EC2 does."""

# The threshold is in cores and not in percent, because one busy thread is only half a percent of a p5.
CPU_CORES = 0.5
NETWORK_MIB_PER_SECOND = 0.1
