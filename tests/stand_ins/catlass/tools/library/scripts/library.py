from collections import namedtuple
from enum import Enum

ArchTag = Enum("ArchTag", "A2 ASCEND_950")
DataType = Enum("DataType", "uint8 int8 int32 fp16 bf16 fp32")
LayoutType = Enum("LayoutType", "RowMajor ColumnMajor zN nZ")
GemmTypeDescription = namedtuple("GemmTypeDescription", "element_type layout")
