"""One stock kernel for each architecture, which importing this module registers."""

from gemm_operation import GemmOperation
from library import ArchTag, DataType, GemmTypeDescription, LayoutType
from manifest import OperationRegistry

HALF = GemmTypeDescription(DataType.fp16, LayoutType.RowMajor)
SWIZZLE = "Gemm::Block::GemmIdentityBlockSwizzle<3, 0>"

for arch, name in {ArchTag.A2: "00_basic_matmul", ArchTag.ASCEND_950: "43_ascend950_basic_matmul"}.items():
    stock = GemmOperation(name, (32, 128, 128), (32, 128, 32), HALF, HALF, HALF, SWIZZLE)
    OperationRegistry.register_functions[arch][name] = lambda manifest, stock=stock: manifest.append(stock)
