"""From a Plan and a Kernel to steps and addresses."""
