#pragma once

// One copy of the function per instruction set, chosen when the program starts.
#if defined(__x86_64__) && !defined(__clang__)
#define MUOND_VECTORIZED \
  __attribute__((flatten, target_clones("arch=x86-64-v4", "arch=x86-64-v3", "default")))
#else
#define MUOND_VECTORIZED
#endif
