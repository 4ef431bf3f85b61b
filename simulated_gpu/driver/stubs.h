// A preloaded library wins over CUDA's own for each name that it defines. These define names whose arguments do not
// matter here, so they need no header's signature.
#pragma once

#define STUB(name, parameters) \
  extern "C" int stub_##name parameters asm(#name); \
  extern "C" int stub_##name parameters

// Succeeds, and does nothing.
#define IGNORE(name) STUB(name, ()) { return 0; }

// Writes `value` to its first argument.
#define ANSWER(name, type, value) STUB(name, (type * out)) { *out = (value); return 0; }
