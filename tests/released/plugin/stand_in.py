"""Devices as a user would write them for release 0.1.0. Their times are made up, and never vary."""

import l2sim
from l2sim.devices import Bench, Device, with_figures


class StandInBench(Bench):
    def __init__(self, product_error):
        self._product_error = product_error
        self._prepared = 0

    def prepare(self, plan):
        self._prepared += 1
        return self._prepared

    def error(self, launch):
        return self._product_error

    def time_us(self, launch):
        return 40.0 + 4 * launch


class StandIn(Device):
    product_error = 0.0

    def __init__(self, threads=None):
        super().__init__(threads)
        self.name, self.versions = "Stand-in", {"driver": "1.0"}

    def soc(self, given):
        return with_figures(given or l2sim.load_soc("910B4"), "measured", "the device", l2_size="4MiB")

    def kernel(self, dtype):
        return l2sim.load_kernel("pto")

    def check(self, gemm, kernel):
        pass

    def load(self, gemm, start, seed):
        return StandInBench(self.product_error)


class Faulty(StandIn):
    product_error = 1.0
