// A CATLASS kernel for the 950, which leaves most template arguments at their defaults.
using namespace Catlass;
using namespace tla;

#ifndef DEPTH
#define DEPTH 128
#endif

template <class Element, class Panel, class Step, bool kTransposed = false>
void Launch(aclrtStream stream, uint32_t cores)
{
    using Arch = Catlass::Arch::Ascend950;
    using Weights = std::conditional_t<kTransposed, layout::ColumnMajor, layout::RowMajor>;
    using Copies = Gemm::Tile::PackedTileCopyTla<Arch, Element, layout::RowMajor, Element, Weights, float, layout::RowMajor>;
    using Mmad = Gemm::Block::BlockMmadTla<Gemm::MmadPingpong<Arch, true>, Panel, Step, Element, Element, float, void, Copies>;
    using Matmul = Gemm::Kernel::BasicMatmulTla<Mmad, void, Gemm::Block::GemmIdentityBlockSwizzle<>>;
    Gemm::Device::DeviceGemm<Matmul> matmul;
    matmul(stream, cores);
}

void Project(const Options& options, aclrtStream stream, uint32_t cores)
{
    if (options.wide) {
        Launch<bfloat16_t, Shape<Int<256>, Int<256>, Int<DEPTH>>, Shape<_256, _256, _64>, true>(stream, cores);
    } else {
        Launch<half, Shape<Int<128>, Int<256>, Int<256>>, Shape<Int<128>, Int<256>, Int<64>>>(stream, cores);
    }
}
