// A pto-isa kernel in which each core owns a rectangle of C. It has no flags, so it would not run correctly.
#include <pto/pto-inst.hpp>
using namespace pto;

template <int m, int k, int n, int singleCoreM, int singleCoreN, int baseM, int baseK, int baseN, int steps>
__global__ AICORE void Multiply(__gm__ float* c, __gm__ half* a, __gm__ half* b)
{
    constexpr int coresDown = m / singleCoreM;
    int top = get_block_idx() % coresDown * singleCoreM, left = get_block_idx() / coresDown * singleCoreN;
    Tile<TileType::Mat, half, baseM, baseK * steps> aPanel[2];
    Tile<TileType::Mat, half, baseK * steps, baseN> bPanel[2];
    TileLeft<half, baseM, baseK> aStep[2];
    TileRight<half, baseK, baseN> bStep[2];
    TileAcc<float, baseM, baseN> sums;
    for (int j = 0; j < singleCoreN / baseN; j++) {
        for (int i = 0; i < singleCoreM / baseM; i++) {
            for (int step = 0; step < k / baseK; step++) {
                GlobalTensor<half, TileShape2D<half, baseM, baseK * steps>, BaseShape2D<half, m, k>> aPart(a + top * k);
                GlobalTensor<half, TileShape2D<half, baseK * steps, baseN>, BaseShape2D<half, k, n>, Layout::DN> bPart(b + left * k);
                TLOAD(aPanel[step % 2], aPart);
                TLOAD(bPanel[step % 2], bPart);
                TEXTRACT(aStep[step % 2], aPanel[step % 2], 0, 0);
                TEXTRACT(bStep[step % 2], bPanel[step % 2], 0, 0);
                TMATMUL_ACC(sums, sums, aStep[step % 2], bStep[step % 2]);
            }
            GlobalTensor<float, TileShape2D<float, baseM, baseN>, BaseShape2D<float, m, n>> cPart(c + top * n + left);
            TSTORE(cPart, sums);
        }
    }
}

void Start(float* c, half* a, half* b, void* stream)
{
    constexpr int size = 1024;
    Multiply<size, 512, size, 256, 512, 128, 64, 256, 2><<<8, nullptr, stream>>>(c, a, b);
}
