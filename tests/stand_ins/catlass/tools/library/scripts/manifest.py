from typing import ClassVar

from library import ArchTag


class OperationRegistry:
    """Functions that each add kernels to a manifest. One of high priority hides a stock one of its name."""

    register_functions: ClassVar = {arch: {} for arch in ArchTag}
    register_functions_high_priority: ClassVar = {arch: {} for arch in ArchTag}

    @classmethod
    def register_high_priority(cls, name, arch_list=(ArchTag.A2,)):
        def add(function):
            for arch in arch_list:
                cls.register_functions_high_priority[arch][name] = function
            return function

        return add
