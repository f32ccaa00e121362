// A CATLASS kernel whose swizzle depends on the problem. 方向取决于问题的形状。
#include "catlass/gemm/kernel/basic_matmul.hpp"

using namespace Catlass;

constexpr uint32_t kRows = 128;
constexpr uint32_t kOffset = 3;

template <class Order>
void Launch(const GemmCoord& shape, aclrtStream stream, uint32_t cores)
{
    using Policy = Gemm::MmadAtlasA2Pingpong<true>;
    using Panel = GemmShape<kRows, 256, 256>;
    using Step = GemmShape<kRows, Panel::N, 64>;
    using Activations = Gemm::GemmType<half, layout::RowMajor>;
    using Weights = Gemm::GemmType<half, layout::ColumnMajor>;
    using Mmad = Gemm::Block::BlockMmad<Policy, Panel, Step, Activations, Weights, Activations>;
    Gemm::Device::DeviceGemm<Gemm::Kernel::BasicMatmul<Mmad, void, Order>> matmul;
    matmul(stream, cores);
}

void Project(const GemmCoord& shape, aclrtStream stream, uint32_t cores)
{
    if (shape.m() > shape.n()) {
        Launch<Gemm::Block::GemmIdentityBlockSwizzle<kOffset, 0>>(shape, stream, cores);
    } else {
        Launch<Gemm::Block::GemmIdentityBlockSwizzle<kOffset, 1>>(shape, stream, cores);
    }
}
