// What the product_ kernels share: a launch's problems, and the way from their sums to
//     out = round(activate(alpha sums + beta c + bias)),
// in which each product and each sum is rounded to Real on its own. An Out of i32 gets the sums as they are.
//
// Constants: the types Real, Out, Added (of c) and Bias; ACTIVATION; PROBLEMS, the size of the table; NIBBLES, whether
// out and c have two values to a byte; and WHOLE, which promises that their rows are whole, aligned 16 bytes.
#pragma once
#include "gemm/matmul/activations.cuh"
#include "gemm/matmul/values.cuh"

// The matrices of a batch.
template <class E> struct Slots {
    Matrix<E> first;
    i64 step;

    Matrix<E> operator[](int slot) const { return {first.data + slot * step, first.stride}; }
};

struct Problem {
    Slots<Out> out;
    Slots<Added> c;
    Vector<Bias> bias;
    int m, n, k;
    int a_step, b_step;  // 1, or 0 if all slots share one matrix
    int end;             // of its jobs, in the numbering of the launch
};

template <class Entry> struct Table {
    Entry entries[PROBLEMS];

    const Entry& operator[](int index) const { return entries[index]; }
};

// For kernels that read through pointers.
struct Operands {
    Slots<T> a, b;
};

struct Scales {
    Real alpha, beta;
};

// Moves `index` on to the problem that has this job, and gives the job's number within it.
inline int find(const Table<Problem>& problems, int job, int& index) {
    if constexpr (PROBLEMS == 1) return job;
    while (job >= problems[index].end) index++;
    return index ? job - problems[index - 1].end : job;
}

// Where a thread's pairs of neighbours lie in the tensor cores' sums, from its first one.
struct Fragments {
    static constexpr int row(int pair) { return pair % 2 * 8; }
    static constexpr int col(int pair) { return pair / 2 * 8; }
};

using Two = Pair<Real>;

// Two neighbours in a row of `cols`, or zeros beyond it. Only the loads are conditional, so many can be under way.
template <bool HALVED, class E> inline Two read(const E* row, int col, int cols) {
    if constexpr (HALVED) {
        int byte = col < cols ? row[col / 2] : 0;
        return {Real(nibble<E>(byte)), Real(nibble<E>(byte >> 4))};
    } else if constexpr (WHOLE) {
        Pair<E> both = {};
        if (col < cols) both = *(const Pair<E>*)(row + col);
        return {value_of(both[0]), value_of(both[1])};
    } else {
        return {value_of(col < cols ? row[col] : E{}), value_of(col + 1 < cols ? row[col + 1] : E{})};
    }
}

// A thread's part of a problem's output, from `top` and `left` on. Places says where its pairs lie.
template <class Places> struct Epilogue {
    const Problem& problem;
    int slot, top, left;

    template <class Sum, int N> void finish(Real (&z)[N], const Sum (&sums)[N], Scales scales) const {
        if constexpr (is_same<Out, i32>) {
            UNROLL for (int i = 0; i < N; i++) z[i] = __uint_as_float(sums[i]);
        } else {
            UNROLL for (int i = 0; i < N; i++) z[i] = scales.alpha * Real(sums[i]);
            if (problem.c.first) add_c(z, scales.beta);
            if (problem.bias) add_bias(z);
            UNROLL for (int i = 0; i < N; i++) z[i] = activate(z[i]);
        }
    }

    template <int N> void write(const Real (&z)[N]) const {
        Matrix<Out> out = from_corner(problem.out[slot]);
        int rows = problem.m - top, cols = problem.n - left;
        UNROLL for (int pair = 0; pair < N / 2; pair++) {
            int row = Places::row(pair), col = Places::col(pair);
            Real low = z[2 * pair], high = z[2 * pair + 1];
            if (row >= rows || col >= cols) continue;
            if constexpr (NIBBLES) {
                *(u8*)(out[row] + col / 2) = round_whole<Out, 4>(low) | round_whole<Out, 4>(high) << 4;
            } else if constexpr (WHOLE) {
                *(Pair<Out>*)(out[row] + col) = round_pair<Out>(low, high);
            } else {
                Pair<Out> both = round_pair<Out>(low, high);
                out[row][col] = both[0];
                if (col + 1 < cols) out[row][col + 1] = both[1];
            }
        }
    }

    template <class E> Matrix<E> from_corner(Matrix<E> matrix) const { return {matrix[top] + (left >> NIBBLES), matrix.stride}; }

    template <int N> void add_c(Real (&z)[N], Real beta) const {
        Matrix<Added> c = from_corner(problem.c[slot]);
        int rows = problem.m - top, cols = problem.n - left;
        UNROLL for (int pair = 0; pair < N / 2; pair++) {
            int row = Places::row(pair), col = Places::col(pair);
            Two two = read<NIBBLES>(c[row], col, row < rows ? cols : 0);
            z[2 * pair] += beta * two.low, z[2 * pair + 1] += beta * two.high;
        }
    }

    template <int N> void add_bias(Real (&z)[N]) const {
        Two two;
        int cols = problem.n - left;
        UNROLL for (int pair = 0; pair < N / 2; pair++) {
            if (Places::row(pair) == 0) two = read<false>(problem.bias + left, Places::col(pair), cols);
            z[2 * pair] += two.low, z[2 * pair + 1] += two.high;  // a lower pair has the columns of the one before
        }
    }
};

struct Patch {
    int index, slot, top, left;
};

// For kernels with a block for each job, which is HEIGHT x WIDTH outputs of one slot.
template <int HEIGHT, int WIDTH> inline Patch patch_of_block(const Table<Problem>& problems) {
    int index = 0, job = find(problems, blockIdx.x, index);
    int down = ceil_div(problems[index].m, HEIGHT), across = ceil_div(problems[index].n, WIDTH);
    return {index, job / across / down, job / across % down * HEIGHT, job % across * WIDTH};
}
