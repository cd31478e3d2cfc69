// Reading rows in an order that a list gives. A thread owns VEC neighbouring columns of every row that it meets.
// Constants: T, VEC, and Wide, the type of sums: f32, or f64 if T is.
#pragma once
#include "lib/common.cuh"

template <class E> inline Wide item(const Packed<E, VEC>& values, int i) {
    if constexpr (is_same<E, f64>) return values.items[i];
    else return values[i];
}

template <class E> inline void put(E* to, const Packed<E, VEC>& values) { *reinterpret_cast<Packed<E, VEC>*>(to) = values; }

template <class E> inline void put(E* to, const Wide (&values)[VEC]) {
    Packed<E, VEC> packed;
    if constexpr (is_same<E, f64>) {
        UNROLL for (int i = 0; i < VEC; i++) packed.items[i] = values[i];
    } else {
        packed.set(values);
    }
    put(to, packed);
}

// Calls use(place, key, fetch(key)) with key = find(place), for the places from `first` up to `end`, in order.
// AHEAD fetches are in flight at a time, along with the finds for the next ones.
template <int AHEAD, class Find, class Fetch, class Use> inline void walk(int first, int end, Find find, Fetch fetch, Use use) {
    if (first >= end) return;
    decltype(find(0)) keys[AHEAD], coming[AHEAD];
    decltype(fetch(keys[0])) values[AHEAD];
    UNROLL for (int j = 0; j < AHEAD; j++) coming[j] = find(smaller(first + j, end - 1));
    NO_UNROLL for (; first < end; first += AHEAD) {
        UNROLL for (int j = 0; j < AHEAD; j++) keys[j] = coming[j], values[j] = fetch(keys[j]);
        UNROLL for (int j = 0; j < AHEAD; j++) coming[j] = find(smaller(first + AHEAD + j, end - 1));
        UNROLL for (int j = 0; j < AHEAD; j++)
            if (first + j < end) use(first + j, keys[j], values[j]);
    }
}
