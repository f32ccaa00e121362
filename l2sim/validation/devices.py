"""Where devices of users' own, written for release 0.1.0, import their base classes from."""

from l2sim.devices import Bench, Device, DeviceError, device_class, with_figures

__all__ = ["Bench", "Device", "DeviceError", "device_class", "with_figures"]
