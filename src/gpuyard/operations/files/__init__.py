"""The parts of `gpuyard cp` and `gpuyard ls`."""
