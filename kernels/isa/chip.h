// The instructions of the chip that is being compiled for.
#pragma once

#ifdef __gfx950__
#include "isa/gfx950.h"
#else
#include "isa/gfx942.h"
#endif
