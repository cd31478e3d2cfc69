// Adds up each run's terms in order. A thread takes the runs that start in one window. An entry's term is d_out[bag],
// times weights[bag] for a MEAN. For a MAX it counts in the columns that its row has won, and once in each bag.
// With ADD, rows are added to `d_table`, whose type is Out. Otherwise they replace its zeros.
#include "extras/embedding_bag/rows.cuh"
#include "extras/embedding_bag/runs.cuh"

struct Key {
    Entry entry;
    int mark;
};

struct Term {
    Packed<T, VEC> d;
    Packed<int, VEC> winners;
    Packed<Out, VEC> before;
    Wide weight;
};

extern "C" __global__ void __launch_bounds__(256, 3)
add_entries(Matrix<Out> d_table, Matrix<Wide> slots, Matrix<T> d_out, Matrix<int> winners, Vector<Wide> weights,
            Vector<Entry> entries, Vector<int> marks, Vector<int> firsts, int rows, int windows, int width) {
    Cell own = vector_of_thread<VEC>(width);
    wait_for_inputs();
    if (own.row >= windows) return;

    int first = firsts[own.row];
    Entry previous = MAX && first > 0 ? entries[first - 1] : Entry{-1, -1};
    Wide sum[VEC] = {};
    walk<MAX || ADD ? 2 : 4>(
        first, firsts[own.row + 1],
        [&](int place) { return Key{entries[place], marks[place]}; },
        [&](Key key) {
            auto [row, bag] = key.entry;
            return Term{load<VEC>(d_out[bag] + own.col, row < rows), load<VEC>(winners[bag] + own.col, MAX),
                        load<VEC>(d_table[row] + own.col, ADD && key.mark == ENDS_ROW), MEAN ? weights[bag] : Wide(1)};
        },
        [&](int, Key key, const Term& term) {
            bool again = key.entry.row == previous.row && key.entry.bag == previous.bag;
            previous = key.entry;
            UNROLL for (int i = 0; i < VEC; i++)
                if (!MAX || (term.winners.items[i] == key.entry.row && !again)) sum[i] += item(term.d, i) * term.weight;
            if (key.mark == GOES_ON) return;

            UNROLL for (int i = 0; i < VEC; i++) sum[i] = ADD ? sum[i] + item(term.before, i) : sum[i];
            if (key.mark == ENDS_ROW) put(d_table[key.entry.row] + own.col, sum);
            else put(slots[key.mark] + own.col, sum);
            UNROLL for (int i = 0; i < VEC; i++) sum[i] = 0;
        });
}

LAUNCH(256, 0)
