// The passes of sparse attention for gfx942. They are the same on both chips.

#include "sparse/passes.h"
