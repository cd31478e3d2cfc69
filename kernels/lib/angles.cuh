// tests/support/emulator/lib/angles.cuh is this file's twin for the CPU.
#pragma once

// Of a complex number, from -pi to pi.
inline float angle_of(float re, float im) { return atan2f(im, re); }
