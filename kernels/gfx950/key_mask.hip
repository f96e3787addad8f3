// The pass that lists the keys of a `key_mask`.

#include "common/key_mask.h"

namespace wavepair {

PASS_KERNEL(list_keys, ListKeys)

}  // namespace wavepair
