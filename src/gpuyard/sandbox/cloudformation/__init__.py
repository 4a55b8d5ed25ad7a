"""The sandbox's emulation of CloudFormation.

moto's emulation skips resource types that it does not know, and reports success. It also has no rollback, replacement,
failed deletion or custom resources, all of which gpuyard relies on.
"""
