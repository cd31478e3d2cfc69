// The part of machine.cpp that only Hopper has: mbarriers, TMA and wgmma.
//
// A load makes its target NaN, and lands at once or only when no thread can move, by turns. A store reads when it is
// waited for. A wgmma's sums change only when it is waited for, and what changed under it until then counts as NaN.
// So does whatever a thread wrote to shared memory with no fence_shared since.

namespace {

struct Transfer {
    Geometry map;
    int at[5], block;
    unsigned address, barrier;  // in that block's shared memory
    int group;                  // of a store
};

struct Product {
    void* sums[32];  // of each lane
    int cols, group;
    Operand a, b;
    bool whole, accumulate;
    std::vector<unsigned> left, right;  // the bits of 16 x K and of cols x K, when it began
    unsigned places[32];
};

template <class Item> struct Queue {
    std::vector<Item> items;
    int groups;

    template <class Finish> void finish(int pending, Finish each) {
        int done = 0;
        for (; done < items.size() && items[done].group < groups - pending; done++) each(items[done]);
        items.erase(items.begin(), items.begin() + done);
    }
};

unsigned char fenced[MAX_BLOCKS][SHARED];  // shared memory as wgmma and TMA see it
bool fence_is_due, has_begun[MAX_THREADS / 32];
std::vector<Transfer> loads;
Queue<Transfer> stores[MAX_THREADS];
Queue<Product> products[MAX_THREADS / 32];

// The 16-byte pieces of lines of `span` bytes trade places, by the address's bits from the seventh on.
unsigned swizzled(unsigned address, unsigned span) { return span ? address ^ (address >> 3 & span - 16) : address; }

// All ones unless it has been fenced.
unsigned long long fenced_bits(unsigned address, int size) {
    if (address + size > shared_size) fail("wgmma or a store reads beyond shared memory");
    unsigned long long now, then, mask = ~0ull >> 64 - 8 * size;
    memcpy(&now, dynamic_shared + address, 8), memcpy(&then, fenced[rank] + address, 8);
    return (now ^ then) & mask ? mask : now & mask;
}

void change_barrier(int block, unsigned address, int arrivals, int bytes) {
    if (block >= cluster_size || count(DONE, block * blockDim.x, blockDim.x) == blockDim.x)
        fail("a signal or a load for a block that has ended");
    BarrierState& barrier = *(BarrierState*)(shared_bytes[block] + address);
    if (barrier.blank) fail("an mbarrier that was never initialised");
    if (barrier.pending < arrivals) fail("too many arrivals at an mbarrier");
    barrier.pending -= arrivals, barrier.bytes += bytes;
    if (!barrier.pending && !barrier.bytes) barrier.phase ^= 1, barrier.pending = barrier.count;
}

Transfer transfer(const Geometry& map, const void* shared, const int* at, int axes) {
    Transfer made = {map, {}, rank, shared_address(shared)};
    if (axes != map.rank) fail("a tensor map of another rank");
    if (made.address % 128 || at[0] * map.strides[0] % 16) fail("a misaligned box");
    memcpy(made.at, at, axes * sizeof(int));
    return made;
}

// Calls visit(shared address, global address or null, size) for each element of the box. Returns its bytes.
template <class Visit> int each_element(const Transfer& move, Visit visit) {
    const Geometry& map = move.map;
    int size = map.strides[0], lines = 1, pitch = map.swizzle ? map.swizzle : map.box[0] * size;
    for (int axis = 1; axis < map.rank; axis++) lines *= map.box[axis];
    if (move.address + lines * pitch > shared_size) fail("a box beyond shared memory");
    for (int line = 0; line < lines; line++) {
        unsigned char* row = map.data;
        for (int axis = 1, rest = line; axis < map.rank && row; rest /= map.box[axis++]) {
            unsigned index = move.at[axis] + rest % map.box[axis];
            row = index < map.sizes[axis] ? row + index * map.strides[axis] : nullptr;
        }
        for (unsigned i = 0, col = move.at[0]; i < map.box[0]; i++, col++)
            visit(swizzled(move.address + line * pitch + i * size, map.swizzle),
                  row && col < map.sizes[0] ? row + size_t(col) * size : nullptr, size);
    }
    return lines * map.box[0] * size;
}

int fill_box(const Transfer& load, bool landing) {
    return each_element(load, [&](unsigned address, unsigned char* global, int size) {
        for (int i = 0; i < size; i++)
            shared_bytes[load.block][address + i] = fenced[load.block][address + i] = !landing ? 0xff : global ? global[i] : 0;
    });
}

bool land_a_load() {
    if (loads.empty()) return false;
    Transfer load = loads[0];
    loads.erase(loads.begin());
    change_barrier(load.block, load.barrier, 0, -fill_box(load, true));
    return true;
}

// The bits of `rows` x `depth` elements of a described operand, from row (or column) `first` on.
std::vector<unsigned> gather(const Operand& from, int first, int rows, int depth) {
    auto field = [&](int bit) { return unsigned(from.descriptor >> bit & 0x3fff) * 16; };
    unsigned start = field(0), leading = field(16), stride = field(32), mode = from.descriptor >> 62, span = mode ? 256 >> mode : 16;
    if (from.descriptor & 0x3fffc000c000c000 || (!from.k_in_row && from.size != 2)) fail("a descriptor that wgmma cannot take");
    std::vector<unsigned> bits(rows * depth);
    for (int row = first; row < first + rows; row++) {
        for (int k = 0; k < depth; k++) {
            // Eight lines of `span` bytes lie together.
            unsigned line = from.k_in_row ? row : k, byte = (from.k_in_row ? k : row) * from.size;
            bool swap = !from.k_in_row && !mode;
            unsigned offset = line / 8 * (swap ? leading : stride) + line % 8 * span + (byte & span - 1);
            offset += (byte >> __builtin_ctz(span)) * (swap ? stride : leading);
            bits[(row - first) * depth + k] = fenced_bits(swizzled(start + offset, span), from.size);
        }
    }
    return bits;
}

std::vector<float> values_of(const Operand& from, const std::vector<unsigned>& before, int first, int rows) {
    std::vector<unsigned> now = from.registers ? before : gather(from, first, rows, before.size() / rows);
    std::vector<float> values(now.size());
    for (int i = 0; i < now.size(); i++) values[i] = now[i] == before[i] ? from.value(now[i]) : __builtin_nanf("");
    return values;
}

int first_row() { return threadIdx.x / 32 % 4 * 16; }

// A warp's 16 rows, with the bits of emulate_mma.
void multiply(const Product& p) {
    std::vector<float> left = values_of(p.a, p.left, first_row(), 16), right = values_of(p.b, p.right, 0, p.cols);
    int depth = left.size() / 16, span = right.size() / p.cols, columns[32];
    for (int row = 0; row < 16; row++) {
        for (int k = 0; k < depth; k++) columns[k] = p.a.places ? kept_column(p.places, row, k) : k;
        for (int col = 0; col < p.cols; col++) {
            double sum = 0;
            for (int k = 0; k < depth; k++) sum += double(left[row * depth + k]) * right[col * span + columns[k]];
            void* c = (float*)p.sums[row % 8 * 4 + col % 8 / 2] + col / 8 * 4 + row / 8 * 2 + col % 2;
            if (p.whole) *(int*)c = std::clamp(sum + (p.accumulate ? *(int*)c : 0), -0x1p31, 0x1p31 - 1);
            else *(float*)c = sum + (p.accumulate ? *(float*)c : 0);
        }
    }
}

// Once the lanes of the warp have had their turn.
void apply_fence() {
    if (fence_is_due) memcpy(fenced[rank], dynamic_shared, shared_size);
    fence_is_due = false;
}

void begin_cluster() {
    for (int block = 0; block < cluster_size; block++) memset(fenced[block], 0xff, shared_size);
    memset(has_begun, 0, sizeof has_begun);
}

void end_cluster() {
    for (int i = 0; i < cluster_size * blockDim.x; i++)
        if (stores[i].items.size() || products[i / 32].items.size()) select(i), fail("a store or a wgmma was never waited for");
}

}  // namespace

void fence_shared() { fence_is_due = true; }

void machine::arrive_at_barrier(BarrierState* barrier, int block, int bytes) {
    change_barrier(block < 0 ? rank : block, shared_address(barrier), 1, bytes);
}

void machine::start_load(const Geometry& map, void* shared, const int* at, int axes, BarrierState* landed, unsigned blocks) {
    Transfer load = transfer(map, shared, at, axes);
    load.barrier = shared_address(landed), blocks = blocks ? blocks : 1 << rank;
    if (blocks >> cluster_size) fail("a load for a block outside the cluster");
    for (load.block = 0; load.block < cluster_size; load.block++)
        if (blocks >> load.block & 1) fill_box(load, false), loads.push_back(load);
    while (backwards && land_a_load()) {}
}

void machine::start_store(const Geometry& map, const void* shared, const int* at, int axes) {
    for (int axis = 0; axis < axes; axis++)
        if (at[axis] < 0) fail("a store that starts before its tensor");
    stores[current].items.push_back(transfer(map, shared, at, axes));
    Transfer& store = stores[current].items.back();
    store.group = stores[current].groups;
    store.map.sizes[0] += -store.map.sizes[0] % (16 / map.strides[0]);  // the real one writes whole 16 bytes
}

void machine::commit_stores() { stores[current].groups++; }

void machine::finish_stores(int pending) {
    apply_fence();
    stores[current].finish(pending, [](const Transfer& store) {
        each_element(store, [](unsigned address, unsigned char* global, int size) {
            unsigned long long bits = fenced_bits(address, size);
            if (global) memcpy(global, &bits, size);
        });
    });
}

void wgmma_begin() { has_begun[current / 32] = true; }

void machine::start_wgmma(void* c, int cols, Operand a, Operand b, bool whole, bool accumulate) {
    struct Share {
        void* sums;
        unsigned places, words[4];
    } mine = {c, a.places ? *a.places : 0};
    if (a.registers) memcpy(mine.words, a.registers, sizeof mine.words);
    const Parcel* all = exchange(&mine, sizeof mine);
    if (!is_first_to_go_on()) return;  // that lane works for the warp
    if (!has_begun[current / 32]) fail("a wgmma before wgmma_begin");

    int depth = 32 / a.size;
    Product p = {{}, cols, products[current / 32].groups, a, b, whole, accumulate};
    for (int lane = 0; lane < 32; lane++)
        p.sums[lane] = ((const Share*)all[lane])->sums, p.places[lane] = ((const Share*)all[lane])->places;
    p.left = a.registers ? std::vector<unsigned>(16 * depth) : gather(a, first_row(), 16, depth);
    for (int i = 0; a.registers && i < 16 * depth; i++) {
        int row = i / depth, byte = i % depth * a.size;
        const unsigned* words = ((const Share*)all[row % 8 * 4 + byte % 16 / 4])->words;
        memcpy(&p.left[i], (const char*)(words + row / 8 + byte / 16 * 2) + byte % 4, a.size);
    }
    p.right = gather(b, 0, cols, a.places ? 2 * depth : depth);
    products[current / 32].items.push_back(std::move(p));
}

void wgmma_commit() {
    exchange(nullptr, 0);
    if (is_first_to_go_on()) products[current / 32].groups++;
}

// When one warp has its sums, all four have read their operands: one thread may then give a stage back.
void machine::finish_wgmma(int pending) {
    exchange(nullptr, 0);
    products[current / 32].finish(pending, multiply);
    sync_warpgroup();
}
