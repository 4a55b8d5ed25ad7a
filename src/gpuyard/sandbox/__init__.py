"""An emulated AWS account on the loopback interface: moto, plus gpuyard's own emulations of what moto lacks."""
