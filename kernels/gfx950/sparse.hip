// The passes of sparse attention for gfx950. They are the same on both chips.

#include "sparse/passes.h"
