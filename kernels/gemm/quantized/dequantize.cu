// The plain matrix that quantised weights stand for. A thread takes one code, in the order of the groups.
#include "gemm/quantized/record.cuh"

extern "C" __global__ void __launch_bounds__(256)
dequantize(Matrix<T> out, Vector<Record> records, Vector<int> columns, int rows, int groups) {
    auto [row, place] = vector_of_thread<1>(groups * GROUP);
    wait_for_inputs();
    if (row >= rows || columns[place] < 0) return;

    const Record& record = records[row / PANEL * groups + place / GROUP];
    int lane_row = row % 8, own_row = row % PANEL / 8;
    int byte = place % (GROUP / PER_BYTE), nibble = place % GROUP / (GROUP / PER_BYTE);
    u32 word = record.slabs[byte / 16][lane_row * 4 + byte % 8 / 2].of_row[own_row];

    Decoder<bf16> decoder;
    decoder.set(record.zeros[lane_row] >> 8 * own_row & 0xff);
    float code = unpack<bf16>(decoder(word >> (byte % 16 / 8 * 8 + nibble * 4)), byte % 2);
    out[row][columns[place]] = narrow<T>(code * record.scales[lane_row][own_row]);
}

LAUNCH(256, 0)
